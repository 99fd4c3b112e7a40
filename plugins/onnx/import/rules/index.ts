// Every op that a model may use, by its name, with its domain before that unless it is ONNX's own.
import type { Attrs, OpRecord } from '../../../../sdk/index.js';
import type { Rule, Rules } from '../call.js';
import { ATTENTION } from './attention.js';
import { CONTROL } from './control.js';
import { CONVOLUTION } from './convolution.js';
import { ELEMENTWISE } from './elementwise.js';
import { INDEXING } from './indexing.js';
import { MICROSOFT } from './microsoft.js';
import { NORMALIZATION } from './normalization.js';
import { POOLING } from './pooling.js';
import { PRODUCTS } from './products.js';
import { QUANTIZATION } from './quantization.js';
import { RECURRENT_LAYERS } from './recurrent.js';
import { REDUCTIONS } from './reductions.js';
import { RESIZE } from './resize.js';
import { SAMPLING } from './sampling.js';
import { SELECTION } from './selection.js';
import { SHAPES } from './shapes.js';
import { SIGNAL } from './signal.js';
import { SLICING } from './slicing.js';

/** That of ONNX 1.22. A later one may have changed what an op means. */
export const LATEST_OPSET = 27;

export const RULES: Rules = {
  ...ELEMENTWISE,
  ...SHAPES,
  ...SLICING,
  ...INDEXING,
  ...SELECTION,
  ...REDUCTIONS,
  ...NORMALIZATION,
  ...PRODUCTS,
  ...CONVOLUTION,
  ...POOLING,
  ...RESIZE,
  ...SAMPLING,
  ...SIGNAL,
  ...ATTENTION,
  ...RECURRENT_LAYERS,
  ...QUANTIZATION,
  ...CONTROL,
  ...MICROSOFT,
};

/** Whether a node of known inputs is computed on the host. These others compute nothing, run graphs, or differ from run to run. */
export function isFoldable(op: string): boolean {
  return (
    Object.hasOwn(RULES, op) && !Object.hasOwn(CONTROL, op) && !/^(Identity|Shape|Size|Dropout|Random.*)$/.test(op)
  );
}

/** A node runs as a plugin's op of its name, with its numbers and strings as attributes. */
export function pluginRule({ name, attrs: defined }: OpRecord): Rule {
  return (node) => {
    const attrs = [...node.node.attributes].map(([key, value]) => {
      const kind = Object.hasOwn(defined, key) ? defined[key].kind : undefined;
      return [key, kind === 'bool' ? node.flag(key) : kind === 'type' ? node.dtype(key) : value];
    });
    return node.ctx.execute(
      name,
      node.inputs.map((_, i) => node.tensor(i)),
      Object.fromEntries(attrs) as Attrs,
    );
  };
}
