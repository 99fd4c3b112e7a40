// Splits the steps of an op among a device's threads. Each takes chunks until none is left, so none waits for a late one.
import { clock, StatusError } from '../../sdk/index.js';
import { decode, encode, spinWhile } from '../worker/index.js';
import { unpackCall, type HelperSpans, type RunCommand } from './commands.js';
import type { Step } from './kernel.js';
import type { Machine } from './machine.js';
import { kernelFor } from './select.js';

const Slot = {
  UNCLAIMED: 0,
  FINISHED: 16,
  FAILED: 17,
  COMMAND: 32,
  LENGTH: 33,
  STEP: 34,
  CHUNKS: 35,
  TIMING: 36,
} as const;
const COUNTER_BYTES = 256;
const MAX_COMMAND_BYTES = 64 << 10;
/** A few chunks each even out threads that start late or run slowly. */
const CHUNKS_PER_THREAD = 4;
const MIN_CHUNK_NS = 25_000;
/** Below this, waking a second thread takes longer than it saves. */
export const MIN_SPLIT_NS = 150_000;

export function createBoard(threads: number): SharedArrayBuffer {
  return new SharedArrayBuffer(COUNTER_BYTES + MAX_COMMAND_BYTES + threads * 16);
}

/** One thread's part in the team. The board describes one step, and does not change while any chunk is claimed. */
export class TeamMember {
  readonly #counters: Int32Array;
  readonly #command: Uint8Array;
  /** For each thread, when it began and ended its work on the command. */
  readonly #times: Float64Array;
  #planned = { id: 0, steps: [] as readonly Step[] };

  constructor(
    readonly machine: Machine,
    board: SharedArrayBuffer,
    readonly index: number,
    readonly threads: number,
  ) {
    this.#counters = new Int32Array(board, 0, COUNTER_BYTES / 4);
    this.#command = new Uint8Array(board, COUNTER_BYTES, MAX_COMMAND_BYTES);
    this.#times = new Float64Array(board, COUNTER_BYTES + MAX_COMMAND_BYTES);
  }

  /** Runs a command, with the others' help if it is large. */
  lead(command: RunCommand, timing: boolean): HelperSpans | undefined {
    const { steps, cost } = this.#plan(command);
    const most =
      cost < MIN_SPLIT_NS || this.threads === 1
        ? 1
        : Math.min(this.threads * CHUNKS_PER_THREAD, Math.floor(cost / MIN_CHUNK_NS));
    const posted = most > 1 && this.#post(command, steps);
    this.#counters[Slot.TIMING] = timing ? 1 : 0;
    steps.forEach((step, index) => {
      if (posted && step.units > 1) this.#share(step, index, Math.min(most, step.units));
      else step.run(0, step.units);
    });
    return timing && posted ? this.#takeSpans() : undefined;
  }

  /** Helps for as long as the thread lives. */
  help(): never {
    for (;;) {
      this.#takeChunks();
      if (!spinWhile(this.#counters, Slot.UNCLAIMED, 0)) Atomics.wait(this.#counters, Slot.UNCLAIMED, 0);
    }
  }

  #takeSpans(): HelperSpans {
    const times = this.#times;
    const spans = Array.from(
      { length: this.threads },
      (_, thread) => [thread, times[2 * thread], times[2 * thread + 1]] as const,
    );
    times.fill(0);
    return spans.filter(([thread, start]) => thread > 0 && start > 0);
  }

  #plan(command: RunCommand): { steps: readonly Step[]; cost: number } {
    const call = unpackCall(command);
    const kernel = kernelFor(call.record, call);
    this.machine.bufferTo(command[1]);
    return { steps: kernel.plan(call, this.machine), cost: kernel.cost(call) };
  }

  #post(command: RunCommand, steps: readonly Step[]): boolean {
    const bytes = encode(command);
    if (bytes.length > MAX_COMMAND_BYTES) return false;
    this.#command.set(bytes);
    this.#counters[Slot.LENGTH] = bytes.length;
    this.#counters[Slot.COMMAND]++;
    this.#planned = { id: this.#counters[Slot.COMMAND], steps };
    return true;
  }

  #share(step: Step, index: number, chunks: number): void {
    const counters = this.#counters;
    counters[Slot.STEP] = index;
    counters[Slot.CHUNKS] = chunks;
    counters[Slot.FINISHED] = counters[Slot.FAILED] = 0;
    Atomics.store(counters, Slot.UNCLAIMED, chunks);
    Atomics.notify(counters, Slot.UNCLAIMED, chunks - 1);
    this.#takeChunks();
    for (let finished; (finished = Atomics.load(counters, Slot.FINISHED)) < chunks;) {
      if (!spinWhile(counters, Slot.FINISHED, finished)) Atomics.wait(counters, Slot.FINISHED, finished);
    }
    if (Atomics.load(counters, Slot.FAILED) === 0) return;
    // Run alone, the step throws its first fault, the same one every time.
    step.run(0, step.units);
    throw new StatusError('INTERNAL', 'a kernel failed on one of the threads, but not when it ran alone.');
  }

  #takeChunks(): void {
    const counters = this.#counters;
    for (let unclaimed; (unclaimed = Atomics.load(counters, Slot.UNCLAIMED)) > 0;) {
      if (Atomics.compareExchange(counters, Slot.UNCLAIMED, unclaimed, unclaimed - 1) !== unclaimed) continue;
      const chunks = counters[Slot.CHUNKS];
      const timing = counters[Slot.TIMING] === 1;
      if (timing) this.#times[2 * this.index] ||= clock();
      try {
        const step = this.#postedSteps()[counters[Slot.STEP]];
        const edge = (chunk: number): number => Math.floor((step.units * chunk) / chunks);
        step.run(edge(chunks - unclaimed), edge(chunks - unclaimed + 1));
      } catch {
        Atomics.store(counters, Slot.FAILED, 1);
      }
      if (timing) this.#times[2 * this.index + 1] = clock();
      if (Atomics.add(counters, Slot.FINISHED, 1) === chunks - 1) Atomics.notify(counters, Slot.FINISHED);
    }
  }

  #postedSteps(): readonly Step[] {
    const id = this.#counters[Slot.COMMAND];
    if (this.#planned.id !== id) {
      const command = decode(this.#command.subarray(0, this.#counters[Slot.LENGTH])) as RunCommand;
      this.#planned = { id, steps: this.#plan(command).steps };
    }
    return this.#planned.steps;
  }
}
