// Which variables a piece of code has read, and whether they have been assigned since. `remat` must read the same values twice.
import { StatusError } from '../base/status.js';
import type { Cell } from './storage.js';

export class VariableUses {
  /** Counts the program's assignments. */
  assignments = 0;
  #reads: Set<Cell> | undefined;

  noteRead(cell: Cell | undefined): void {
    if (cell) this.#reads?.add(cell);
  }

  noteAssignment(cell: Cell): void {
    cell.assignedAt = ++this.assignments;
  }

  /** Adds to `reads` the variables that `run` reads. */
  collect<T>(reads: Set<Cell>, run: () => T): T {
    const outer = this.#reads;
    this.#reads = reads;
    try {
      return run();
    } finally {
      this.#reads = outer;
      for (const cell of reads) outer?.add(cell);
    }
  }
}

/** Those that were assigned after the count of assignments was `start`. */
export function assignedSince(start: number, cells: Iterable<Cell>): Cell[] {
  return [...cells].filter(({ assignedAt = 0 }) => assignedAt > start);
}

export function cannotRunAgain(): StatusError {
  return new StatusError(
    'FAILED_PRECONDITION',
    'remat: a variable was assigned in the function, or between it and its gradient, so running it again would differ. Assign after the gradient.',
  );
}
