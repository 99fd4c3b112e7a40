// Tells observers what each op really did.
import type { Observers } from '../base/observers.js';
import type { Explanation } from '../contract/explanation.js';

export class PlacementLog {
  /** The children of the op that is running now. */
  #siblings: Explanation[] | undefined;
  /** Overrides whether ops are recorded. */
  #collecting: boolean | undefined;

  constructor(readonly observers: Observers<Explanation>) {}

  get watched(): boolean {
    return this.#collecting ?? this.observers.any;
  }

  /** The ops of `work`, of which observers are not told. */
  collect(work: () => void): Explanation[] {
    const placements: Explanation[] = [];
    this.#with(true, placements, work);
    return placements;
  }

  /** Runs `work` unobserved, and tells of `placements` in its place. */
  replay<T>(placements: readonly Explanation[], work: () => T): T {
    if (!this.watched) return work();
    const result = this.#with(false, undefined, work);
    for (const placement of placements) this.#tell(placement);
    return result;
  }

  /** For work that observers have heard of already, before a compiler declined it: tells them only of what falls back. */
  tellingFallbacks<T>(work: () => T): T {
    if (!this.observers.any) return work();
    const placements: Explanation[] = [];
    const result = this.#with(true, placements, work);
    for (const placement of placements) if (placement.declined) this.observers.tell(placement);
    return result;
  }

  /** Runs `work` as if nothing else were running. */
  apart<T>(work: () => T): T {
    return this.#with(undefined, undefined, work);
  }

  /** Ops that `run` leads to become the children of `placement`. An op that throws is not reported. */
  record<T>(placement: Explanation, run: () => T): T {
    const children: Explanation[] = [];
    const result = this.#with(this.#collecting, children, run);
    this.#tell({ ...placement, children });
    return result;
  }

  #tell(placement: Explanation): void {
    if (this.#siblings) this.#siblings.push(placement);
    else this.observers.tell(placement);
  }

  #with<T>(collecting: boolean | undefined, siblings: Explanation[] | undefined, work: () => T): T {
    const outer = { collecting: this.#collecting, siblings: this.#siblings };
    this.#collecting = collecting;
    this.#siblings = siblings;
    try {
      return work();
    } finally {
      this.#collecting = outer.collecting;
      this.#siblings = outer.siblings;
    }
  }
}
