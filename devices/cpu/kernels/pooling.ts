// Pooling and resizing of float32 images, and their gradients.
import {
  bilinearPositions,
  bytesOf,
  expr,
  nearestPositions,
  resolvePoolWindow,
  sizeOf,
  type Attrs,
  type OpSpec,
  type Shape,
} from '../../../sdk/index.js';
import type { TapKind } from '../codegen/taps.js';
import type { CpuKernel } from '../kernel.js';
import { MapKernel } from './map.js';
import type { KernelTable } from './steps.js';
import { canRun, inverted, tapCost, tapStep, windowTaps, type AxisTaps, type TapPass } from './taps.js';

function poolPass(kind: TapKind, source: Shape, attrs: Attrs): TapPass {
  const { batch, rows, columns, channels } = resolvePoolWindow(source, attrs);
  const [y, x] = [rows, columns].map((axis) => windowTaps(axis, (_, count) => (kind === 'scaled' ? 1 / count : 0)));
  return { kind, source, target: [batch, rows.output, columns.output, channels], y, x };
}

type ResizeTaps = (input: number, output: number, attrs: Attrs) => AxisTaps;

const bilinearTaps: ResizeTaps = (input, output, attrs) => ({
  count: 2 * output,
  list(tap) {
    const { lower, upper, weight } = bilinearPositions(input, output, attrs);
    for (let target = 0; target < output; target++) {
      tap(target, lower[target], 1 - weight[target]);
      tap(target, upper[target], weight[target]);
    }
  },
});

const nearestTaps: ResizeTaps = (input, output, attrs) => ({
  count: output,
  list: (tap) => nearestPositions(input, output, attrs).forEach((source, target) => tap(target, source, 1)),
});

function resizePass(kind: TapKind, tapsOf: ResizeTaps, source: Shape, target: Shape, attrs: Attrs): TapPass {
  const [y, x] = [1, 2].map((axis) => tapsOf(source[axis], target[axis], attrs));
  return { kind, source, target, y, x };
}

/** One pass from input `from` to the output. */
function passKernel({ inputs, outputs }: OpSpec, from: number, pass: TapPass): CpuKernel | undefined {
  if (inputs[from].dtype !== 'float32' || outputs[0].dtype !== 'float32' || !canRun(pass)) return undefined;
  return {
    cost: () => tapCost(pass),
    plan: (call, machine) => [tapStep(machine, pass, { to: call.outputs[0].address, from: call.inputs[from].address })],
  };
}

/** The output is float32 whatever the images are, so those of other dtypes are converted first. */
function bilinearKernel(op: OpSpec): CpuKernel | undefined {
  const { dtype, shape } = op.inputs[0];
  const pass = resizePass('blend', bilinearTaps, shape, op.outputs[0].shape, op.attrs);
  const convert = dtype !== 'float32' && MapKernel.of(expr.cast(expr.input(0, dtype), 'float32'));
  if (!convert || !canRun(pass)) return passKernel(op, 0, pass);
  return {
    cost: () => sizeOf(shape) / 4 + tapCost(pass),
    workspace: () => sizeOf(shape) * 4,
    plan: ({ inputs, outputs, workspace }, machine) => [
      convert.step(machine, inputs, { dtype: 'float32', shape, address: workspace }),
      tapStep(machine, pass, { to: outputs[0].address, from: workspace }),
    ],
  };
}

function resizeGradientKernel(op: OpSpec, tapsOf: ResizeTaps): CpuKernel | undefined {
  return passKernel(op, 0, inverted(resizePass('scaled', tapsOf, op.outputs[0].shape, op.inputs[0].shape, op.attrs)));
}

/** Notes the winner of each window, and then lets each pixel collect from the windows that it won. */
function maxPoolGradientKernel({ inputs: [images, , dy], attrs }: OpSpec): CpuKernel | undefined {
  const find = poolPass('argmax', images.shape, attrs);
  const collect = inverted({ ...find, kind: 'route' });
  if (images.dtype !== 'float32' || !canRun(find) || !canRun(collect)) return undefined;
  return {
    cost: () => tapCost(find) + tapCost(collect),
    workspace: () => bytesOf(dy),
    plan: ({ inputs, outputs, workspace }, machine) => [
      tapStep(machine, find, { to: workspace, from: inputs[0].address }),
      tapStep(machine, collect, { to: outputs[0].address, from: inputs[2].address, extra: workspace }),
    ],
  };
}

export const POOLING_KERNELS: KernelTable = {
  MaxPool: (op) => passKernel(op, 0, poolPass('max', op.inputs[0].shape, op.attrs)),
  MaxPoolGrad: maxPoolGradientKernel,
  AvgPool: (op) => passKernel(op, 0, poolPass('mean', op.inputs[0].shape, op.attrs)),
  AvgPoolGrad: (op) => passKernel(op, 1, inverted(poolPass('scaled', op.outputs[0].shape, op.attrs))),
  ResizeBilinear: bilinearKernel,
  ResizeBilinearGrad: (op) => resizeGradientKernel(op, bilinearTaps),
  // The maximum of one tap is that tap exactly, even if it is a negative zero.
  ResizeNearestNeighbor: (op) =>
    passKernel(op, 0, resizePass('max', nearestTaps, op.inputs[0].shape, op.outputs[0].shape, op.attrs)),
  ResizeNearestNeighborGrad: (op) => resizeGradientKernel(op, nearestTaps),
};
