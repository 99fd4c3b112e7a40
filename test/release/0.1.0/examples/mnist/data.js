// The MNIST digits of LeCun, Cortes and Burges, in batches.
import { readFileSync } from 'node:fs';
import { join } from 'node:path';
import { dataFolder } from './download.js';

export const PIXELS = 28 * 28;

const read = (file, headerBytes) => readFileSync(join(dataFolder(), file)).subarray(headerBytes);

/** @param {'train' | 't10k'} part */
export function loadDigits(part) {
  const labels = read(`${part}-labels-idx1-ubyte`, 8);
  return { count: labels.length, labels, pixels: read(`${part}-images-idx3-ubyte`, 16) };
}

function scale(bytes, values) {
  for (let i = 0; i < bytes.length; i++) values[i] = bytes[i] * (1 / 255);
}

/** The digits at `indices`, with pixels from 0 to 1. */
export function batchOf({ pixels, labels }, indices) {
  const images = new Float32Array(indices.length * PIXELS);
  const bytes = new Uint8Array(images.length);
  indices.forEach((index, row) => bytes.set(pixels.subarray(index * PIXELS, (index + 1) * PIXELS), row * PIXELS));
  scale(bytes, images);
  return { images, labels: Int32Array.from(indices, (index) => labels[index]) };
}

/** `0..count` in an order that depends only on `seed`. */
export function shuffled(count, seed) {
  const order = Int32Array.from({ length: count }, (_, i) => i);
  for (let i = count - 1, state = seed + 1; i > 0; i--) {
    state = (Math.imul(state, 1664525) + 1013904223) >>> 0;
    const j = Math.floor((state / 2 ** 32) * (i + 1));
    [order[i], order[j]] = [order[j], order[i]];
  }
  return order;
}
