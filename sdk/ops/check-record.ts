// Checks an op record that comes from outside the SDK.
import { ALL_TYPES } from '../base/dtype.js';
import { checkNameLength } from '../base/limits.js';
import { checkMembers, checkOptions, checkValue, isObject, option } from '../base/options.js';
import { invalid, printable } from '../base/status.js';
import type { OpRecord } from '../contract/op.js';

const RECORD = {
  name: option.required(
    option.rule('a name such as MyOp', (name) => typeof name === 'string' && /^[A-Za-z_]\w*$/.test(name)),
  ),
  inputs: option.required(option.array),
  attrs: option.required(option.object),
  role: option.oneOf('view', 'static', 'group'),
  composite: option.boolean,
  infer: option.required(option.function),
  reference: option.function,
  gradient: option.function,
  decompose: option.function,
  scalar: option.function,
  samples: option.function,
  sharding: option.rule(
    "an equation such as 'mk,kn->mn', a rule, or a function that gives one",
    (rule) => ['string', 'function'].includes(typeof rule) || isObject(rule),
  ),
};
const ATTR = option.rule(
  'what a builder such as attr.float() returns',
  (def) => isObject(def) && typeof def.check === 'function',
);

export function checkRecord(record: OpRecord): void {
  checkValue('An op', 'its record', record, option.object);
  const where = typeof record.name === 'string' ? `Op ${printable(record.name)}` : 'An op';
  if (typeof record.name === 'string') checkNameLength("An op's name", record.name);
  checkMembers(where, record, RECORD);
  if (record.composite && !record.decompose) throw invalid(`${where} is composite. Give it a decompose function.`);
  const attrs = Object.entries(record.attrs);
  for (const [name, def] of attrs) {
    checkNameLength(`${where}: the attribute name`, name);
    checkValue(where, `attribute ${printable(name)}`, def, ATTR);
  }
  const named = (...kinds: string[]): string[] =>
    attrs.filter(([, { kind }]) => kinds.includes(kind)).map(([name]) => name);
  const input = {
    name: option.required(option.string),
    type: option.required(option.oneOf(...named('type', 'types'), ...ALL_TYPES, 'resource')),
    count: option.rule('the name of one of its int attributes', (name) => named('int').includes(name as string)),
    host: option.boolean,
  };
  for (const [i, def] of record.inputs.entries()) checkOptions(`${where}, input ${i}`, def ?? null, input);
}
