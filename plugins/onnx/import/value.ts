// The values that pass between a model's nodes.
import {
  decodeData,
  sameShape,
  sizeOf,
  type DType,
  type Shape,
  type Tensor,
  type TensorData,
} from '../../../sdk/index.js';
import { reshape, transpose } from '../../../sdk/ops/index.js';
import { checkArray, type Stored } from '../../importer/index.js';
import { storedOf } from './graph.js';

/** For each axis of a tensor, the axis of the model's value that it holds. Channels last is `[0, 2, 3, 1]`. */
export type Order = readonly number[];

/**
 * A tensor whose axes may be in another order than the model's. A Transpose only changes that order, and the data moves
 * when an op needs a certain one. So a network of convolutions stays channels-last from its first to its last.
 */
export class Value {
  readonly dtype: DType;
  /** As the model sees it. */
  readonly shape: Shape;
  /** Undefined if it is the model's own. */
  readonly order: Order | undefined;
  readonly tensor: Tensor | undefined;
  /** In place of `tensor`, for a weight or the result of arithmetic on weights and shapes. */
  readonly known: Stored | undefined;

  constructor(source: Tensor | Stored, order?: Order) {
    this.known = 'spec' in source ? source : undefined;
    this.tensor = 'spec' in source ? undefined : source;
    const { dtype, shape } = this.known?.spec ?? this.tensor!;
    this.dtype = dtype;
    this.order = order?.some((axis, i) => axis !== i) ? order : undefined;
    this.shape = this.order ? shape.map((_, axis) => shape[order!.indexOf(axis)]) : shape;
  }

  get rank(): number {
    return this.shape.length;
  }

  /** Of a known value. The 16-bit floats are numbers. */
  get data(): TensorData {
    return decodeData(this.dtype, this.known!.read().data);
  }

  /** Its one element, if it is known and has no more. */
  get scalar(): number | undefined {
    return this.known && sizeOf(this.shape) === 1 ? Number(this.data[0]) : undefined;
  }
}

export class Sequence {
  constructor(readonly values: readonly Value[]) {}
}

/** Null is an optional that holds nothing. */
export type Item = Value | Sequence | null;

export function knownInts(values: readonly number[], shape: Shape = [values.length]): Value {
  return new Value(storedOf({ dtype: 'int64', shape, data: BigInt64Array.from(values, BigInt) }));
}

export function knownBool(value: boolean): Value {
  return new Value(storedOf({ dtype: 'bool', shape: [], data: Uint8Array.of(+value) }));
}

export function tensorsIn(items: readonly (Item | undefined)[]): Tensor[] {
  return items.flatMap((item) => (item instanceof Sequence ? tensorsIn(item.values) : (item?.tensor ?? [])));
}

export function count(length: number, start = 0): number[] {
  checkArray('the positions along an axis', length);
  const numbers: number[] = [];
  for (let i = 0; i < length; i++) numbers.push(start + i);
  return numbers;
}

export const channelsLast = (rank: number): Order => [0, ...count(rank - 2, 2), 1];

/** The order that moves one axis to the end. */
export const withLast = (rank: number, axis: number): Order => [...count(rank).toSpliced(axis, 1), axis];

export const reshapeTo = (x: Tensor, shape: Shape): Tensor =>
  sameShape(x.shape, shape) ? x : reshape(x, Int32Array.from(shape));

/** `x`, which is in order `from`, in order `to`. If that has more axes, `x` is broadcast to them with lengths of 1. */
export function arrange(x: Tensor, from: Order | undefined, to: Order | undefined): Tensor {
  if (from === to || (from && to && sameShape(from, to))) return x;
  const added = (to?.length ?? x.shape.length) - x.shape.length;
  const shape = [...count(added).fill(1), ...x.shape];
  const held = [...count(added), ...(from ?? count(x.shape.length)).map((axis) => axis + added)];
  const permutation = (to ?? count(shape.length)).map((axis) => held.indexOf(axis));
  const long = permutation.filter((axis) => shape[axis] !== 1);
  if (long.some((axis, i) => axis < long[i - 1])) return transpose(reshapeTo(x, shape), permutation);
  return reshapeTo(
    x,
    permutation.map((axis) => shape[axis]),
  );
}

/**
 * How a value can take a new shape and keep its order, if each run of axes that merges lies together. It is put in order `from`, which
 * moves data only within such a run, as a shuffle of channels does. The result is then in order `to`.
 */
export function ordersOfReshape({ shape: before, order }: Value, after: Shape): { from: Order; to: Order } | undefined {
  if (!order || sizeOf(before) === 0 || sizeOf(before) !== sizeOf(after)) return undefined;
  const long = count(before.length).filter((axis) => before[axis] !== 1);
  const stored = order.filter((axis) => before[axis] !== 1);
  const runs: { readonly from: number[]; readonly to: number[] }[] = [{ from: [], to: [] }];
  let [next, taken, made] = [0, 1, 1];
  for (const [axis, length] of after.entries()) {
    if (taken === made && length !== 1) runs.push({ from: [], to: [] });
    for (made *= length; taken < made; taken *= before[long[next++]]) runs.at(-1)!.from.push(long[next]);
    runs.at(-1)!.to.push(axis);
  }
  const placesOf = ({ from }: (typeof runs)[number]): number[] => from.map((axis) => stored.indexOf(axis));
  if (runs.map(placesOf).some((places) => Math.max(...places) - Math.min(...places) >= places.length)) return undefined;
  runs.sort((a, b) => (placesOf(a)[0] ?? -1) - (placesOf(b)[0] ?? -1));
  const moved = runs.flatMap(({ from }) => from);
  return { from: order.map((axis) => (before[axis] === 1 ? axis : moved.shift()!)), to: runs.flatMap(({ to }) => to) };
}
