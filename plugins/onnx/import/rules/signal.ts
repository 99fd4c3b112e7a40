// Fourier transforms, as products with a matrix of sines and cosines, and their windows.
import { formatSpec, invalid, normalizeAxis, sizeOf, type Tensor, type ValueType } from '../../../../sdk/index.js';
import * as ops from '../../../../sdk/ops/index.js';
import { checkArray } from '../../../importer/index.js';
import { type Call, type Result, type Rule, type Rules } from '../call.js';
import { count, reshapeTo, Value } from '../value.js';
import { castTo, sliceAxis, takeAlong, widened } from './shared.js';

/**
 * Transforms the last axis but one of `x`, whose last axis holds a real number, or that and an imaginary one.
 * @param length That of the whole signal, to which `x` is cut or padded.
 */
function transform(x: Tensor, length: number, isInverse: boolean, isOneSided: boolean): Tensor {
  const [given, parts] = x.shape.slice(-2);
  if (!(length > 0) || (parts !== 1 && parts !== 2))
    throw invalid(`${formatSpec(x)} is no signal of length ${length}. Its last axis must have 1 or 2 parts.`);
  const half = Math.floor(length / 2) + 1;
  const isReal = isInverse && isOneSided;
  const [inputs, outputs, width] = [
    Math.min(given, isReal ? half : length),
    isOneSided && !isInverse ? half : length,
    isReal ? 1 : 2,
  ];
  checkArray("a Fourier transform's matrix", inputs * parts * outputs * width, 8);
  const matrix = new Float64Array(inputs * parts * outputs * width).map((_, at) => {
    const [row, column] = [Math.floor(at / (outputs * width)), at % (outputs * width)];
    const [input, output] = [Math.floor(row / parts), Math.floor(column / width)];
    const angle = ((isInverse ? 2 : -2) * Math.PI * ((input * output) % length)) / length;
    // A real signal's spectrum has each of these terms twice.
    const weight = (isReal && input > 0 && 2 * input !== length ? 2 : 1) / (isInverse ? length : 1);
    return weight * (row % parts === column % width ? Math.cos(angle) : Math.sin(angle) * (row % parts === 0 ? 1 : -1));
  });
  const leading = x.shape.slice(0, -2);
  const rows = reshapeTo(sliceAxis(x, leading.length, 0, inputs), [sizeOf(leading), inputs * parts]);
  const product = ops.matMul(
    rows,
    x.context.tensor(matrix, { dtype: x.dtype as ValueType, shape: [inputs * parts, outputs * width] }),
  );
  return reshapeTo(product, [...leading, outputs, width]);
}

function fourier(node: Call): Result {
  const { rank, shape } = node.value(0);
  const axis = normalizeAxis(node.opset < 20 ? node.attr('axis', 1) : node.number(2, -2), rank);
  if (axis === rank - 1) throw invalid('the axis must not be the last, which holds the parts of a number.');
  const [isInverse, isOneSided] = [node.flag('inverse'), node.flag('onesided')];
  const order = [...count(rank - 1).toSpliced(axis, 1), axis, rank - 1];
  const length = node.number(1, isInverse && isOneSided ? 2 * (shape[axis] - 1) : shape[axis]);
  return new Value(transform(node.tensor(0, order), length, isInverse, isOneSided), order);
}

function shortTimeFourier(node: Call): Result {
  const [{ shape }, window, step] = [node.value(0), node.optional(2), node.number(1)];
  const length = node.number(3, window?.shape[0]);
  if (!(step > 0 && length > 0 && length <= shape[1]))
    throw invalid(`frames of ${length} every ${step} do not fit in a signal of ${shape[1]}.`);
  const frames = Math.floor((shape[1] - length) / step) + 1;
  const positions = count(frames * length).map((at) => Math.floor(at / length) * step + (at % length));
  const cut = takeAlong(reshapeTo(node.tensor(0), [shape[0], shape[1], shape[2] ?? 1]), 1, positions, [frames, length]);
  return transform(window ? ops.mul(cut, ops.expandDims(window, 1)) : cut, length, false, node.flag('onesided', true));
}

/** A sum of cosines with these factors. */
function window(...factors: number[]): Rule {
  return (node) => {
    const size = node.number(0);
    const step = (2 * Math.PI) / (size - +!node.flag('periodic', true));
    const values = count(size).map((i) => factors.reduce((sum, factor, k) => sum + factor * Math.cos(k * i * step), 0));
    return castTo(node.ctx.tensor(Float32Array.from(values)), node.dtype('output_datatype', 'float32'));
  };
}

export const SIGNAL: Rules = {
  DFT: widened(fourier),
  STFT: widened(shortTimeFourier),
  HannWindow: window(0.5, -0.5),
  HammingWindow: window(25 / 46, -21 / 46),
  BlackmanWindow: window(0.42, -0.5, 0.08),
};
