// An optimizer's learning rate: a JavaScript number, which traced functions must follow all the same.
import type { CallHook } from '../graph/tracer.js';
import type { Runtime } from '../core/runtime.js';
import type { ValueType } from '../base/dtype.js';
import type { TensorHandle } from '../core/handle.js';
import type { Variable } from '../contract/tensor.js';

/** What one traced function does with the number. */
class TracedUse implements CallHook {
  /** What it read, before any assignment of its own. */
  read: number | undefined;
  /** What it assigned last. */
  assigned: number | undefined;

  constructor(readonly rate: LearningRate) {}

  holds(): boolean {
    return this.read === undefined || this.read === this.rate.get();
  }

  around(run: () => TensorHandle[]): TensorHandle[] {
    const outputs = run();
    if (this.assigned !== undefined) this.rate.set(this.assigned);
    return outputs;
  }
}

export class LearningRate {
  /** The rate for graphs, in which a number would be fixed: one for each device and dtype. */
  readonly #variables = new Map<string, Variable>();
  #value: number;
  #epoch = -1;

  constructor(
    readonly runtime: Runtime,
    value: number,
  ) {
    this.#value = value;
  }

  get(): number {
    const use = this.#tracedUse();
    return use ? (use.assigned ?? (use.read = this.#value)) : this.#value;
  }

  set(value: number): void {
    const use = this.#tracedUse();
    if (use) use.assigned = value;
    else this.#publish(value);
  }

  operandFor({ device, dtype }: Variable): number | Variable {
    const { tracer, epoch, context } = this.runtime;
    if (!tracer) return this.#value;
    const assigned = this.#tracedUse()!.assigned;
    if (assigned !== undefined) return assigned;
    // A device that has recovered since has lost them, and no checkpoint holds them.
    if (this.#epoch !== epoch) this.#publish(this.#value);
    this.#epoch = epoch;
    const home = `${device} ${dtype}`;
    const options = { device, dtype: dtype as ValueType, trainable: false };
    if (!this.#variables.has(home))
      this.#variables.set(
        home,
        context.detached(() => context.variable(this.#value, options)),
      );
    return this.#variables.get(home)!;
  }

  dispose(): void {
    for (const variable of this.#variables.values()) variable.dispose();
  }

  #publish(value: number): void {
    const { context } = this.runtime;
    for (const variable of this.#variables.values())
      context.detached(() => context.device(variable.device, () => variable.assign(value)));
    this.#value = value;
  }

  #tracedUse(): TracedUse | undefined {
    const hooks = this.runtime.tracer?.hooks;
    if (hooks && !hooks.has(this)) hooks.set(this, new TracedUse(this));
    return hooks?.get(this) as TracedUse | undefined;
  }
}
