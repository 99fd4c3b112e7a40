// Finds the watched values that a custom gradient's `forward` uses without taking them as inputs. Its gradient function
// says nothing of them, so asking for their gradient is refused.
import { isFloat } from '../base/dtype.js';
import { formatSpec } from '../base/shape.js';
import { invalid } from '../base/status.js';
import { disposeAll, type TensorHandle } from '../core/handle.js';
import type { TapeNode } from '../core/tape-node.js';
import { alias, nodeOf, type Backward } from './entry.js';
import { activeLogs, isWatched, record, Recording, type TapeLog } from './recording.js';

export class Captures implements Disposable {
  /** For `forward` to run under. */
  readonly recording: Recording;
  readonly #logs: readonly TapeLog[];
  readonly #inputs: ReadonlySet<TapeNode>;
  readonly #found = new Map<TapeNode | undefined, TensorHandle>();
  readonly #refusals: TensorHandle[] = [];

  constructor(
    readonly outer: Recording,
    inputs: readonly TensorHandle[],
  ) {
    this.#logs = activeLogs(outer);
    this.#inputs = new Set(inputs.map(nodeOf));
    // A second derivative needs to know how the saved tensors came about, so nested tapes record `forward` too.
    const isNested = this.#logs.length > 1;
    const watched = new WeakSet(isNested ? this.#inputs : []);
    const log: TapeLog = { watched, entries: new Set(), spent: false, meet: (input) => this.#meet(input) };
    this.recording = new Recording(log, false, isNested ? outer : undefined);
  }

  /** For each capture that `values` depend on, a tensor that the tapes take to depend on it. Borrowed. */
  refusalsFor(values: readonly TensorHandle[]): readonly TensorHandle[] {
    for (const value of values) this.#meet(value);
    const needed = new Set(values.map(({ node }) => node));
    for (const { op, inputs, outputNodes } of [...this.recording.log.entries].reverse()) {
      if (op.flow !== 'stops' && outputNodes.some((node) => node && needed.has(node)))
        for (const { node } of inputs) needed.add(node);
    }
    for (const [node, capture] of this.#found) {
      if (!needed.has(node)) continue;
      const refusal = values.find(({ dtype }) => isFloat(dtype))!.share();
      this.#refusals.push(refusal);
      const op = { name: 'customGradient', device: refusal.storage.device, backward: refuse, flow: 'refuses' } as const;
      record(this.outer, op, [capture], [refusal]);
    }
    return this.#refusals;
  }

  [Symbol.dispose](): void {
    const { recording } = this;
    recording.ended = recording.log.spent = true;
    for (const entry of recording.log.entries) entry.free();
    disposeAll([...this.#found.values(), ...this.#refusals]);
  }

  #meet(input: TensorHandle): void {
    const { watched } = this.recording.log;
    if (input.node && (watched.has(input.node) || this.#inputs.has(input.node))) return;
    if (!this.#logs.some((log) => isWatched(input, log))) return;
    watched.add(nodeOf(input));
    this.#found.set(input.node, alias(input));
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
