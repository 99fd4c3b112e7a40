import type { Attrs } from './ops/attrs.js';
import type { Operand, Tensor } from './values/tensor.js';

export interface Context {
  execute(op: string, inputs: readonly Operand[], attrs?: Attrs): Tensor[];
}
