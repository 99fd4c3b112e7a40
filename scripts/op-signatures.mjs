// The table of each op's inputs, attributes and outputs, for op-docs.mjs.
import { ALL_TYPES, StatusError } from 'tensoryard';

const SHORT_NAMES = {
  float32: 'f32',
  float64: 'f64',
  int32: 'i32',
  int64: 'i64',
  uint8: 'u8',
  float16: 'f16',
  bfloat16: 'bf16',
  int8: 'i8',
};

export const listDtypes = (dtypes) =>
  dtypes.length === ALL_TYPES.length ? 'all' : dtypes.map((dtype) => SHORT_NAMES[dtype] ?? dtype).join(' ');

/** The values of an op's main type. */
export function dtypesOf({ inputs, attrs }) {
  if (inputs[0]?.type === 'bool' && !attrs.T) return ['bool'];
  return Object.values(attrs).find(({ allowed }) => allowed)?.allowed ?? [];
}

const isList = ({ attrs }, { type, count }) => count !== undefined || attrs[type]?.kind === 'types';

/** What the record infers for a sample, with the type attributes in `types` changed. */
function infer(record, sample, types = {}) {
  const extra = sample.inputs.length - record.inputs.length;
  const definitions = record.inputs.flatMap((input) => Array(isList(record, input) ? extra + 1 : 1).fill(input));
  const defaults = Object.entries(record.attrs).map(([name, attr]) => [name, attr.default]);
  const attrs = { ...Object.fromEntries(defaults), ...sample.attrs, ...types };
  const inputs = sample.inputs.map(({ dtype, shape, data }, i) => {
    const { type, count, host } = definitions[i];
    if (count) attrs[count] = extra + 1;
    if (record.attrs[type]?.kind === 'type') attrs[type] = types[type] ?? dtype;
    return { dtype: types[type] ?? dtype, shape, value: host ? data : undefined };
  });
  return record.infer({ inputs, attrs });
}

export function unlessRefused(work) {
  try {
    return work();
  } catch (error) {
    if (!(error instanceof StatusError)) throw error;
  }
}

/** A record does not declare its outputs' dtypes, so this finds the attribute that each one follows, if any. */
function outputsOf(record) {
  const samples = record.samples(dtypesOf(record)[0]);
  const results = samples.map((sample) => infer(record, sample));
  if (results.every((outputs) => outputs.length === 0)) return [];
  const names = record.outputs ?? ['output'];
  const list = results.some((outputs) => outputs.length !== names.length) ? '[]' : '';
  const typeAttrs = Object.entries(record.attrs).filter(([, { allowed }]) => allowed?.length > 1);
  return names.map((name, i) => {
    const follows = ([type, { allowed }]) => {
      const trials = allowed.map((dtype) => [dtype, unlessRefused(() => infer(record, samples[0], { [type]: dtype }))]);
      return trials.every(([dtype, outputs]) => !outputs || outputs[i].dtype === dtype);
    };
    const [type = results[0][i].dtype] = typeAttrs.find(follows) ?? [];
    return `\`${name}: ${type}${list}\``;
  });
}

function describeInput(record, input) {
  const length = isList(record, input) ? `[${input.count ?? ''}]` : '';
  return `\`${input.name}: ${input.type}${length}\`${input.host ? ' (host)' : ''}`;
}

const literal = (value) =>
  Array.isArray(value) ? `[${value.map(literal).join(', ')}]` : typeof value === 'string' ? `'${value}'` : `${value}`;

function describeAttr([name, { kind, allowed, choices, default: fallback }]) {
  const type = allowed ? `${kind}(${listDtypes(allowed)})` : (choices?.map(literal).join(' or ') ?? kind);
  return `\`${name}: ${type}${fallback === undefined ? '' : ` = ${literal(fallback)}`}\``;
}

export function signatureRow(record) {
  const inputs = record.inputs.map((input) => describeInput(record, input));
  const cells = [inputs, Object.entries(record.attrs).map(describeAttr), outputsOf(record)];
  return `| ${record.name} | ${cells.map((items) => items.join(', ')).join(' | ')} |`;
}
