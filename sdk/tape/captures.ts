// Finds the watched values that a custom gradient's `forward` uses without taking them as inputs. Its gradient function
// says nothing of them, so asking for their gradient is refused.
import { isFloat } from '../base/dtype.js';
import { formatSpec } from '../base/shape.js';
import { invalid } from '../base/status.js';
import { disposeAll, type TensorHandle } from '../core/handle.js';
import { Block } from './block.js';
import { type Backward } from './entry.js';
import { activeLogs, record, type Recording } from './recording.js';

export class Captures extends Block {
  readonly #refusals: TensorHandle[] = [];

  constructor(outer: Recording, inputs: readonly TensorHandle[]) {
    // A second derivative needs to know how the saved tensors came about, so nested tapes record `forward` too.
    super(outer, inputs, activeLogs(outer).length > 1);
  }

  /** For each capture that `values` depend on, a tensor that the tapes take to depend on it. Borrowed. */
  refusalsFor(values: readonly TensorHandle[]): readonly TensorHandle[] {
    for (const value of values) this.meet(value);
    const needed = new Set(values.map(({ node }) => node));
    for (const { op, inputs, outputNodes } of [...this.recording.log.entries].reverse()) {
      if (op.flow !== 'stops' && outputNodes.some((node) => node && needed.has(node)))
        for (const { node } of inputs) needed.add(node);
    }
    for (const [node, capture] of this.captures) {
      if (!needed.has(node)) continue;
      const refusal = values.find(({ dtype }) => isFloat(dtype))!.share();
      this.#refusals.push(refusal);
      const op = { name: 'customGradient', device: refusal.storage.device, backward: refuse, flow: 'refuses' } as const;
      record(this.outer, op, [capture], [refusal]);
    }
    return this.#refusals;
  }

  override [Symbol.dispose](): void {
    super[Symbol.dispose]();
    disposeAll(this.#refusals);
  }
}

const refuse: Backward = ([capture]) => {
  const { cell } = capture.storage;
  const spec = formatSpec({ dtype: cell?.dtype ?? capture.dtype, shape: capture.shape });
  throw invalid(
    `customGradient: forward uses a ${spec} ${cell ? 'variable' : 'tensor'} from its surroundings, and the gradient function says nothing of it. ` +
      `Pass each variable and watched tensor as an input, and return its gradient; or put stopGradient on it.`,
  );
};
