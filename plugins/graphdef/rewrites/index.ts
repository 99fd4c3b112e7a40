// TensorFlow's ops that are written in ours, by name.
import type { Attrs } from '../../../sdk/index.js';
import { ARRAYS } from './arrays.js';
import { DETECTION } from './detection.js';
import { erfc } from './erfc.js';
import { LAYERS, OTHER_LAYOUTS } from './layers.js';
import { MATH, RANDOM } from './math.js';
import { QUANTIZATION } from './quantization.js';
import { widened, type Rewrite, type RewriteTools } from './rewrite.js';
import { SEGMENTS } from './segments.js';

export type { Rewrite, RewriteTools };

const REWRITES = new Map(
  Object.entries({
    ...MATH,
    ...QUANTIZATION,
    ...RANDOM,
    ...ARRAYS,
    ...SEGMENTS,
    ...LAYERS,
    ...DETECTION,
    Erfc: widened(erfc),
  }),
);

export function findRewrite(op: string, { data_format = 'NHWC' }: Attrs): Rewrite | undefined {
  if (data_format === 'NCHW_VECT_C') return undefined;
  return data_format !== 'NHWC' && Object.hasOwn(OTHER_LAYOUTS, op) ? OTHER_LAYOUTS[op] : REWRITES.get(op);
}

export function isRandom(op: string): boolean {
  return Object.hasOwn(RANDOM, op);
}
