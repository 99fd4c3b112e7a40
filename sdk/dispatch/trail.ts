// Tells observers what each op really did.
import { statusOf } from '../status.js';
import type { Explanation } from './explain.js';

export type Observer = (placement: Explanation) => void;

export class Trail {
  watched = false;
  readonly #observers = new Set<{ readonly observer: Observer }>();
  /** The children of the op that is running now. */
  #siblings: Explanation[] | undefined;

  constructor(readonly warn: (message: string) => void) {}

  /** Returns the function that stops it. */
  add(observer: Observer): () => void {
    const entry = { observer };
    this.#observers.add(entry);
    this.watched = true;
    return () => {
      this.#observers.delete(entry);
      this.watched = this.#observers.size > 0;
    };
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
    else this.#tell({ ...step, children });
    return result;
  }

  #tell(placement: Explanation): void {
    for (const { observer } of [...this.#observers]) {
      try {
        observer(placement);
      } catch (thrown) {
        this.warn(`An observer failed on ${placement.op}: ${statusOf(thrown).message}`);
      }
    }
  }
}
