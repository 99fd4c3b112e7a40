// What kernels' `create` functions have made, for one device on one thread.
import { inspect } from 'node:util';
import { onRejection } from '../base/async/future.js';
import { printableLines, statusOf } from '../base/status.js';
import type { Attrs } from '../contract/attrs.js';
import type { DeviceOp, Eventually } from '../contract/device.js';
import type { KernelCode } from '../contract/kernels.js';

const keys = new WeakMap<Attrs, string>();

/** Equal for equal attributes. */
export function keyOfAttrs(attrs: Attrs): string {
  let key = keys.get(attrs);
  if (key === undefined)
    keys.set(attrs, (key = inspect(attrs, { depth: null, maxArrayLength: null, maxStringLength: null })));
  return key;
}

export class KernelStates {
  readonly #states = new Map<KernelCode<unknown>, Map<string, unknown>>();

  /** @param onLateFailure Told when the promise of an asynchronous `delete` rejects. Nothing waits for one. */
  constructor(
    readonly device: string,
    readonly onLateFailure: (thrown: unknown) => void = (thrown) =>
      console.warn(`tensoryard: a kernel's delete failed on ${device}: ${printableLines(statusOf(thrown).message)}`),
  ) {}

  run(code: KernelCode<unknown>, op: DeviceOp): Eventually<readonly unknown[]> {
    if (!code.create) return code.run(op, undefined);
    const states = this.#states.get(code) ?? new Map<string, unknown>();
    this.#states.set(code, states);
    const key = keyOfAttrs(op.attrs);
    if (!states.has(key)) {
      states.set(key, code.create({ device: this.device, attrs: op.attrs }));
      // A state may be a promise. If it rejects, `run` gets the error when it awaits the state.
      onRejection(states.get(key), () => undefined);
    }
    return code.run(op, states.get(key));
  }

  /** Deletes every state, and then throws the first failure if there was one. */
  clear(): void {
    const failures: unknown[] = [];
    for (const [code, states] of this.#states) {
      for (const state of states.values()) {
        try {
          onRejection(code.delete?.(state), this.onLateFailure);
        } catch (thrown) {
          failures.push(thrown);
        }
      }
    }
    this.#states.clear();
    if (failures.length > 0) throw failures[0];
  }
}
