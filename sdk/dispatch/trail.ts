// Tells observers what each op really did.
import type { Observers } from '../observers.js';
import type { Explanation } from './explain.js';

export type Observer = (placement: Explanation) => void;

export class Trail {
  /** The children of the op that is running now. */
  #siblings: Explanation[] | undefined;

  constructor(readonly observers: Observers<Explanation>) {}

  get watched(): boolean {
    return this.observers.any;
  }

  /** Ops that `run` leads to become the children of `step`. An op that throws is not reported. */
  record<T>(step: Explanation, run: () => T): T {
    const siblings = this.#siblings;
    const children = (this.#siblings = []);
    let result: T;
    try {
      result = run();
    } finally {
      this.#siblings = siblings;
    }
    if (siblings) siblings.push({ ...step, children });
    else this.observers.tell({ ...step, children });
    return result;
  }
}
