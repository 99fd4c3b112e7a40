// Ops that only move elements, each described as strided blocks.
import { bytesPerElement } from '../../base/dtype.js';
import { normalizeAxis, sizeOf, type Shape } from '../../base/shape.js';
import { invalid, show } from '../../base/status.js';
import type { Attrs } from '../../contract/attrs.js';
import { intsOf, type InputSpec } from '../../contract/op.js';
import { markAxes } from './axes.js';
import { resolveStridedSlice } from './slices.js';
import { broadcastStrides, byteStrides } from './strides.js';

/** Some of a tensor's elements. `first` and the strides count elements, and strides may be zero or negative. */
export interface TensorBlock<T> {
  readonly tensor: T;
  readonly first: number;
  readonly strides: readonly number[];
}

export interface MovedBlock<T> {
  readonly shape: Shape;
  readonly to: TensorBlock<T>;
  /** Zeros, if there is none. */
  readonly from?: TensorBlock<T>;
}

/** A call, with tensors of whatever type its device has. */
interface Move<T> {
  readonly attrs: Attrs;
  readonly inputs: readonly T[];
  readonly outputs: readonly T[];
}

/** A tensor's elements in order, seen with `shape`. */
function whole<T extends InputSpec>(tensor: T, shape = tensor.shape): TensorBlock<T> {
  return { tensor, first: 0, strides: broadcastStrides(shape) };
}

/** The elements of a tensor from `begin` on, in `steps` along each axis. */
function part<T extends InputSpec>(tensor: T, begin: readonly number[], steps?: readonly number[]): TensorBlock<T> {
  const strides = broadcastStrides(tensor.shape);
  return {
    tensor,
    first: strides.reduce((first, stride, axis) => first + begin[axis] * stride, 0),
    strides: steps ? strides.map((stride, axis) => stride * steps[axis]) : strides,
  };
}

function fillOutput<T extends InputSpec>(
  { outputs: [output] }: Move<T>,
  from: TensorBlock<T>,
  shape = output.shape,
): MovedBlock<T>[] {
  return [{ shape, to: whole(output, shape), from }];
}

/** The blocks that copy `parts` to their places along `axis` of `joined`. */
function joinBlocks<T extends InputSpec>(joined: T, parts: readonly T[], axis: number): Required<MovedBlock<T>>[] {
  const outer = sizeOf(joined.shape.slice(0, normalizeAxis(axis, joined.shape.length)));
  const { strides } = whole(joined, [outer, sizeOf(joined.shape) / outer]);
  let first = 0;
  return parts.map((tensor) => {
    const shape = [outer, sizeOf(tensor.shape) / outer];
    const to = { tensor: joined, first, strides };
    first += shape[1];
    return { shape, to, from: whole(tensor, shape) };
  });
}

function splitBlocks<T extends InputSpec>({ outputs }: Move<T>, joined: T, axis: number): MovedBlock<T>[] {
  return joinBlocks(joined, outputs, axis).map(({ shape, to, from }) => ({ shape, to: from, from: to }));
}

function stridedSlice<T extends InputSpec>(
  { inputs, attrs }: Move<T>,
  sliced: T,
): { shape: Shape; elements: TensorBlock<T> } {
  const [first, stop, steps] = inputs.slice(1, 4).map(intsOf);
  const { begin, strides, lengths } = resolveStridedSlice(sliced.shape, first, stop, steps, attrs);
  return { shape: lengths, elements: part(sliced, begin, strides) };
}

/** The input, and for each axis the margins that no earlier axis has covered. */
function padBlocks<T extends InputSpec>({ inputs: [x, paddings, value], outputs: [output] }: Move<T>): MovedBlock<T>[] {
  const before = intsOf(paddings).filter((_, index) => index % 2 === 0);
  const from = value && { tensor: value, first: 0, strides: x.shape.map(() => 0) };
  const margins = x.shape.flatMap((length, axis) => {
    const margin = (start: number, end: number): MovedBlock<T> => {
      const begin = before.map((ahead, other) => (other < axis ? ahead : other === axis ? start : 0));
      const shape = [...x.shape.slice(0, axis), end - start, ...output.shape.slice(axis + 1)];
      return { shape, to: part(output, begin), from };
    };
    return [margin(0, before[axis]), margin(before[axis] + length, output.shape[axis])];
  });
  return [{ shape: x.shape, to: part(output, before), from: whole(x) }, ...margins];
}

