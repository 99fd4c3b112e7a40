// LayerNorm, RmsNorm and their gradients.
import { sizeOf, type OpSpec } from '../../../sdk/index.js';
import { F32 } from '../codegen/lanes.js';
import { renderNormalize, type NormalizeCode } from '../codegen/normalize.js';
import type { CpuKernel } from '../kernel.js';
import { bytesOfAxis, foldSteps, foldWorkspace } from './fold.js';
import { bitsOf, ceilDiv, template, type KernelTable } from './steps.js';

/** The gradients of the vectors are summed over blocks of this many rows, and then over the blocks. */
const ROW_BLOCK = 32;

const normalizeCode = template<NormalizeCode, [boolean, boolean]>(renderNormalize);

function normalizeKernel({ name, inputs: [{ dtype, shape }], outputs }: OpSpec): CpuKernel | undefined {
  const [size, columns] = [sizeOf(shape), shape.at(-1)!];
  if (dtype !== 'float32' || size === 0) return undefined;
  const [rows, width, isBackward] = [size / columns, columns * 4, outputs.length > 1];
  const block = isBackward ? ROW_BLOCK : 1;
  const blocks = { outer: 1, length: ceilDiv(rows, block), inner: columns };
  const sumBytes = bytesOfAxis(blocks, F32);
  return {
    cost: () => rows * (30 + columns * (isBackward ? 1.2 : 0.5)),
    workspace: () => (isBackward ? (outputs.length - 1) * sumBytes + foldWorkspace(blocks, F32) : 0),
    plan({ inputs: [x, scale, other = scale], outputs: [y, ...vectors], attrs, workspace }, machine) {
      const code = normalizeCode(machine, name.startsWith('Layer'), isBackward);
      const epsilon = bitsOf(attrs.epsilon as number);
      const runRows = (first: number, count: number, sums: number) => {
        const at = first * width;
        const given = other.address + (isBackward ? at : 0);
        code.rows(count, y.address + at, x.address + at, given, scale.address, width, epsilon, sums, sums + sumBytes);
      };
      const run = (begin: number, end: number) => {
        if (!isBackward) return runRows(begin, end - begin, 0);
        vectors.forEach((_, i) => machine.zero(workspace + i * sumBytes + begin * width, (end - begin) * width));
        for (let at = begin; at < end; at++)
          runRows(at * block, Math.min(block, rows - at * block), workspace + at * width);
      };
      const spare = workspace + vectors.length * sumBytes;
      const sums = vectors.flatMap(({ address: to }, i) =>
        foldSteps(machine, 'sum', F32, blocks, { from: workspace + i * sumBytes, to, workspace: spare }),
      );
      return [{ units: blocks.length, run }, ...sums];
    },
  };
}

export const NORMALIZE_KERNELS: KernelTable = {
  LayerNorm: normalizeKernel,
  LayerNormGrad: normalizeKernel,
  RmsNorm: normalizeKernel,
  RmsNormGrad: normalizeKernel,
};
