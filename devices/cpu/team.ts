// Splits the steps of an op among a device's threads. Each takes chunks until none is left, so none waits for a late one.
import { deserialize } from 'node:v8';
import { clock, StatusError } from '../../sdk/index.js';
import { decode, encode, spinWhile } from '../worker/index.js';
import { packCall, unpackCall, type RunCommand, type ThreadSpans } from './commands.js';
import type { CpuKernel, KernelCall, Step } from './kernel.js';
import type { Machine } from './machine.js';
import { cook, type Recipe } from './recipe.js';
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

const MAX_COOKED = 4096;

/** A recipe as bytes, which a helper reads only the first time that it meets the id. */
export interface PostedRecipe {
  readonly id: number;
  readonly bytes: Uint8Array;
}

type Posting = readonly [RunCommand, PostedRecipe | undefined];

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

  /**
   * Runs a call, with the others' help if it is large.
   * @param top The end of the memory in use.
   */
  lead(
    call: KernelCall,
    kernel: CpuKernel,
    recipe: PostedRecipe | undefined,
    top: number,
    timing: boolean,
  ): ThreadSpans | undefined {
    this.machine.bufferTo(top);
    const steps = kernel.plan(call, this.machine);
    const cost = this.threads === 1 ? 0 : kernel.cost(call);
    const most = cost < MIN_SPLIT_NS ? 1 : Math.min(this.threads * CHUNKS_PER_THREAD, Math.floor(cost / MIN_CHUNK_NS));
    const posted = most > 1 && this.#post([packCall(call, top), recipe], steps);
    this.#counters[Slot.TIMING] = timing ? 1 : 0;
    steps.forEach((step, index) => {
      if (posted && step.units > 1) this.#share(step, index, Math.min(most, step.units));
      else step.run(0, step.units);
    });
    return timing && posted ? this.#takeSpans() : undefined;
  }

  /** Helps for as long as the thread lives. */
  async help(): Promise<never> {
    const counters = this.#counters;
    const cooked = new Map<number, CpuKernel>();
    for (;;) {
      const chunk = this.#claim();
      if (chunk < 0) {
        if (!spinWhile(counters, Slot.UNCLAIMED, 0)) Atomics.wait(counters, Slot.UNCLAIMED, 0);
        continue;
      }
      const id = counters[Slot.COMMAND];
      try {
        if (this.#planned.id !== id) {
          const [command, recipe] = decode(this.#command.subarray(0, counters[Slot.LENGTH])) as Posting;
          const call = unpackCall(command);
          if (recipe && !cooked.has(recipe.id)) {
            if (cooked.size >= MAX_COOKED) cooked.clear();
            cooked.set(recipe.id, await cook(deserialize(recipe.bytes) as Recipe, call));
          }
          this.machine.bufferTo(command[1]);
          this.#planned = {
            id,
            steps: (recipe ? cooked.get(recipe.id)! : kernelFor(call.record, call)).plan(call, this.machine),
          };
        }
      } catch {
        this.#planned = { id, steps: [] };
      }
      this.#runChunk(chunk);
    }
  }

  #takeSpans(): ThreadSpans {
    const times = this.#times;
    const spans = Array.from(
      { length: this.threads },
      (_, thread) => [thread, times[2 * thread], times[2 * thread + 1]] as const,
    );
    times.fill(0);
    return spans.filter(([thread, start]) => thread > 0 && start > 0);
  }

  #post(posting: Posting, steps: readonly Step[]): boolean {
    const bytes = encode(posting);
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
    for (let chunk; (chunk = this.#claim()) >= 0;) this.#runChunk(chunk);
    for (let finished; (finished = Atomics.load(counters, Slot.FINISHED)) < chunks;) {
      if (!spinWhile(counters, Slot.FINISHED, finished)) Atomics.wait(counters, Slot.FINISHED, finished);
    }
    if (Atomics.load(counters, Slot.FAILED) === 0) return;
    // Run alone, the step throws its first fault, the same one every time.
    step.run(0, step.units);
    throw new StatusError('INTERNAL', 'a kernel failed on one of the threads, but not when it ran alone.');
  }

  /** A chunk's number, or -1 if none is left. */
  #claim(): number {
    const counters = this.#counters;
    for (let unclaimed; (unclaimed = Atomics.load(counters, Slot.UNCLAIMED)) > 0;) {
      if (Atomics.compareExchange(counters, Slot.UNCLAIMED, unclaimed, unclaimed - 1) === unclaimed)
        return counters[Slot.CHUNKS] - unclaimed;
    }
    return -1;
  }

  #runChunk(chunk: number): void {
    const counters = this.#counters;
    const chunks = counters[Slot.CHUNKS];
    const timing = counters[Slot.TIMING] === 1;
    if (timing) this.#times[2 * this.index] ||= clock();
    try {
      const step = this.#planned.steps[counters[Slot.STEP]];
      step.run(Math.floor((step.units * chunk) / chunks), Math.floor((step.units * (chunk + 1)) / chunks));
    } catch {
      Atomics.store(counters, Slot.FAILED, 1);
    }
    if (timing) this.#times[2 * this.index + 1] = clock();
    if (Atomics.add(counters, Slot.FINISHED, 1) === chunks - 1) Atomics.notify(counters, Slot.FINISHED);
  }
}
