// Attributes of the ops that are not standard ones, as TensorFlow takes them.
import * as wire from '../../formats/tensorflow/index.js';
import {
  ALL_TYPES,
  attr,
  invalid,
  option,
  show,
  type AttrDef,
  type DType,
  type HostTensor,
  type OpRecord,
  type OpSpec,
  type ValueType,
} from '../../sdk/index.js';

interface Kinds {
  readonly bool: boolean;
  readonly int: number;
  readonly float: number;
  readonly string: string;
  readonly type: ValueType;
  /** An unknown length is -1. */
  readonly shape: readonly number[];
  readonly tensor: HostTensor;
  readonly ints: readonly number[];
  readonly floats: readonly number[];
  readonly strings: readonly string[];
  readonly types: readonly ValueType[];
}

/** A whole number is an int, and the name of a dtype is a type. Where that is wrong, say the kind: `{ float: 1 }`. */
export type RemoteAttr =
  | boolean
  | number
  | string
  | readonly number[]
  | readonly string[]
  | { [Kind in keyof Kinds]: Pick<Kinds, Kind> }[keyof Kinds];

type Check = Pick<AttrDef, 'check'>;
type Rule = readonly [Check, (value: never) => wire.AttrValue];

const listOf = (item: Check): Check => ({
  check(value, name) {
    if (Array.isArray(value)) return Array.from(value, (each) => item.check(each, name)) as number[];
    throw invalid(`attribute ${name} is ${show(value)}. Give an array.`);
  },
});

const RULES: Readonly<Record<keyof Kinds, Rule>> = {
  bool: [attr.bool(), (b: boolean) => ({ b })],
  int: [attr.int(), (i: number) => ({ i })],
  float: [attr.float(), (f: number) => ({ f })],
  string: [attr.string(), (text: string) => ({ s: Buffer.from(text) })],
  type: [attr.type(ALL_TYPES), (dtype: DType) => ({ type: wire.encodeType(dtype) })],
  shape: [listOf(attr.int(undefined, -1)), (shape: number[]) => ({ shape: wire.encodeShape(shape) })],
  tensor: [attr.tensor(), (tensor: HostTensor) => ({ tensor: wire.encodeTensor(tensor) })],
  ints: [attr.ints(), (i: number[]) => ({ list: { i } })],
  floats: [listOf(attr.float()), (f: number[]) => ({ list: { f } })],
  strings: [listOf(attr.string()), (texts: string[]) => ({ list: { s: texts.map((text) => Buffer.from(text)) } })],
  types: [listOf(attr.type(ALL_TYPES)), (dtypes: DType[]) => ({ list: { type: dtypes.map(wire.encodeType) } })],
};

function kindOf(values: readonly unknown[]): 'int' | 'float' | 'type' | 'string' {
  if (values.every((value) => typeof value === 'number')) return values.every(Number.isInteger) ? 'int' : 'float';
  return values.every((value) => ALL_TYPES.includes(value as ValueType)) ? 'type' : 'string';
}

function encodeAttr(name: string, given: unknown): wire.AttrValue {
  const evident = typeof given === 'boolean' ? 'bool' : Array.isArray(given) ? `${kindOf(given)}s` : kindOf([given]);
  const entries = option.object.accepts(given) ? Object.entries(given as object) : [[evident, given] as const];
  if (entries.length !== 1 || !Object.hasOwn(RULES, entries[0][0]))
    throw invalid(
      `attribute ${name} is ${show(given)}. Give a value, or an object with one of ${Object.keys(RULES).join(', ')}.`,
    );
  const [rule, encode] = RULES[entries[0][0] as keyof Kinds];
  return encode(rule.check(entries[0][1], name) as never);
}

export function encodeGiven(attrs: Readonly<Record<string, unknown>>): wire.AttrMap {
  const given = Object.entries(attrs).filter(([, value]) => value !== undefined);
  // No op has such an attribute, and those that the runtime reads can crash it.
  const hidden = given.find(([name]) => !/^[A-Za-z]/.test(name));
  if (hidden) throw invalid(`there is no attribute ${show(hidden[0])}. Their names start with a letter.`);
  return Object.fromEntries(given.map(([name, value]) => [name, encodeAttr(name, value)]));
}

/** For an op that a plugin has defined. */
export function encodeByRecord({ attrs }: OpSpec, record: OpRecord): wire.AttrMap {
  return Object.fromEntries(
    Object.entries(record.attrs).map(([name, { kind }]) => [name, RULES[kind][1](attrs[name] as never)]),
  );
}
