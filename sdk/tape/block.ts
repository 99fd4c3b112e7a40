// A block of ops that the open tapes see as one. It is recorded on a log of its own, which watches all that they do.
import { disposeAll, type TensorHandle } from '../core/handle.js';
import type { TapeNode } from '../core/tape-node.js';
import { alias, nodeOf } from './entry.js';
import { activeLogs, isWatched, Recording, type TapeLog } from './recording.js';

export class Block implements Disposable {
  /** For the block to run under. */
  readonly recording: Recording;
  /** The watched tensors and variables that it has used from its surroundings. */
  readonly captures = new Map<TapeNode | undefined, TensorHandle>();
  readonly #logs: readonly TapeLog[];
  readonly #inputs: ReadonlySet<TapeNode>;

  /**
   * @param inputs These are not captures.
   * @param shows The open tapes record the block's ops too.
   */
  constructor(
    readonly outer: Recording,
    inputs: readonly TensorHandle[] = [],
    shows = false,
  ) {
    this.#logs = activeLogs(outer);
    this.#inputs = new Set(inputs.map(nodeOf));
    const watched = new WeakSet(shows ? this.#inputs : []);
    const log: TapeLog = { watched, entries: new Set(), spent: false, meet: (input) => this.meet(input) };
    this.recording = new Recording(log, false, shows ? outer : undefined);
  }

  /** Told of each op's inputs, and by the caller of the block's results. */
  meet(input: TensorHandle): void {
    const { watched } = this.recording.log;
    if (input.node && (watched.has(input.node) || this.#inputs.has(input.node))) return;
    if (!this.#logs.some((log) => isWatched(input, log))) return;
    watched.add(nodeOf(input));
    this.captures.set(input.node, alias(input));
  }

  [Symbol.dispose](): void {
    const { recording } = this;
    recording.ended = recording.log.spent = true;
    for (const entry of recording.log.entries) entry.free();
    disposeAll([...this.captures.values()]);
  }
}
