// Ops that only move elements, each described as strided blocks. They serve every dtype that lies in memory.
import {
  bytesOf,
  bytesPerElement,
  intsOf,
  markAxes,
  normalizeAxis,
  resolveStridedSlice,
  sizeOf,
  type OpSpec,
  type Shape,
} from '../../../sdk/index.js';
import type { CpuKernel, KernelCall, Located, Step } from '../kernel.js';
import type { Machine } from '../machine.js';
import { copyStep, type BlockCopy, type Strided } from './blocks.js';
import { byteStrides } from './layout.js';
import { zeroStep, type KernelTable } from './steps.js';

function movingKernel(plan: (call: KernelCall, machine: Machine) => Step[]): KernelTable[string] {
  const cost = ({ outputs }: OpSpec) => outputs.reduce((sum, output) => sum + bytesOf(output) / 8, 0);
  const kernel: CpuKernel = { cost, plan };
  return ({ outputs }) => (outputs[0].dtype === 'string' ? undefined : kernel);
}

function copyKernel(blocksOf: (call: KernelCall) => BlockCopy[]): KernelTable[string] {
  return movingKernel((call, machine) => [copyStep(machine, bytesPerElement(call.outputs[0].dtype), blocksOf(call))]);
}

/** A tensor's elements in order, seen with `shape`. */
export function whole({ dtype, shape: own, address }: Located, shape = own): Strided {
  return { address, strides: byteStrides({ dtype, shape }) };
}

/** The elements of a tensor from `begin` on, in `steps` along each axis. */
function part(tensor: Located, begin: readonly number[], steps?: readonly number[]): Strided {
  const strides = byteStrides(tensor);
  return {
    address: strides.reduce((address, stride, axis) => address + begin[axis] * stride, tensor.address),
    strides: steps ? strides.map((stride, axis) => stride * steps[axis]) : strides,
  };
}

function fillOutput({ outputs: [output] }: KernelCall, from: Strided, shape = output.shape): BlockCopy[] {
  return [{ shape, to: whole(output, shape), from }];
}

/** The blocks that copy `parts` to their places along `axis` of `joined`. */
function joinBlocks(joined: Located, parts: readonly Located[], axis: number): Required<BlockCopy>[] {
  const outer = sizeOf(joined.shape.slice(0, normalizeAxis(axis, joined.shape.length)));
  const { strides } = whole(joined, [outer, sizeOf(joined.shape) / outer]);
  let address = joined.address;
  return parts.map((tensor) => {
    const shape = [outer, sizeOf(tensor.shape) / outer];
    const to = { address, strides };
    address += bytesOf(tensor) / outer;
    return { shape, to, from: whole(tensor, shape) };
  });
}

function splitBlocks({ outputs }: KernelCall, joined: Located, axis: number): BlockCopy[] {
  return joinBlocks(joined, outputs, axis).map(({ shape, to, from }) => ({ shape, to: from, from: to }));
}

function stridedSlice({ inputs, attrs }: KernelCall, sliced: Located): { shape: Shape; elements: Strided } {
  const [first, stop, steps] = inputs.slice(1, 4).map(intsOf);
  const { begin, strides, lengths } = resolveStridedSlice(sliced.shape, first, stop, steps, attrs);
  return { shape: lengths, elements: part(sliced, begin, strides) };
}

/** The input, and for each axis the margins that no earlier axis has covered. */
function padBlocks({ inputs: [x, paddings, value], outputs: [output] }: KernelCall): BlockCopy[] {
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
  return [{ shape: x.shape, to: part(output, before), from: whole(x) }, ...margins];
}

export const COPY_KERNELS: KernelTable = {
  Transpose: copyKernel((call) => {
    const { address, strides } = whole(call.inputs[0]);
    return fillOutput(call, { address, strides: intsOf(call.inputs[1]).map((axis) => strides.at(axis)!) });
  }),

  BroadcastTo: copyKernel((call) => {
    const [x] = call.inputs;
    return fillOutput(call, { address: x.address, strides: byteStrides(x, call.outputs[0].shape.length) });
  }),

  Tile: copyKernel((call) => {
    const [x, multiples] = call.inputs;
    const shape = intsOf(multiples).flatMap((count, axis) => [count, x.shape[axis]]);
    return fillOutput(call, { address: x.address, strides: byteStrides(x).flatMap((stride) => [0, stride]) }, shape);
  }),

  ReverseV2: copyKernel((call) => {
    const [x, axes] = call.inputs;
    const reversed = markAxes(intsOf(axes), x.shape.length);
    const begin = x.shape.map((length, axis) => (reversed[axis] ? length - 1 : 0));
    const steps = reversed.map((backwards) => (backwards ? -1 : 1));
    return fillOutput(call, part(x, begin, steps));
  }),

  Slice: copyKernel((call) => fillOutput(call, part(call.inputs[0], intsOf(call.inputs[1])))),

  StridedSlice: copyKernel((call) => {
    const { shape, elements } = stridedSlice(call, call.inputs[0]);
    return fillOutput(call, elements, shape);
  }),

  StridedSliceGrad: movingKernel((call, machine) => {
    const [output] = call.outputs;
    const { shape, elements } = stridedSlice(call, output);
    const block = { shape, to: elements, from: whole(call.inputs[4], shape) };
    return [
      zeroStep(machine, output.address, bytesOf(output)),
      copyStep(machine, bytesPerElement(output.dtype), [block]),
    ];
  }),

  Pad: copyKernel(padBlocks),
  PadV2: copyKernel(padBlocks),

  ConcatV2: copyKernel(({ inputs, outputs }) => joinBlocks(outputs[0], inputs.slice(0, -1), intsOf(inputs.at(-1)!)[0])),
  Pack: copyKernel(({ inputs, outputs, attrs }) => joinBlocks(outputs[0], inputs, attrs.axis as number)),
  Split: copyKernel((call) => splitBlocks(call, call.inputs[1], intsOf(call.inputs[0])[0])),
  SplitV: copyKernel((call) => splitBlocks(call, call.inputs[0], intsOf(call.inputs[2])[0])),
  Unpack: copyKernel((call) => splitBlocks(call, call.inputs[0], call.attrs.axis as number)),
};
