// Depthwise convolution of float32 images, and its gradients.
//
// With a channel multiplier, each input channel is first repeated that often, so that the passes see one filter for
// each channel. The input's gradient sums over the repeats.
import { resolveWindow, sizeOf, type OpSpec, type Shape } from '../../../sdk/index.js';
import { F32 } from '../codegen/lanes.js';
import type { CpuKernel, KernelStep } from '../kernel.js';
import type { Machine } from '../machine.js';
import { copyStep } from './blocks.js';
import { bytesOfAxis, foldSteps, foldWorkspace, type FoldedAxis } from './fold.js';
import { ceilDiv, withTail, type KernelTable } from './steps.js';
import { canRun, inverted, lineRunner, tapCost, tapStep, windowTaps, type TapPass } from './taps.js';

/** The filter's gradient is summed over runs of about this many pixels, and then over the runs. */
const PIXELS_PER_RUN = 512;

interface Depthwise {
  readonly pass: TapPass;
  /** The input with its channels repeated. */
  readonly repeats: FoldedAxis;
  /** Workspace for the repeated input. None is needed without a multiplier. */
  readonly repeatBytes: number;
}

function depthwiseOf({ attrs, outputs }: OpSpec, images: Shape, filter: Shape): Depthwise | undefined {
  const { batch, rows, columns } = resolveWindow(images, filter, attrs);
  const [, , channels, multiplier] = filter;
  const tapBytes = channels * multiplier * 4;
  const pass: TapPass = {
    kind: 'filter',
    source: images.with(3, channels * multiplier),
    target: [batch, rows.output, columns.output, channels * multiplier],
    y: windowTaps(rows, (tap) => tap * columns.size * tapBytes),
    x: windowTaps(columns, (tap) => tap * tapBytes),
  };
  if (outputs[0].dtype !== 'float32' || !canRun(pass) || !canRun(inverted(pass))) return undefined;
  const repeats = { outer: sizeOf(images), length: multiplier, inner: 1 };
  return { pass, repeats, repeatBytes: multiplier === 1 ? 0 : bytesOfAxis(repeats, F32) };
}

/** The steps that repeat the channels of the images at `address`, and where they leave them. */
function repeatChannels(
  machine: Machine,
  { repeats }: Depthwise,
  address: number,
  room: number,
): [KernelStep[], number] {
  const { outer, length } = repeats;
  if (length === 1) return [[], address];
  const to = { address: room, strides: [length * 4, 4] };
  return [[copyStep(machine, 4, [{ shape: [outer, length], to, from: { address, strides: [4, 0] } }])], room];
}

function forwardKernel(depthwise: Depthwise): CpuKernel {
  return {
    cost: () => tapCost(depthwise.pass),
    workspace: () => depthwise.repeatBytes,
    appliesTail: true,
    plan({ inputs: [images, filter], outputs, workspace, tail }, machine) {
      const [steps, from] = repeatChannels(machine, depthwise, images.address, workspace);
      const step = tapStep(machine, depthwise.pass, { to: outputs[0].address, from, extra: filter.address });
      return [...steps, withTail(step, tail)];
    },
  };
}

function inputGradientKernel({ pass, repeats, repeatBytes }: Depthwise): CpuKernel {
  return {
    cost: () => tapCost(inverted(pass)),
    workspace: () => repeatBytes + foldWorkspace(repeats, F32),
    appliesTail: !repeatBytes,
    plan({ inputs: [, filter, dy], outputs: [{ address }], workspace, tail }, machine) {
      const to = repeatBytes ? workspace : address;
      const step = tapStep(machine, inverted(pass), { to, from: dy.address, extra: filter.address });
      if (!repeatBytes) return [withTail(step, tail)];
      const places = { from: to, to: address, workspace: workspace + repeatBytes };
      return [step, ...foldSteps(machine, 'sum', F32, repeats, places)];
    },
  };
}

function filterGradientKernel(depthwise: Depthwise, filterSize: number): CpuKernel {
  const { pass, repeatBytes } = depthwise;
  const [batch, height, width] = pass.target;
  const lines = batch * height;
  const linesPerRun = ceilDiv(PIXELS_PER_RUN, width);
  const runs = { outer: 1, length: ceilDiv(lines, linesPerRun), inner: filterSize };
  return {
    cost: () => 2 * tapCost(pass),
    workspace: () => repeatBytes + bytesOfAxis(runs, F32) + foldWorkspace(runs, F32),
    plan({ inputs: [images, , dy], outputs, workspace }, machine) {
      const [steps, from] = repeatChannels(machine, depthwise, images.address, workspace);
      const runLines = lineRunner(machine, { ...pass, kind: 'correlate' });
      const sums = workspace + repeatBytes;
      const sumRuns = (begin: number, end: number) => {
        for (let run = begin; run < end; run++) {
          const extra = sums + run * filterSize * 4;
          machine.zero(extra, filterSize * 4);
          runLines({ to: dy.address, from, extra }, run * linesPerRun, Math.min(lines, (run + 1) * linesPerRun));
        }
      };
      const places = { from: sums, to: outputs[0].address, workspace: sums + bytesOfAxis(runs, F32) };
      return [...steps, { units: runs.length, run: sumRuns }, ...foldSteps(machine, 'sum', F32, runs, places)];
    },
  };
}

export const DEPTHWISE_KERNELS: KernelTable = {
  DepthwiseConv2dNative(op) {
    const depthwise = depthwiseOf(op, op.inputs[0].shape, op.inputs[1].shape);
    return depthwise && forwardKernel(depthwise);
  },
  DepthwiseConv2dNativeBackpropInput(op) {
    const depthwise = depthwiseOf(op, op.outputs[0].shape, op.inputs[1].shape);
    return depthwise && inputGradientKernel(depthwise);
  },
  DepthwiseConv2dNativeBackpropFilter(op) {
    const depthwise = depthwiseOf(op, op.inputs[0].shape, op.outputs[0].shape);
    return depthwise && filterGradientKernel(depthwise, sizeOf(op.outputs[0].shape));
  },
};
