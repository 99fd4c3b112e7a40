// Kernels that check their data leave any fault in pinned memory, which is read once the stream has passed them.
import type { FailureTracker, Outcome, Plan, Tracked } from '../../kit/index.js';
import type { Driver } from './driver.js';
import { allocatePinned } from './staging.js';
import type { Stream } from './stream.js';

export const FAULT_BYTES = 16;
const PAGE_BYTES = 64 << 10;

interface Fault {
  readonly address: number;
  readonly words: Int32Array;
}

export class Checks {
  readonly #pages: number[] = [];
  readonly #spare: Fault[] = [];

  constructor(
    readonly cu: Driver,
    readonly stream: Stream,
    readonly failures: FailureTracker,
  ) {}

  /** Has `issue` queue the plans, each with an address for its fault. Only the first fault is reported, since it may cause the others. */
  around(
    plans: readonly Plan[],
    inputs: readonly (Tracked | undefined)[],
    issue: (faults: readonly number[]) => void,
  ): Outcome {
    const faults = plans.map(() => this.#spare.pop() ?? this.#addPage());
    const free = (): number => this.#spare.push(...faults);
    try {
      issue(faults.map(({ address }) => address));
    } catch (error) {
      this.stream.next.whenReached.push(free);
      throw error;
    }
    const outcome = this.failures.start(inputs);
    this.stream.next.whenReached.push(() => {
      for (let i = 0; i < plans.length; i++) {
        const fault = plans[i].faultOf(faults[i].words);
        if (fault) outcome.fail(plans[i].call.name, fault);
      }
      outcome.succeed();
      free();
    });
    return outcome;
  }

  /** Waits for the checks that a tensor depends on, and no longer. Throws if one has failed. */
  waitFor({ outcome }: Tracked): void {
    while (outcome.isPending) this.stream.wait(this.stream.firstUnreached);
    if (outcome.failure) throw outcome.failure;
  }

  close(): void {
    for (const page of this.#pages) this.cu.raw.cuMemFreeHost(page);
  }

  #addPage(): Fault {
    const { address, buffer } = allocatePinned(this.cu, PAGE_BYTES);
    this.#pages.push(address);
    for (let at = 0; at < PAGE_BYTES; at += FAULT_BYTES)
      this.#spare.push({ address: address + at, words: new Int32Array(buffer, at, FAULT_BYTES / 4) });
    return this.#spare.pop()!;
  }
}
