// Ops that only move elements, each described as strided blocks.
import { bytesOf, normalizeAxis, sizeOf, type Shape } from '../../base/shape.js';
import type { Attrs } from '../../contract/attrs.js';
import { intsOf, type InputSpec } from '../../contract/op.js';
import { markAxes } from './axes.js';
import { resolveStridedSlice } from './slices.js';
import { byteStrides } from './strides.js';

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

/** The elements of a tensor from `begin` on, in `steps` along each axis. */
function part(tensor: LocatedTensor, begin: readonly number[], steps?: readonly number[]): Strided {
  const strides = byteStrides(tensor);
  return {
    address: strides.reduce((address, stride, axis) => address + begin[axis] * stride, tensor.address),
    strides: steps ? strides.map((stride, axis) => stride * steps[axis]) : strides,
  };
}

function fillOutput({ outputs: [output] }: LocatedOp, from: Strided, shape = output.shape): BlockCopy[] {
  return [{ shape, to: wholeBlock(output, shape), from }];
}

/** The blocks that copy `parts` to their places along `axis` of `joined`. */
function joinBlocks(joined: LocatedTensor, parts: readonly LocatedTensor[], axis: number): Required<BlockCopy>[] {
  const outer = sizeOf(joined.shape.slice(0, normalizeAxis(axis, joined.shape.length)));
  const { strides } = wholeBlock(joined, [outer, sizeOf(joined.shape) / outer]);
  let address = joined.address;
  return parts.map((tensor) => {
    const shape = [outer, sizeOf(tensor.shape) / outer];
    const to = { address, strides };
    address += bytesOf(tensor) / outer;
    return { shape, to, from: wholeBlock(tensor, shape) };
  });
}

function splitBlocks({ outputs }: LocatedOp, joined: LocatedTensor, axis: number): BlockCopy[] {
  return joinBlocks(joined, outputs, axis).map(({ shape, to, from }) => ({ shape, to: from, from: to }));
}

function stridedSlice({ inputs, attrs }: LocatedOp, sliced: LocatedTensor): { shape: Shape; elements: Strided } {
  const [first, stop, steps] = inputs.slice(1, 4).map(intsOf);
  const { begin, strides, lengths } = resolveStridedSlice(sliced.shape, first, stop, steps, attrs);
  return { shape: lengths, elements: part(sliced, begin, strides) };
}

/** The input, and for each axis the margins that no earlier axis has covered. */
function padBlocks({ inputs: [x, paddings, value], outputs: [output] }: LocatedOp): BlockCopy[] {
  const before = intsOf(paddings).filter((_, index) => index % 2 === 0);
  const from = value && { address: value.address, strides: x.shape.map(() => 0) };
  const margins = x.shape.flatMap((length, axis) => {
    const margin = (start: number, end: number): BlockCopy => {
      const begin = before.map((ahead, other) => (other < axis ? ahead : other === axis ? start : 0));
      const shape = [...x.shape.slice(0, axis), end - start, ...output.shape.slice(axis + 1)];
      return { shape, to: part(output, begin), from };
    };
    return [margin(0, before[axis]), margin(before[axis] + length, output.shape[axis])];
  });
  return [{ shape: x.shape, to: part(output, before), from: wholeBlock(x) }, ...margins];
}

/** By op. Together the blocks fill the outputs, except that StridedSliceGrad's is to be zeroed first. */
export const BLOCK_MOVES: Readonly<Record<string, (op: LocatedOp) => BlockCopy[]>> = {
  Transpose: (call) => {
    const { address, strides } = wholeBlock(call.inputs[0]);
    return fillOutput(call, { address, strides: intsOf(call.inputs[1]).map((axis) => strides.at(axis)!) });
  },

  BroadcastTo: (call) => {
    const [x] = call.inputs;
    return fillOutput(call, { address: x.address, strides: byteStrides(x, call.outputs[0].shape.length) });
  },

  Tile: (call) => {
    const [x, multiples] = call.inputs;
    const shape = intsOf(multiples).flatMap((count, axis) => [count, x.shape[axis]]);
    return fillOutput(call, { address: x.address, strides: byteStrides(x).flatMap((stride) => [0, stride]) }, shape);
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
    return [{ shape, to: elements, from: wholeBlock(call.inputs[4], shape) }];
  },

  Pad: padBlocks,
  PadV2: padBlocks,

  ConcatV2: ({ inputs, outputs }) => joinBlocks(outputs[0], inputs.slice(0, -1), intsOf(inputs.at(-1)!)[0]),
  Pack: ({ inputs, outputs, attrs }) => joinBlocks(outputs[0], inputs, attrs.axis as number),
  Split: (call) => splitBlocks(call, call.inputs[1], intsOf(call.inputs[0])[0]),
  SplitV: (call) => splitBlocks(call, call.inputs[0], intsOf(call.inputs[2])[0]),
  Unpack: (call) => splitBlocks(call, call.inputs[0], call.attrs.axis as number),
};
