// Softmax, LogSoftmax and the two cross-entropies.
import { bytesOf, sameShape, sizeOf, type OpSpec } from '../../../sdk/index.js';
import { renderSoftmax, type SoftmaxCode, type SoftmaxKind } from '../codegen/softmax.js';
import type { CpuKernel } from '../kernel.js';
import { checkIndicesStep } from './indices.js';
import { template, type KernelTable } from './steps.js';

const softmaxCode = template<SoftmaxCode, [SoftmaxKind]>(renderSoftmax);

function softmaxKernel({ inputs }: OpSpec, kind: SoftmaxKind): CpuKernel | undefined {
  const { dtype, shape } = inputs[0];
  const size = sizeOf(shape);
  if (dtype !== 'float32' || size === 0) return undefined;
  if (kind === 'crossEntropy' && !sameShape(shape, inputs[1].shape)) return undefined;
  const classes = shape[shape.length - 1];
  const rows = size / classes;
  const width = classes * 4;
  return {
    cost: () => rows * (20 + classes),
    plan(call, machine) {
      const code = softmaxCode(machine, kind);
      const [logits, labels = logits] = call.inputs;
      const [losses, result = losses] = call.outputs;
      const labelPitch = bytesOf(labels) / rows;
      const run = (begin: number, end: number) => {
        const [to, from] = [result.address + begin * width, logits.address + begin * width];
        const labelsAt = labels.address + begin * labelPitch;
        code.rows(to, from, end - begin, width, losses.address + begin * 4, labelsAt, labelPitch);
      };
      const step = { units: rows, run };
      return kind === 'sparseCrossEntropy' ? [checkIndicesStep(call, machine, labels, classes), step] : [step];
    },
  };
}

export const SOFTMAX_KERNELS: KernelTable = {
  Softmax: (op) => softmaxKernel(op, 'softmax'),
  LogSoftmax: (op) => softmaxKernel(op, 'logSoftmax'),
  SoftmaxCrossEntropyWithLogits: (op) => softmaxKernel(op, 'crossEntropy'),
  SparseSoftmaxCrossEntropyWithLogits: (op) => softmaxKernel(op, 'sparseCrossEntropy'),
};
