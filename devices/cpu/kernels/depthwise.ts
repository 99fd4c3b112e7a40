// Depthwise convolution of float32 images, and its gradients.
//
// With a channel multiplier, each input channel is first repeated that often, so that the passes see one filter for
// each channel. The input's gradient sums over the repeats.
import { resolveWindow, sizeOf, type OpSpec, type Shape, type WindowGeometry } from '../../../sdk/index.js';
import { F32 } from '../codegen/lanes.js';
import type { CpuKernel, KernelStep } from '../kernel.js';
import type { Machine } from '../machine.js';
import { copyStep } from './blocks.js';
import { bytesOfAxis, foldSteps, foldWorkspace, type FoldedAxis } from './fold.js';
import { ceilDiv, withTail, type KernelTable } from './steps.js';
import {
  canRun,
  inverted,
  lineRunner,
  tapCost,
  tapStep,
  windowAt,
  windowTaps,
  type TapPass,
  type TapPlaces,
} from './taps.js';
import { machineCodeFor } from './tiles.js';

/** The filter's gradient is summed over runs of about this many pixels, and then over the runs. */
const PIXELS_PER_RUN = 512;

interface Depthwise {
  readonly window: WindowGeometry;
  readonly pass: TapPass;
  /** The input with its channels repeated. */
  readonly repeats: FoldedAxis;
  /** Workspace for the repeated input. None is needed without a multiplier. */
  readonly repeatBytes: number;
}

function depthwiseOf({ attrs, outputs }: OpSpec, images: Shape, filter: Shape): Depthwise | undefined {
  const window = resolveWindow(images, filter, attrs);
  const { batch, rows, columns } = window;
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
  return { window, pass, repeats, repeatBytes: multiplier === 1 ? 0 : bytesOfAxis(repeats, F32) };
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

/** Neighbouring pixels with the same taps, which are all but those at the edges, are made together. */
function stepInMachineCode(
  machine: Machine,
  { pass, window: { batch, rows, columns } }: Depthwise,
  { to, from, extra }: Required<TapPlaces>,
): KernelStep | undefined {
  const code = machineCodeFor(machine, tapCost(pass))?.depthwise;
  if (!code || pass.target[3] % code.lanes !== 0) return undefined;
  const pixelBytes = pass.target[3] * 4;
  const lineBytes = columns.input * pixelBytes;
  const steps = {
    pixelBytes,
    pixelStep: columns.stride * pixelBytes,
    lineStep: rows.dilation * lineBytes,
    tapStep: columns.dilation * pixelBytes,
    size: columns.size,
  };
  const runs: ({ column: number; width: number } & ReturnType<typeof windowAt>)[] = [];
  for (let column = 0; column < columns.output; column++) {
    const [x, last] = [windowAt(columns, column), runs.at(-1)];
    if (last?.first === x.first && last.end === x.end) last.width++;
    else runs.push({ column, width: 1, ...x });
  }
  const makeLine = (line: number): void => {
    const y = windowAt(rows, line % rows.output);
    const source =
      from + (Math.floor(line / rows.output) * rows.input + y.start) * lineBytes + y.first * steps.lineStep;
    for (const { column, width, start, first, end } of runs) {
      const [target, weights] = [
        to + (line * columns.output + column) * pixelBytes,
        extra + (y.first * columns.size + first) * pixelBytes,
      ];
      code.run(
        target,
        source + start * pixelBytes + first * steps.tapStep,
        weights,
        width,
        steps,
        y.end - y.first,
        end - first,
      );
    }
  };
  return {
    units: batch * rows.output,
    run(begin, end) {
      for (let line = begin; line < end; line++) makeLine(line);
    },
  };
}

function forwardKernel(depthwise: Depthwise): CpuKernel {
  return {
    cost: () => tapCost(depthwise.pass),
    workspace: () => depthwise.repeatBytes,
    appliesTail: true,
    plan({ inputs: [images, filter], outputs, workspace, tail }, machine) {
      const [steps, from] = repeatChannels(machine, depthwise, images.address, workspace);
      const places = { to: outputs[0].address, from, extra: filter.address };
      const step = stepInMachineCode(machine, depthwise, places) ?? tapStep(machine, depthwise.pass, places);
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
