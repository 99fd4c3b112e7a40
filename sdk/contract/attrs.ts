// Attribute definitions: what an op accepts for each, and the types that its record then sees.
import { copyOf, isDataOf, VALUE_TYPES, type DType, type ValueType } from '../base/dtype.js';
import { checkListLength } from '../base/limits.js';
import { checkShape, checkSize, sizeOf, type HostTensor } from '../base/shape.js';
import { invalid, show, StatusError } from '../base/status.js';

export type AttrValue = boolean | number | string | HostTensor | readonly number[] | readonly string[];
/** Attributes by TensorFlow's names. `undefined` stands for the default. */
export type Attrs = Readonly<Record<string, AttrValue | undefined>>;

export interface AttrDef<T extends AttrValue = AttrValue> {
  readonly kind: 'type' | 'types' | 'bool' | 'int' | 'float' | 'string' | 'ints' | 'tensor';
  readonly default?: T;
  /** For `type` and `types`: the dtypes that the op takes. */
  readonly allowed?: readonly DType[];
  /** For `string`: the values that it takes, if not all. */
  readonly choices?: readonly string[];
  /** For `string`: TensorFlow's choices that are refused as UNIMPLEMENTED. */
  readonly unimplemented?: readonly string[];
  /** Returns the value to use, or throws a StatusError. */
  check(value: unknown, name: string): T;
}

export type AttrDefs = Readonly<Record<string, AttrDef>>;
export type AttrsOf<Defs extends AttrDefs> = string extends keyof Defs
  ? Attrs
  : { readonly [K in keyof Defs]: ReturnType<Defs[K]['check']> };

function refuse(name: string, value: unknown, expected: string): never {
  throw invalid(`attribute ${name} is ${show(value)}. Give ${expected}.`);
}

function isInt(value: unknown, minimum = -Infinity): value is number {
  return Number.isSafeInteger(value) && (value as number) >= minimum;
}

function checkType(value: unknown, name: string, allowed: readonly DType[]): DType {
  if (allowed.includes(value as DType)) return value as DType;
  if (typeof value === 'object' && value !== null) {
    const placing = 'device' in value ? ', and choose a device with ctx.device' : '';
    throw invalid(`the dtype is ${show(value)}. Give ${name} as a string, such as '${allowed[0]}'${placing}.`);
  }
  throw invalid(
    `dtype ${typeof value === 'string' ? value : show(value)} is not allowed for ${name}. Use ${allowed.join(', ')}; cast converts a tensor.`,
  );
}

/** Builders for the `attrs` of an op record. One without a default is required, unless the inputs settle it. */
export const attr = {
  type: (allowed: readonly DType[] = VALUE_TYPES, fallback?: ValueType): AttrDef<DType> => ({
    kind: 'type',
    allowed,
    default: fallback,
    check: (value, name) => checkType(value, name, allowed),
  }),

  /** One dtype for each tensor of a list input. */
  types: (allowed: readonly DType[] = VALUE_TYPES): AttrDef<readonly DType[]> => ({
    kind: 'types',
    allowed,
    check: (value, name) =>
      Array.isArray(value) && value.length > 0
        ? value.map((dtype) => checkType(dtype, name, allowed))
        : refuse(name, value, 'at least one dtype, one for each tensor of the list'),
  }),

  bool: (fallback?: boolean): AttrDef<boolean> => ({
    kind: 'bool',
    default: fallback,
    check: (value, name) => (typeof value === 'boolean' ? value : refuse(name, value, 'true or false')),
  }),

  int: (fallback?: number, minimum?: number): AttrDef<number> => ({
    kind: 'int',
    default: fallback,
    check: (value, name) =>
      isInt(value, minimum)
        ? value
        : refuse(name, value, minimum === undefined ? 'a whole number' : `a whole number of at least ${minimum}`),
  }),

  /** How many tensors a list output has. */
  count: (minimum: number): AttrDef<number> => {
    const int = attr.int(undefined, minimum);
    return {
      ...int,
      check(value, name) {
        const count = int.check(value, name);
        checkListLength(`by attribute ${name}, the list of outputs`, count);
        return count;
      },
    };
  },

  float: (fallback?: number): AttrDef<number> => ({
    kind: 'float',
    default: fallback,
    check: (value, name) => (typeof value === 'number' ? value : refuse(name, value, 'a number')),
  }),

  string: (fallback?: string): AttrDef<string> => ({
    kind: 'string',
    default: fallback,
    check: (value, name) => (typeof value === 'string' ? value : refuse(name, value, 'a string')),
  }),

  /** One of `choices`. TensorFlow's other choices, listed as `unimplemented`, are refused by name. */
  oneOf: <const C extends string>(
    choices: readonly C[],
    fallback?: NoInfer<C>,
    unimplemented: readonly string[] = [],
  ): AttrDef<C> => ({
    kind: 'string',
    default: fallback,
    choices,
    unimplemented,
    check(value, name) {
      if (choices.includes(value as C)) return value as C;
      const expected = choices.map(show).join(' or ');
      if (!unimplemented.includes(value as string)) refuse(name, value, expected);
      throw new StatusError('UNIMPLEMENTED', `attribute ${name} = ${show(value)} is not supported. Use ${expected}.`);
    },
  }),

  ints: (fallback?: readonly number[]): AttrDef<readonly number[]> => ({
    kind: 'ints',
    default: fallback,
    check(value, name) {
      if (Array.isArray(value)) checkListLength(`attribute ${name}`, value.length);
      const items = Array.isArray(value) ? Array.from(value as unknown[]) : undefined;
      return items?.every((item) => isInt(item)) ? items : refuse(name, value, 'an array of whole numbers');
    },
  }),

  tensor: (allowed: readonly DType[] = VALUE_TYPES): AttrDef<HostTensor> => ({
    kind: 'tensor',
    check(value, name) {
      const { dtype, shape, data } = (value ?? {}) as Partial<HostTensor>;
      if (dtype === undefined || !allowed.includes(dtype) || !isDataOf(dtype, data)) {
        refuse(name, value, '{ dtype, shape, data }, where data is the typed array of that dtype');
      }
      const checked = checkShape(shape, `the shape of attribute ${name}`);
      checkSize({ dtype, shape: checked }, `attribute ${name}`);
      if (sizeOf(checked) !== data.length) refuse(name, value, `${sizeOf(checked)} values for that shape`);
      return { dtype, shape: checked, data: copyOf(dtype, data) };
    },
  }),
};
