/** A value's identity on tapes, shared by the program's handle and the handles that entries keep. */
export class TapeNode {
  /** Live handles, among them the saved inputs of later entries. */
  uses = 1;
  /** The entries, one per tape, that it is an output of. */
  readonly producers: { freeIfUnused(): void }[] = [];

  release(): void {
    if (--this.uses === 0) for (const entry of this.producers) entry.freeIfUnused();
  }
}
