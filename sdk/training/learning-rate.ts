// An optimizer's learning rate: a JavaScript number, which traced functions must follow all the same.
import { widen, type ValueType } from '../base/dtype.js';
import { StatusError } from '../base/status.js';
import type { Variable } from '../contract/tensor.js';
import type { CallHook } from '../core/executor.js';
import type { Runtime } from '../core/runtime.js';
import { Tracer } from '../graph/tracer.js';

export interface Rate {
  get(): number;
  set(value: number): void;
  /** The rate as an operand for ops on `variable`. */
  operandFor(variable: Variable): number | Variable;
}

export class LearningRate implements Rate {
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
    return this.#value;
  }

  set(value: number): void {
    const { context } = this.runtime;
    for (const variable of this.#variables.values())
      context.detached(() => context.device(variable.device, () => variable.assign(value)));
    this.#value = value;
  }

  operandFor(): number {
    return this.#value;
  }

  /** A function that has read the number is traced again when that changes. One that assigns it does so on each call. */
  standIn(): Rate & CallHook {
    let read: number | undefined;
    let assigned: number | undefined;
    const current = (): Rate => this.runtime.executor.resolve<Rate>(this);
    return {
      get: () => assigned ?? (read = this.#value),
      set: (value) => {
        const { executor } = this.runtime;
        if (executor instanceof Tracer && executor.builder.regionDepth > 0) {
          const message =
            'learningRate is a JavaScript number, so a traced cond or whileLoop cannot assign it. Assign it outside them.';
          throw new StatusError('FAILED_PRECONDITION', message);
        }
        assigned = value;
      },
      operandFor: (variable) => assigned ?? this.#variableBeside(variable),
      holds: () => read === undefined || read === current().get(),
      around(run) {
        const outputs = run();
        if (assigned !== undefined) current().set(assigned);
        return outputs;
      },
    };
  }

  dispose(): void {
    for (const variable of this.#variables.values()) variable.dispose();
  }

  #variableBeside(variable: Variable): Variable {
    const [device, dtype] = [variable.device, widen(variable.dtype)];
    const { epoch, context } = this.runtime;
    // A device that has recovered since has lost them, and no checkpoint holds them.
    if (this.#epoch !== epoch) this.set(this.#value);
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
}
