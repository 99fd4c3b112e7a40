// Ops that move elements by index: GatherV2, OneHot and UnsortedSegmentSum.
import {
  bytesOf,
  bytesPerElement,
  intsOf,
  resolveGather,
  sizeOf,
  wholeBlock,
  type OpSpec,
} from '../../../sdk/index.js';
import { renderIndexed, renderSegmentSum, type IndexedCode, type SegmentSumCode } from '../codegen/copy.js';
import { LANES, type Lanes } from '../codegen/lanes.js';
import type { CpuKernel } from '../kernel.js';
import { copyStep } from './blocks.js';
import { bytesOfAxis, foldSteps, foldWorkspace, type FoldedAxis } from './fold.js';
import { checkIndicesStep } from './indices.js';
import { ceilDiv, ELEMENTS_PER_CALL, groupedStep, template, type KernelTable } from './steps.js';

/** A longer slice is copied in bands, so that threads can share a few large ones. */
const GATHER_BAND_BYTES = 32 << 10;
// The blocks of a segment sum.
const MAX_BLOCKS = 64;
const MIN_BLOCK_ELEMENTS = 1 << 14;

const indexedCode = template<IndexedCode, [number, number]>(renderIndexed);
const segmentSumCode = template<SegmentSumCode, [Lanes, number]>(renderSegmentSum);

const gather: CpuKernel = {
  cost: ({ inputs, outputs }) => 3 * sizeOf(inputs[1].shape) + bytesOf(outputs[0]) / 8,
  plan(call, machine) {
    const [params, indices, axis] = call.inputs;
    const geometry = resolveGather(params.shape, indices.shape, intsOf(axis)[0], call.attrs.batch_dims as number);
    const { batch, outer, length, inner, count } = geometry;
    const [size, indexBytes] = [bytesPerElement(params.dtype), bytesPerElement(indices.dtype)];
    const code = indexedCode(machine, size, indexBytes);
    const slice = inner * size;
    const bands = ceilDiv(slice, GATHER_BAND_BYTES);
    const gatherBand = (group: number, begin: number, end: number) => {
      const [line, left] = [Math.floor(group / bands), (group % bands) * GATHER_BAND_BYTES];
      const [to, from] = [call.outputs[0].address + line * count * slice, params.address + line * length * slice];
      const chosen = indices.address + Math.floor(line / outer) * count * indexBytes;
      code.gather(to + left, from + left, chosen, begin, end, slice, Math.min(GATHER_BAND_BYTES, slice - left));
    };
    return [
      checkIndicesStep(call, machine, indices, length),
      groupedStep(batch * outer * bands, count, gatherBand, ceilDiv(ELEMENTS_PER_CALL, inner)),
    ];
  },
};

const oneHot: CpuKernel = {
  cost: ({ inputs, outputs }) => 5 * sizeOf(inputs[0].shape) + bytesOf(outputs[0]) / 16,
  plan({ inputs: [indices, , on, off], outputs: [output], attrs }, machine) {
    const size = bytesPerElement(output.dtype);
    const code = indexedCode(machine, size, bytesPerElement(indices.dtype));
    const axis = attrs.axis === -1 ? indices.shape.length : (attrs.axis as number);
    const [depth, inner] = [output.shape[axis], sizeOf(indices.shape.slice(axis))];
    const shape = [sizeOf(output.shape)];
    return [
      copyStep(machine, size, [{ shape, to: wholeBlock(output, shape), from: { address: off.address, strides: [0] } }]),
      {
        units: sizeOf(indices.shape),
        run: (begin, end) => code.mark(output.address, on.address, indices.address, begin, end, depth, inner),
      },
    ];
  },
};

/** Many slices for few segments are summed in blocks, whose sums are then added. Otherwise there is one block. */
function blocksOf({ inputs: [data, ids], outputs: [{ shape }] }: OpSpec): FoldedAxis {
  const most = Math.min(MAX_BLOCKS, sizeOf(ids.shape) / (4 * shape[0]), sizeOf(data.shape) / MIN_BLOCK_ELEMENTS);
  return { outer: 1, length: Math.max(1, Math.floor(most)), inner: sizeOf(shape) };
}

/** A unit is one segment of one block. It reads all the block's ids, so that its sum is taken in the order of the data. */
const segmentSum: CpuKernel = {
  cost: ({ inputs, outputs }) => 3 * sizeOf(inputs[1].shape) + (bytesOf(inputs[0]) + bytesOf(outputs[0])) / 12,
  workspace(op) {
    const [blocks, lanes] = [blocksOf(op), LANES[op.outputs[0].dtype]];
    return blocks.length === 1 ? 0 : bytesOfAxis(blocks, lanes) + foldWorkspace(blocks, lanes);
  },
  plan(call, machine) {
    const [data, ids] = call.inputs;
    const [output] = call.outputs;
    const [lanes, idBytes] = [LANES[data.dtype], bytesPerElement(ids.dtype)];
    const code = segmentSumCode(machine, lanes, idBytes);
    const [segments] = output.shape;
    const slice = bytesOf(output) / segments;
    const blocks = blocksOf(call);
    const sums = blocks.length === 1 ? output.address : call.workspace;
    const firstOf = (block: number) => Math.floor((sizeOf(ids.shape) * block) / blocks.length);
    const sumBlock = (block: number, begin: number, end: number) => {
      const [to, first] = [sums + block * segments * slice, firstOf(block)];
      const count = firstOf(block + 1) - first;
      machine.zero(to + begin * slice, (end - begin) * slice);
      code.addSlices(to, data.address + first * slice, ids.address + first * idBytes, count, begin, end, slice);
    };
    const steps = [
      checkIndicesStep(call, machine, ids, segments, true),
      groupedStep(blocks.length, segments, sumBlock),
    ];
    if (blocks.length === 1) return steps;
    const places = { from: sums, to: output.address, workspace: sums + bytesOfAxis(blocks, lanes) };
    return [...steps, ...foldSteps(machine, 'sum', lanes, blocks, places)];
  },
};

export const GATHER_KERNELS: KernelTable = {
  GatherV2: ({ outputs }) => (outputs[0].dtype === 'string' ? undefined : gather),
  OneHot: ({ outputs }) => (outputs[0].dtype === 'string' ? undefined : oneHot),
  UnsortedSegmentSum: ({ outputs }) => (outputs[0].dtype in LANES ? segmentSum : undefined),
};
