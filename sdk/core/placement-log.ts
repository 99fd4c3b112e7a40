// Tells observers what each op really did.
import type { Observers } from '../base/observers.js';
import type { Explanation, LayoutNotes } from '../contract/explanation.js';

/** An op's collectives include those of its children. */
export function withChildren(step: Explanation, children: readonly Explanation[]): Explanation {
  const lists = [step, ...children].flatMap(({ collectives }) => (collectives ? [collectives] : []));
  return lists.length === 0 ? { ...step, children } : { ...step, children, collectives: lists.flat() };
}

export class PlacementLog {
  /** The children of the op that is running now. */
  #siblings: Explanation[] | undefined;
  /** What its device has added to that op's explanation. */
  #notes: LayoutNotes | undefined;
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
    const [outer, notes] = [this.#notes, {} as LayoutNotes];
    let result: T;
    this.#notes = notes;
    try {
      result = this.#with(this.#collecting, children, run);
    } finally {
      this.#notes = outer;
    }
    const isPlain = children.length === 0 && !notes.collectives && !notes.layouts;
    this.#tell(isPlain ? placement : withChildren({ ...placement, ...notes }, children));
    return result;
  }

  note(notes: LayoutNotes): void {
    if (this.#notes && this.watched) Object.assign(this.#notes, notes);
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
