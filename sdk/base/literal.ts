// Between JavaScript values and host tensors.
import { types } from 'node:util';
import { TENSOR_BRAND, VARIABLE_BRAND, type Branded } from './brands.js';
import {
  allocate,
  arrayNameOf,
  copyOf,
  DTYPES,
  encodeData,
  isDataOf,
  isFloat,
  type TensorData,
  type ValueType,
} from './dtype.js';
import { withStickyBit } from './half.js';
import { LIMITS } from './limits.js';
import {
  checkLiteralSize,
  checkSize,
  formatShape,
  formatSpec,
  sizeOf,
  type HostTensor,
  type Shape,
  type TensorSpec,
} from './shape.js';
import { invalid, show, StatusError } from './status.js';

export type Scalar = number | bigint | boolean | string;
export type NestedArray = Scalar | NestedArray[];
type NumberArray = Int8Array | Int16Array | Uint16Array | Uint32Array | Uint8ClampedArray | BigUint64Array;
/** JavaScript values that convert to a tensor. */
export type Literal = Scalar | TensorData | NumberArray | readonly Literal[];

const DTYPE_OF_ARRAY: Readonly<Record<string, ValueType>> = {
  Float32Array: 'float32',
  Float64Array: 'float64',
  Int32Array: 'int32',
  BigInt64Array: 'int64',
  Uint8Array: 'uint8',
  Uint8ClampedArray: 'uint8',
  Int8Array: 'int32',
  Int16Array: 'int32',
  Uint16Array: 'int32',
  Uint32Array: 'int64',
  BigUint64Array: 'int64',
};
const DTYPE_OF_SCALAR: Readonly<Record<string, ValueType>> = {
  number: 'float32',
  bigint: 'int64',
  boolean: 'bool',
  string: 'string',
};
function arrayDTypeOf(value: unknown): ValueType | undefined {
  return ArrayBuffer.isView(value) ? DTYPE_OF_ARRAY[(value as Uint8Array)[Symbol.toStringTag]] : undefined;
}

function isList(value: unknown): value is ArrayLike<unknown> {
  return Array.isArray(value) || arrayDTypeOf(value) !== undefined;
}

/** The dtype that the first element implies. Undefined for plain numbers, which suit any numeric dtype. */
export function evidentDType(values: unknown): ValueType | undefined {
  let first = values;
  for (let depth = 0; Array.isArray(first) && depth <= LIMITS.rank; depth++) first = first[0];
  return typeof first === 'number' ? undefined : (arrayDTypeOf(first) ?? DTYPE_OF_SCALAR[typeof first]);
}

/**
 * Checks and converts a scalar, a nested array or a typed array.
 * @param borrow Lets the result's `data` be `values` itself, if that is already the right typed array.
 */
export function toHostTensor(values: unknown, dtype?: ValueType, shape?: Shape, borrow = false): HostTensor {
  dtype ??= evidentDType(values) ?? 'float32';
  const ownShape = shapeOfValues(values);
  shape = shapeFor(dtype, ownShape, shape);
  if (DTYPES[dtype].encode && isDataOf('float32', values))
    return { dtype, shape, data: encodeData(dtype, values as Float32Array) };
  // Bytes given for bools still need checking, and a Uint16Array holds numbers unless the caller says otherwise.
  if (dtype !== 'bool' && dtype !== 'string' && !DTYPES[dtype].encode && isDataOf(dtype, values)) {
    return { dtype, shape, data: borrow ? values : copyOf(dtype, values) };
  }
  return { dtype, shape, data: flatten(values, ownShape, dtype) };
}

/** `toHostTensor` for an op's operand. A number too large for float16 is refused, since the op would quietly get Infinity. */
export function toOperand(values: unknown, dtype: ValueType): HostTensor {
  const host = toHostTensor(values, dtype);
  const { decode } = DTYPES[dtype];
  const isInfinite = (bits: number): boolean => Math.abs(decode!(bits)) === Infinity;
  if (!decode || !(host.data as Uint16Array).some(isInfinite)) return host;
  const given = toHostTensor(values, 'float64').data as Float64Array;
  const lost = given.find((value, i) => Number.isFinite(value) && isInfinite(host.data[i] as number));
  if (lost === undefined) return host;
  throw invalid(
    `${lost} is too large for ${dtype}. Cast the other operands to float32, or give Infinity if that is meant.`,
  );
}

/** A tensor of elements as a device holds them. The result's `data` is `bits` itself. */
export function fromBits(bits: unknown, dtype: ValueType | undefined, shape?: Shape): HostTensor {
  if (dtype === undefined || !DTYPES[dtype].encode)
    throw invalid(`bits is set, but the dtype is ${dtype ?? 'missing'}. Give float16 or bfloat16, or leave bits out.`);
  if (!isDataOf(dtype, bits)) throw invalid(`the bits are ${show(bits)}. Give a ${arrayNameOf(dtype)}.`);
  return { dtype, shape: shapeFor(dtype, [bits.length], shape), data: bits };
}

