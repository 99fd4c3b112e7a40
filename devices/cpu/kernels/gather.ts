// Ops that move elements by index: GatherV2, OneHot and UnsortedSegmentSum.
import { bytesOf, bytesPerElement, intsOf, resolveGather, sizeOf, wholeBlock } from '../../../sdk/index.js';
import { renderIndexed, renderSegmentSum, type IndexedCode, type SegmentSumCode } from '../codegen/copy.js';
import { LANES, type Lanes } from '../codegen/lanes.js';
import type { CpuKernel } from '../kernel.js';
import { copyStep } from './blocks.js';
import { checkIndicesStep } from './indices.js';
import { ceilDiv, ELEMENTS_PER_CALL, groupedStep, template, type KernelTable } from './steps.js';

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
    const gatherLine = (line: number, begin: number, end: number) => {
      const [to, from] = [call.outputs[0].address + line * count * slice, params.address + line * length * slice];
      code.gather(to, from, indices.address + Math.floor(line / outer) * count * indexBytes, begin, end, slice);
    };
    return [
      checkIndicesStep(call, machine, indices, length),
      groupedStep(batch * outer, count, gatherLine, ceilDiv(ELEMENTS_PER_CALL, inner)),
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

/** Threads share out the segments, and each reads all the ids, so that every sum is taken in the order of the data. */
const segmentSum: CpuKernel = {
  cost: ({ inputs, outputs }) => 3 * sizeOf(inputs[1].shape) + (bytesOf(inputs[0]) + bytesOf(outputs[0])) / 12,
  plan(call, machine) {
    const [data, ids] = call.inputs;
    const [output] = call.outputs;
    const code = segmentSumCode(machine, LANES[data.dtype], bytesPerElement(ids.dtype));
    const [segments] = output.shape;
    const slice = bytesOf(output) / segments;
    const run = (begin: number, end: number) => {
      machine.zero(output.address + begin * slice, (end - begin) * slice);
      code.addSlices(output.address, data.address, ids.address, sizeOf(ids.shape), begin, end, slice);
    };
    return [checkIndicesStep(call, machine, ids, segments, true), { units: segments, run }];
  },
};

export const GATHER_KERNELS: KernelTable = {
  GatherV2: ({ outputs }) => (outputs[0].dtype === 'string' ? undefined : gather),
  OneHot: ({ outputs }) => (outputs[0].dtype === 'string' ? undefined : oneHot),
  UnsortedSegmentSum: ({ outputs }) => (outputs[0].dtype in LANES ? segmentSum : undefined),
};
