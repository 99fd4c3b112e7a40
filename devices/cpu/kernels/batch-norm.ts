// FusedBatchNormV3, as maps and means over the pixels.
import { expr, sizeOf, type Expr } from '../../../sdk/index.js';
import { F32 } from '../codegen/lanes.js';
import type { CpuKernel, Located, KernelStep } from '../kernel.js';
import { foldSteps, foldWorkspace, type FoldedAxis } from './fold.js';
import { MapKernel } from './map.js';
import { aligned, type KernelTable } from './steps.js';

const { add, sub, mul, div, sqrt } = expr;

/** The map of a formula in float32 inputs, made on first use. */
function formula(write: (...inputs: Expr[]) => Expr): () => MapKernel {
  let kernel: MapKernel | undefined;
  const inputs = Array.from({ length: write.length }, (_, index) => expr.input(index, 'float32'));
  return () => (kernel ??= MapKernel.of(write(...inputs))!);
}

const copy = formula((x) => x);
const squaredDeviation = formula((x, mean) => mul(sub(x, mean), sub(x, mean)));
const gainOf = formula((scale, variance, epsilon) => div(scale, sqrt(add(variance, epsilon))));
const normalize = formula((x, mean, gain, offset) => add(mul(sub(x, mean), gain), offset));
const times = formula((x, weight) => mul(x, weight));
const blend = formula((batch, weight, running, kept) => add(mul(batch, weight), mul(running, kept)));

/** The workspace starts with the numbers that the maps need, each aligned as a tensor is. */
const NUMBERS_BYTES = 64;

function batchNormKernel(pixels: FoldedAxis): CpuKernel {
  const gainBytes = aligned(pixels.inner * 4);
  return {
    cost: ({ attrs }) => pixels.length * pixels.inner * (attrs.is_training ? 1.2 : 0.4),
    workspace: () => NUMBERS_BYTES + gainBytes + foldWorkspace(pixels, F32),
    plan({ inputs: [x, scale, offset, ...running], outputs: [y, ...vectors], attrs, workspace }, machine) {
      const [updated, [mean, variance, spare]] = [vectors.slice(0, 2), vectors.slice(2)];
      const map = (kernel: () => MapKernel, to: Located, ...inputs: Located[]) => kernel().step(machine, inputs, to);
      const factor = attrs.exponential_avg_factor as number;
      // The running variance is the unbiased estimate.
      const unbiased = pixels.length / Math.max(pixels.length - 1, 1);
      const numbers = [attrs.epsilon as number, 1 - factor, factor, factor * unbiased];
      const [epsilon, kept, ...weights] = numbers.map((_, index) => ({ ...spare, address: workspace + 16 * index }));
      const gain = { ...scale, address: workspace + NUMBERS_BYTES };
      const writeNumbers = () => {
        numbers.forEach((value, index) => (machine.view('float32', workspace + 16 * index, 1)[0] = value));
        machine.zero(spare.address, 4);
      };
      const average = (to: Located, from: Located) => {
        const places = { from: from.address, to: to.address, workspace: gain.address + gainBytes };
        return foldSteps(machine, 'mean', F32, pixels, { ...places, divisor: pixels.length });
      };

      const steps: KernelStep[] = [{ units: 1, run: writeNumbers }];
      // Until it is written last, y holds the squared deviations.
      if (attrs.is_training)
        steps.push(...average(mean, x), map(squaredDeviation, y, x, mean), ...average(variance, y));
      [mean, variance].forEach((used, i) => {
        if (!attrs.is_training) steps.push(map(copy, used, running[i]), map(copy, updated[i], running[i]));
        else if (factor === 1) steps.push(map(times, updated[i], used, weights[i]));
        else steps.push(map(blend, updated[i], used, weights[i], running[i], kept));
      });
      return [...steps, map(gainOf, gain, scale, variance, epsilon), map(normalize, y, x, mean, gain, offset)];
    },
  };
}

export const BATCH_NORM_KERNELS: KernelTable = {
  FusedBatchNormV3({ inputs: [{ dtype, shape }] }) {
    if (dtype !== 'float32' || sizeOf(shape) === 0) return undefined;
    return batchNormKernel({ outer: 1, length: sizeOf(shape) / shape[3], inner: shape[3] });
  },
};
