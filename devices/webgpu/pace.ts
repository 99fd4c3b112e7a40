// Dawn polls for its answers from `setImmediate`, and so would burn a core for as long as the GPU works.

const MAX_NAP_MS = 1;
/** Each sleep is this share of the time waited so far, which bounds the delay that it adds. */
const NAP_SHARE = 1 / 16;
const MIN_NAP_MS = 0.02;

/** Makes the thread sleep between polls while `isWaiting`. */
export class Pace {
  readonly #never = new Int32Array(new SharedArrayBuffer(4));
  readonly #isWaiting: () => boolean;
  #since = 0;
  #isPacing = false;

  constructor(isWaiting: () => boolean) {
    this.#isWaiting = isWaiting;
  }

  /** Starts again from the shortest sleep, since more work may follow soon. */
  wake(): void {
    this.#since = performance.now();
    if (!this.#isPacing) setImmediate(this.#nap);
    this.#isPacing = true;
  }

  readonly #nap = (): void => {
    this.#isPacing = this.#isWaiting();
    if (!this.#isPacing) return;
    const ms = Math.min((performance.now() - this.#since) * NAP_SHARE, MAX_NAP_MS);
    if (ms >= MIN_NAP_MS) Atomics.wait(this.#never, 0, 0, ms);
    setImmediate(this.#nap);
  };
}
