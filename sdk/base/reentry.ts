// Bounds calls into a program's or plugin's code that lead back into the context, and so to more such calls.
import { LIMITS } from './limits.js';
import { StatusError } from './status.js';

export class Reentry {
  /** Stays set until the outermost call returns. Otherwise code that catches the error and tries again would never end. */
  exceeded = false;
  #depth = 0;

  /** Comes before each call of a device's member, an observer or `onWarning`. */
  enter(): void {
    if (++this.#depth > LIMITS.hookDepth) this.exceeded = true;
  }

  leave(): void {
    if (--this.#depth === 0) this.exceeded = false;
  }

  /** Throws if the limit was exceeded. Called before each op or copy, since those may call such code again. */
  check(): void {
    if (this.exceeded) throw endlessReentry();
  }
}

export function endlessReentry(): StatusError {
  return new StatusError(
    'RESOURCE_EXHAUSTED',
    `Devices or observers are running inside one another over ${LIMITS.hookDepth} deep. ` +
      `Does one run an op that comes back to it? In a wrapper, pass ops on with next.`,
  );
}
