// Stands between the SDK and a device, to bound each call and to follow who owns each payload.
import { types } from 'node:util';
import {
  isTensor,
  sizeOf,
  type Device,
  type DeviceHost,
  type DeviceOp,
  type PhysicalDevice,
  type TensorSpec,
} from '../../sdk/index.js';
import type { Watchdog } from './deadline.js';

type Hook = (...args: unknown[]) => unknown;

export class Audit {
  /** Register this in place of the device. */
  readonly device: Device;
  /** Breaches of the contract that the SDK does not see. */
  readonly faults: string[] = [];
  host: DeviceHost | undefined;
  /** The payload that `copyOut` last got, and what it returned. */
  lastCopyOut: { readonly payload: unknown; readonly result: unknown } | undefined;
  readonly #live = new Set<unknown>();
  readonly #watchdog: Watchdog;
  readonly #releases: boolean;

  constructor(original: Device, watchdog: Watchdog, name = original.name) {
    this.#watchdog = watchdog;
    this.#releases = original.release !== undefined;
    const { kernels } = original as PhysicalDevice;
    const watched = this.#watch(original);
    const own: Partial<PhysicalDevice> = {
      name,
      open: (host) => {
        this.host = host;
        return watched.open?.(host);
      },
      kernels: kernels && Object.fromEntries(Object.entries(kernels).map(([op, kernel]) => [op, this.#watch(kernel)])),
    };
    this.device = Object.create(watched, Object.getOwnPropertyDescriptors(own)) as Device;
  }

  /** A proxy rather than a copy, so that a device may be an instance of a class, or frozen. */
  #watch<T extends object>(owner: T): T {
    const get = (_: T, key: string | symbol): unknown => {
      const member: unknown = Reflect.get(owner, key);
      if (key === 'loans' && member) return this.#watch(member);
      if (typeof member !== 'function') return member;
      return (...args: unknown[]) => this.#call(owner, String(key), member as Hook, args);
    };
    return new Proxy({} as T, { get });
  }

  #call(owner: object, hook: string, member: Hook, args: unknown[]): unknown {
    if (hook === 'release') this.#live.delete(args[0]);
    // The dispatcher asks this around every op, and it is too simple to be worth a watchdog's thread.
    if (hook === 'load') return member.apply(owner, args);
    const result = this.#watchdog.run(() => member.apply(owner, args));
    if (hook === 'copyOut') this.lastCopyOut = { payload: args[0], result };
    if (hook === 'compile') return this.#watchProgram(result);
    const note = (value: unknown): void => {
      if (hook === 'copyIn' || hook === 'copyFrom') this.#handOver(hook, [value], [args[0] as TensorSpec], []);
      if ((hook === 'run' || hook === 'execute') && Array.isArray(value)) {
        const { name, inputs, outputs } = args[0] as DeviceOp;
        this.#handOver(name, value, outputs ?? [], inputs);
      }
    };
    // Only a promise: waiting on a result from `host.defer` would change how the SDK treats it.
    if (types.isPromise(result)) result.then(note, () => undefined);
    else if (typeof (result as PromiseLike<unknown> | undefined)?.then !== 'function') note(result);
    return result;
  }

  #watchProgram(answer: unknown): unknown {
    if (types.isPromise(answer)) return answer.then((program) => this.#watchProgram(program));
    return typeof (answer as { run?: unknown } | undefined)?.run === 'function'
      ? this.#watch(answer as object)
      : answer;
  }

  #handOver(source: string, payloads: unknown[], specs: readonly TensorSpec[], inputs: DeviceOp['inputs']): void {
    if (!this.#releases) return;
    for (const payload of new Set(payloads)) {
      const spec = specs.at(payloads.indexOf(payload));
      // Empty tensors may all share a null pointer.
      if (!spec || sizeOf(spec.shape) === 0 || isTensor(payload)) continue;
      if (inputs.some((input) => Object.is(input.payload, payload))) continue;
      if (this.#live.has(payload)) {
        this.faults.push(
          `${source} handed over a payload that another live tensor owns, so release would get it twice. ` +
            "Return a new payload, or an input's.",
        );
      }
      this.#live.add(payload);
    }
  }
}
