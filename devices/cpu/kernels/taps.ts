// Builds the tables of the taps template, and runs it over lines of images.
import type { Shape, WindowAxis } from '../../../sdk/index.js';
import { renderTaps, TAP_BYTES, type TapCode, type TapKind } from '../codegen/taps.js';
import type { KernelStep } from '../kernel.js';
import { SCRATCH_BYTES, type Machine } from '../machine.js';
import { template } from './steps.js';

/** Lists the taps along one axis. Taps of the same target are used in the order that they are listed. */
export interface AxisTaps {
  /** An upper bound on the number of taps. */
  readonly count: number;
  list(tap: (target: number, source: number, weight: number) => void): void;
}

/** NHWC images, made from others of the same batch and channels. */
export interface TapPass {
  readonly kind: TapKind;
  readonly target: Shape;
  readonly source: Shape;
  readonly y: AxisTaps;
  readonly x: AxisTaps;
}

export interface TapPlaces {
  readonly to: number;
  readonly from: number;
  /** See `TapKind`. For `route` it is the first of a batch of images. */
  readonly extra?: number;
}

const tapCode = template<TapCode, [TapKind]>(renderTaps);

/** Where an output's window starts, and which of its taps lie in the image. */
export function windowAt(
  { input, size, stride, dilation, before }: WindowAxis,
  target: number,
): { start: number; first: number; end: number } {
  const start = target * stride - before;
  const first = Math.min(size, Math.max(0, Math.ceil(-start / dilation)));
  return { start, first, end: Math.max(first, Math.min(size, Math.ceil((input - start) / dilation))) };
}

/** The taps of a window that lie in the image. `weightOf` is given the tap's place in the window, and how many do. */
export function windowTaps(axis: WindowAxis, weightOf: (tap: number, count: number) => number = () => 0): AxisTaps {
  const { input, output, size, dilation } = axis;
  return {
    count: output * Math.min(size, input),
    list(tap) {
      for (let target = 0; target < output; target++) {
        const { start, first, end } = windowAt(axis, target);
        for (let place = first; place < end; place++)
          tap(target, start + place * dilation, weightOf(place, end - first));
      }
    },
  };
}

/** The pass whose taps run the other way, which is the gradient of a linear one. */
export function inverted({ kind, target, source, y, x }: TapPass): TapPass {
  const invert = (taps: AxisTaps): AxisTaps => ({
    count: taps.count,
    list: (tap) => taps.list((to, from, weight) => tap(from, to, weight)),
  });
  return { kind, target: source, source: target, y: invert(y), x: invert(x) };
}

function tableWords(targets: number, taps: AxisTaps): number {
  return targets + 1 + (taps.count * TAP_BYTES) / 4;
}

/** Whether there is something to read and to write, and the tables fit in the scratch space. */
export function canRun({ target, source, y, x }: TapPass): boolean {
  const words = tableWords(target[1], y) + tableWords(target[2], x);
  return !source.includes(0) && !target.includes(0) && words * 4 <= SCRATCH_BYTES;
}

export function tapCost({ target: [batch, height, width, channels], y, x }: TapPass): number {
  return batch * (height * width + y.count * x.count) * (2 + channels / 6);
}

/** The bounds of each target's taps and then the taps, as they will lie at `address`. */
function buildTable(address: number, targets: number, taps: AxisTaps, stride: number, floats: boolean): Int32Array {
  const words = new Int32Array(tableWords(targets, taps));
  const weights = floats ? new Float32Array(words.buffer) : words;
  // A counting sort: each target's entry starts as the word at which its taps begin, and moves on as they are placed.
  const next = new Int32Array(targets + 1);
  const listed: number[] = [];
  taps.list((target, source, weight) => {
    listed.push(target, source, weight);
    next[target + 1] += TAP_BYTES / 4;
  });
  for (let target = 0; target <= targets; target++) {
    next[target] += target === 0 ? targets + 1 : next[target - 1];
    words[target] = address + next[target] * 4;
  }
  for (let at = 0; at < listed.length; at += 3) {
    const target = listed[at];
    words[next[target]++] = listed[at + 1] * stride;
    weights[next[target]++] = listed[at + 2];
  }
  return words;
}

/** Gives a function that makes lines `begin` to `end`, counted through the batch. */
export function lineRunner(machine: Machine, pass: TapPass): (places: TapPlaces, begin: number, end: number) => void {
  const { kind, target, source } = pass;
  const code = tapCode(machine, kind);
  const [, height, width, channels] = target;
  const pixelBytes = channels * 4;
  const [lineBytes, imageBytes] = [width * pixelBytes, source[1] * source[2] * pixelBytes];
  const floats = kind === 'scaled' || kind === 'blend';
  const yAddress = machine.scratch;
  const yTable = buildTable(yAddress, height, pass.y, source[2] * pixelBytes, floats);
  const xAddress = yAddress + yTable.byteLength;
  const xTable = buildTable(xAddress, width, pass.x, pixelBytes, floats);

  return ({ to, from, extra = 0 }, begin, end) => {
    const tables = machine.view('int32', yAddress, yTable.length + xTable.length) as Int32Array;
    tables.set(yTable);
    tables.set(xTable, yTable.length);
    for (let index = begin; index < end; index++) {
      const y = index % height;
      const image = Math.floor(index / height) * imageBytes;
      const extraAt = kind === 'route' ? extra + image : extra;
      code.line(
        to + index * lineBytes,
        y * lineBytes,
        from + image,
        extraAt,
        yAddress + y * 4,
        xAddress,
        width,
        pixelBytes,
      );
    }
  };
}

export function tapStep(machine: Machine, pass: TapPass, places: TapPlaces): KernelStep {
  const runLines = lineRunner(machine, pass);
  return { units: pass.target[0] * pass.target[1], run: (begin, end) => runLines(places, begin, end) };
}