const MOVES: Readonly<Record<string, <T extends InputSpec>(call: Move<T>) => MovedBlock<T>[]>> = {
  Transpose: (call) => {
    const [x, order] = call.inputs;
    const strides = broadcastStrides(x.shape);
    return fillOutput(call, { tensor: x, first: 0, strides: intsOf(order).map((axis) => strides.at(axis)!) });
  },

  BroadcastTo: (call) => {
    const [x] = call.inputs;
    return fillOutput(call, { tensor: x, first: 0, strides: broadcastStrides(x.shape, call.outputs[0].shape.length) });
  },

  Tile: (call) => {
    const [x, multiples] = call.inputs;
    const shape = intsOf(multiples).flatMap((count, axis) => [count, x.shape[axis]]);
    const strides = broadcastStrides(x.shape).flatMap((stride) => [0, stride]);
    return fillOutput(call, { tensor: x, first: 0, strides }, shape);
  },

  ReverseV2: (call) => {
    const [x, axes] = call.inputs;
    const reversed = markAxes(intsOf(axes), x.shape.length);
    const begin = x.shape.map((length, axis) => (reversed[axis] ? length - 1 : 0));
    const steps = reversed.map((backwards) => (backwards ? -1 : 1));
    return fillOutput(call, part(x, begin, steps));
  },

  Slice: (call) => fillOutput(call, part(call.inputs[0], intsOf(call.inputs[1]))),

  StridedSlice: (call) => {
    const { shape, elements } = stridedSlice(call, call.inputs[0]);
    return fillOutput(call, elements, shape);
  },

  StridedSliceGrad: (call) => {
    const { shape, elements } = stridedSlice(call, call.outputs[0]);
    return [{ shape, to: elements, from: whole(call.inputs[4], shape) }];
  },

  Pad: padBlocks,
  PadV2: padBlocks,

  ConcatV2: ({ inputs, outputs }) => joinBlocks(outputs[0], inputs.slice(0, -1), intsOf(inputs.at(-1)!)[0]),
  Pack: ({ inputs, outputs, attrs }) => joinBlocks(outputs[0], inputs, attrs.axis as number),
  Split: (call) => splitBlocks(call, call.inputs[1], intsOf(call.inputs[0])[0]),
  SplitV: (call) => splitBlocks(call, call.inputs[0], intsOf(call.inputs[2])[0]),
  Unpack: (call) => splitBlocks(call, call.inputs[0], call.attrs.axis as number),
};

/** The names of the ops that `blocksOf` describes. */
export const MOVE_OPS: readonly string[] = Object.keys(MOVES);

/** The blocks that a call copies. Together they fill the outputs, except that StridedSliceGrad's is to be zeroed first. */
export function blocksOf<T extends InputSpec>(call: Move<T> & { readonly name: string }): MovedBlock<T>[] {
  if (!Object.hasOwn(MOVES, call.name))
    throw invalid(`blocksOf: ${show(call.name)} does more than move elements. Ask only about the ops in MOVE_OPS.`);
  return MOVES[call.name](call);
}

// The same in bytes, for a device whose tensors lie in one address space.

interface LocatedTensor extends InputSpec {
  readonly address: number;
}

/** A call whose tensors lie in one space of byte addresses. */
export interface LocatedOp {
  readonly attrs: Attrs;
  readonly inputs: readonly LocatedTensor[];
  readonly outputs: readonly LocatedTensor[];
}

/** Where the elements of a block lie. Strides are in bytes, and may be zero or negative. */
export interface Strided {
  readonly address: number;
  readonly strides: readonly number[];
}

export interface BlockCopy {
  readonly shape: Shape;
  readonly to: Strided;
  /** Zeros, if there is none. */
  readonly from?: Strided;
}

/** A tensor's elements in order, seen with `shape`. */
export function wholeBlock({ dtype, shape: own, address }: LocatedTensor, shape = own): Strided {
  return { address, strides: byteStrides({ dtype, shape }) };
}

function inBytes({ tensor, first, strides }: TensorBlock<LocatedTensor>): Strided {
  const size = bytesPerElement(tensor.dtype);
  return { address: tensor.address + first * size, strides: strides.map((stride) => stride * size) };
}

/** `blocksOf` in bytes, by op. */
export const BLOCK_MOVES: Readonly<Record<string, (op: LocatedOp) => BlockCopy[]>> = Object.fromEntries(
  MOVE_OPS.map((name) => [
    name,
    (op: LocatedOp) =>
      MOVES[name](op).map(({ shape, to, from }) => ({ shape, to: inBytes(to), from: from && inBytes(from) })),
  ]),
);
