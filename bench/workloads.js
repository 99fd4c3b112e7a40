// Work that any side can be asked for, on any device. `work` names a function of programs/tensoryard-side.js and of
// each peer's program, `calls` is which call's result is checked, and `size` is that result's number of elements.
import { sampleValues } from './measure.js';
import { INPUTS, LEARNING_RATE } from './model.js';

/** Larger inputs repeat this many values, so they are quick to make and to send. A prime lines up with no axis. */
const PERIOD = 65_521;
export const VOCABULARY = 512;

const sizeOf = (shape) => shape.reduce((a, b) => a * b, 1);

function floats(shape, seed, scale = 1, offset = 0) {
  return { shape, values: sampleValues(Math.min(PERIOD, sizeOf(shape)), seed, scale).map((value) => value + offset) };
}

function tokens(shape, seed) {
  const { values } = floats(shape, seed, VOCABULARY, VOCABULARY / 2);
  return { shape, values: values.map((value) => Math.floor(value) % VOCABULARY), integers: true };
}

function onOneInput(work, title, shape) {
  return { work, title, inputs: [floats(shape, 1, 8)], size: sizeOf(shape) };
}

const count = (elements) => `${elements.toLocaleString('en')} elements`;

export const tiny = () => onOneInput('add', 'Add 4 elements, queued', [4]);
export const tinyRead = () => onOneInput('addAndRead', 'Add 4 elements and read the sum', [4]);
export const upload = (size) => onOneInput('upload', `Upload ${count(size)}`, [size]);
export const download = (size) => onOneInput('download', `Negate and download ${count(size)}`, [size]);
export const gelu = (size) => onOneInput('gelu', `GELU of ${count(size)}, compiled`, [size]);
export const softmax = (side) => onOneInput('softmax', `Softmax of ${side} x ${side}`, [side, side]);

export function matmul(rows, depth = rows, columns = rows) {
  return {
    work: 'matmul',
    title: `${rows}x${depth} by ${depth}x${columns}`,
    inputs: [floats([rows, depth], 1), floats([depth, columns], 2)],
    size: rows * columns,
    flops: 2 * rows * depth * columns,
  };
}

export function conv(batch) {
  const inputs = [floats([batch, 56, 56, 64], 1), floats([3, 3, 64, 64], 2)];
  const size = sizeOf(inputs[0].shape);
  return { work: 'conv', title: `${batch}x56x56x64 by 3x3x64x64, SAME`, inputs, size, flops: 2 * size * 3 * 3 * 64 };
}

// A training step gives its loss, and a later step's loss depends on every gradient.

export function mlp() {
  const title = 'An SGD step of an MLP 784-512-512-10, batch 256';
  return { work: 'mlp', title, inputs: INPUTS, options: { learningRate: LEARNING_RATE }, calls: 3, size: 1 };
}

export function gpt({ layers, width, heads, batch, length }) {
  let seed = 2;
  const weights = (...shape) => floats(shape, ++seed, 0.05);
  const norm = () => [floats([width], ++seed, 0.05, 1), weights(width)];
  const block = () => [
    ...[...norm(), weights(width, 3 * width), weights(width, width)],
    ...[...norm(), weights(width, 4 * width), weights(4 * width, width)],
  ];
  const inputs = [
    ...[tokens([batch, length], 1), tokens([batch * length], 2)],
    ...[weights(VOCABULARY, width), weights(length, width), weights(width, VOCABULARY)],
    ...Array.from({ length: layers }, block).flat(),
  ];
  const title = `An Adam step of a GPT: ${layers} layers, width ${width}, ${batch} x ${length} tokens`;
  return { work: 'gpt', title, inputs, options: { heads, learningRate: 0.001 }, calls: 3, size: 1 };
}

/** The sizes that the targets are for, and those of `--small`. */
export const SIZES = {
  full: {
    elements: 1 << 24,
    sides: [1024, 2048, 4096],
    images: 32,
    gpt4: { layers: 4, width: 256, heads: 4, batch: 16, length: 128 },
    gpt6: { layers: 6, width: 384, heads: 6, batch: 32, length: 256 },
  },
  small: {
    elements: 1 << 17,
    sides: [32, 64, 300],
    images: 1,
    gpt4: { layers: 1, width: 32, heads: 4, batch: 2, length: 16 },
    gpt6: { layers: 2, width: 48, heads: 6, batch: 4, length: 32 },
  },
};
