// Every TF.js kernel that needs no forwarding, by name.
import type { CastAttrs, ExpandDimsAttrs, ReshapeAttrs } from '@tensorflow/tfjs-core';
import { sizeOf } from '../../../sdk/index.js';
import type { Info, Library } from '../library.js';
import { CONVOLUTIONS } from './convolution.js';
import { ELEMENTWISE } from './elementwise.js';
import { IMAGES } from './images.js';
import { INDEXING } from './indexing.js';
import { LAYOUT } from './layout.js';
import type { Mapping } from './mapping.js';
import { POOLING } from './pooling.js';
import { PRODUCTS } from './products.js';
import { REDUCTIONS } from './reductions.js';

export const MAPPINGS: ReadonlyMap<string, Mapping> = new Map(
  [ELEMENTWISE, REDUCTIONS, LAYOUT, INDEXING, PRODUCTS, CONVOLUTIONS, POOLING, IMAGES].flatMap((family) =>
    Object.entries(family),
  ),
);

type View = (input: Info, attrs: never, tf: Library) => number[] | undefined;

/** Kernels that only give their input another shape, whatever its dtype. Undefined if this call is not one. */
export const VIEWS: ReadonlyMap<string, View> = new Map<string, View>([
  ['Identity', ({ shape }) => shape],
  ['Cast', (x, { dtype }: CastAttrs) => (x.dtype === dtype ? x.shape : undefined)],
  ['Reshape', (x, { shape }: ReshapeAttrs, tf) => reshaped(x.shape, shape, tf)],
  [
    'ExpandDims',
    ({ shape }, { dim }: ExpandDimsAttrs) =>
      dim < -shape.length - 1 ? undefined : shape.toSpliced(dim < 0 ? dim + shape.length + 1 : dim, 0, 1),
  ],
]);

function reshaped(from: number[], wanted: number[], tf: Library): number[] | undefined {
  const shape = tf.util.inferFromImplicitShape(wanted, sizeOf(from));
  return sizeOf(shape) === sizeOf(from) ? shape : undefined;
}