/** The shape of a tensor whose values are nested as `ownShape`. */
function shapeFor(dtype: ValueType, ownShape: Shape, shape: Shape | undefined): Shape {
  if (shape && sizeOf(shape) !== sizeOf(ownShape)) {
    throw invalid(
      `shape ${formatShape(shape)} needs ${sizeOf(shape)} values, but ${sizeOf(ownShape)} were given. Change one of them.`,
    );
  }
  checkLiteralSize({ dtype, shape: shape ?? ownShape }, 'the tensor');
  if (shape) checkSize({ dtype, shape: ownShape }, 'the tensor');
  return shape ?? ownShape;
}

function shapeOfValues(values: unknown): Shape {
  const shape: number[] = [];
  for (let list = values; isList(list); list = list[0]) {
    if (shape.push(list.length) > LIMITS.rank)
      throw invalid(`the values are nested over ${LIMITS.rank} deep. Is an array inside itself?`);
  }
  return shape;
}

function flatten(values: unknown, shape: Shape, dtype: ValueType): TensorData {
  const data = allocate(dtype, sizeOf(shape));
  const path: number[] = [];
  const position = (depth: number): string =>
    `values${path
      .slice(0, depth)
      .map((i) => `[${i}]`)
      .join('')}`;
  let next = 0;
  const visit = (value: unknown, depth: number): void => {
    const length = isList(value) ? value.length : undefined;
    if (length !== shape[depth]) {
      const describe = (n: number | undefined): string => (n === undefined ? 'is not an array' : `has length ${n}`);
      throw invalid(
        `the array is ragged: ${position(depth)} ${describe(length)}, but values${'[0]'.repeat(depth)} ${describe(shape[depth])}. Give every row the same length.`,
      );
    }
    if (length !== undefined) {
      for (path[depth] = 0; path[depth] < length; path[depth]++) visit((value as unknown[])[path[depth]], depth + 1);
      return;
    }
    const element = toElement(value, dtype);
    if (element === undefined)
      throw invalid(
        `${depth === 0 ? 'the value' : position(depth)} is ${show(value)}, which is not ${dtype}. ${remedy(value, dtype)}`,
      );
    (data as Scalar[])[next++] = element;
  };
  visit(values, 0);
  return data;
}

/** Undefined if `value` does not fit. Only floats round. */
function toElement(value: unknown, dtype: ValueType): Scalar | undefined {
  if (dtype === 'string') return typeof value === 'string' ? value : undefined;
  if (typeof value === 'boolean') return dtype === 'bool' ? Number(value) : undefined;
  if (typeof value !== 'number' && typeof value !== 'bigint') return undefined;
  const { encode } = DTYPES[dtype];
  if (encode) return encode(Number(typeof value === 'bigint' ? withStickyBit(value) : value));
  if (isFloat(dtype)) return Number(value);
  const [min, max] = DTYPES[dtype].range!;
  if ((typeof value === 'number' && !Number.isInteger(value)) || value < min || value > max) return undefined;
  return dtype === 'int64' ? BigInt(value) : Number(value);
}

function remedy(value: unknown, dtype: ValueType): string {
  if ((value as Branded)?.[TENSOR_BRAND] || (value as Branded)?.[VARIABLE_BRAND])
    return 'Move a tensor with .to(device), and join tensors with stack or concat.';
  if (value === undefined)
    return `Give ${dtype === 'bool' ? 'booleans' : dtype === 'string' ? 'strings' : 'numbers'}; an argument or an element is missing.`;
  if (types.isPromise(value)) return 'Await it first.';
  if (dtype === 'bool') return 'Give true or false.';
  if (dtype === 'string') return 'Give strings only.';
  const range = DTYPES[dtype].range;
  if (range && typeof value !== 'number' && typeof value !== 'bigint') return 'Give whole numbers.';
  return range
    ? `Give whole numbers from ${range[0]} to ${range[1]}, or use a float dtype.`
    : 'Give numbers only, or choose another dtype.';
}

/** Throws if the values as nested arrays could fill the JavaScript heap, which would end the process. */
export function checkNestable(spec: TensorSpec): void {
  let items = 0;
  let level = 1;
  for (const length of spec.shape) items += level *= Math.max(length, 0);
  if (items <= LIMITS.arrayItems) return;
  throw new StatusError(
    'RESOURCE_EXHAUSTED',
    `array: ${formatSpec(spec)} has ${items} elements and inner arrays, over the limit of ${LIMITS.arrayItems}. Read it with data().`,
  );
}

/** The values as nested arrays, with booleans for bool. */
export function nest({ dtype, shape, data }: HostTensor): NestedArray {
  let next = 0;
  const build = (axis: number): NestedArray => {
    if (axis < shape.length) {
      const items = new Array<NestedArray>(shape[axis]);
      for (let i = 0; i < items.length; i++) items[i] = build(axis + 1);
      return items;
    }
    const element = data[next++];
    return dtype === 'bool' ? element !== 0 : element;
  };
  return build(0);
}
