// Passes `donated` on to the real device. The dispatching thread knows only ids, and one payload may stand behind several.
import type { CountedPayload } from './mirrors.js';

export class Donation {
  /** The device has looked, and so may have written over an input. The call cannot then be made again. */
  isTaken = false;
  readonly entries: readonly CountedPayload[];
  readonly #positions: readonly number[];

  /** @param positions Those that the dispatching thread has donated. */
  constructor(inputs: readonly (CountedPayload | undefined)[], positions: readonly number[]) {
    // Another reference is an op's result that shares the payload, a loan, or a read under way.
    this.#positions = positions.filter((i) => inputs[i]?.refs === 1);
    this.entries = this.#positions.map((i) => inputs[i]!);
  }

  mark(inputs: readonly object[]): void {
    const donated = { enumerable: true, get: () => (this.isTaken = true) };
    for (const i of this.#positions) Object.defineProperty(inputs[i], 'donated', donated);
  }
}
