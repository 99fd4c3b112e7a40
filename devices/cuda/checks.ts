// Kernels that check their data leave the outcome in pinned memory. It is read once the stream has passed them, and
// until then the tensors that depend on them carry the open question.
import type { Plan } from '../../kit/index.js';
import type { DeviceHost, StatusError } from '../../sdk/index.js';
import type { Driver } from './driver.js';
import { allocatePinned } from './staging.js';
import type { Mark, Stream } from './stream.js';

export const FAULT_BYTES = 16;
const PAGE_BYTES = 64 << 10;

export interface Check {
  readonly mark: Mark;
  /** Null once it is known to have gone well. */
  error: StatusError | null | undefined;
}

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
    readonly host: DeviceHost,
  ) {}

  /**
   * Has `issue` queue the plans, each with an address for its fault. The first fault counts, since it spoils the data of
   * the others.
   * @param given What the data depends on. If one of those fails, so does this, with the same error.
   */
  around(plans: readonly Plan[], given: readonly Check[], issue: (faults: readonly number[]) => void): Check {
    const faults = plans.map(() => this.#spare.pop() ?? this.#addPage());
    const free = (): number => this.#spare.push(...faults);
    try {
      issue(faults.map(({ address }) => address));
    } catch (error) {
      this.stream.next.whenReached.push(free);
      throw error;
    }
    const check: Check = { mark: this.stream.next, error: undefined };
    check.mark.whenReached.push(() => {
      check.error = given.find(({ error }) => error)?.error ?? null;
      for (let i = 0; i < plans.length && !check.error; i++) {
        const fault = plans[i].faultOf(faults[i].words);
        if (fault) check.error = this.host.fail(plans[i].call.name, fault);
      }
      free();
    });
    return check;
  }

  /** Waits for each, and throws the first failure. */
  pass(checks: readonly Check[]): void {
    for (const check of checks) {
      this.stream.wait(check.mark);
      if (check.error) throw check.error;
    }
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
