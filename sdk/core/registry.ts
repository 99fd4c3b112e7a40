// A context's devices by name, and the requests that scopes make of them.
import { LruCache } from '../base/lru-cache.js';
import { completeName, DeviceName, HOST_NAME } from '../base/names.js';
import { checkValue, option } from '../base/options.js';
import { invalid, type StatusError } from '../base/status.js';
import type { DeviceRef } from '../contract/tensor.js';
import type { Driver } from './driver.js';

/** What a scope asks for: always a full name, which need not be a device's. */
export interface Request {
  readonly name: DeviceName;
  readonly text: string;
  /** The device last found for it. */
  found?: Driver;
}

const HOST_REQUEST: Request = { name: HOST_NAME, text: HOST_NAME.toString() };
const MAX_CACHED_NAMES = 4096;

export class DeviceRegistry {
  /** `CPU:0`. */
  host!: Driver;
  /** In order of registration, so a device comes after those that it is built on. */
  readonly #byName = new Map<string, Driver>();
  readonly #requests = new LruCache<string, Request>(MAX_CACHED_NAMES);
  // A type keeps its short form after its last device is gone, so that the error says "no such device".
  readonly #types = new Set<string>();

  constructor(readonly keepIndexAcrossTypes: boolean) {}

  get all(): Driver[] {
    return [...this.#byName.values()];
  }

  add(driver: Driver): void {
    this.#byName.set(driver.name, driver);
    driver.isRegistered = true;
    this.#types.add(driver.parsedName.type!);
    this.#requests.clear();
    if (driver.name === HOST_REQUEST.text) this.host = driver;
  }

  remove(driver: Driver): void {
    this.#byName.delete(driver.name);
    driver.isRegistered = false;
    this.#requests.clear();
  }

  find(fullName: string): Driver | undefined {
    return this.#byName.get(fullName);
  }

  deviceFor(request: Request): Driver | undefined {
    if (!request.found?.isRegistered) request.found = this.find(request.text);
    return request.found;
  }

  complete(device: DeviceRef): DeviceName {
    return completeName(textOf(device), [...this.#types]);
  }

  /** The one device that `device` names. */
  get(device: DeviceRef): Driver {
    const found = this.find(textOf(device)) ?? this.find(this.requestFor(device).text);
    if (found) return found;
    throw this.missing(this.requestFor(device).text, 'Register it, or name one of those.');
  }

  /** A request for the one device that `device` names, whatever the scope. */
  requestFor(device: DeviceRef): Request {
    const text = textOf(device);
    return this.#requests.get(text) ?? this.#remember(text, this.complete(text));
  }

  /** The request of a scope for `device`, entered inside one that asks for `outer`. */
  enter(outer: Request | undefined, device: DeviceRef): Request {
    const text = textOf(device);
    const base = outer ?? HOST_REQUEST;
    const key = `${base.text}\n${text}`;
    const cached = this.#requests.get(key);
    if (cached) return cached;
    const inner = DeviceName.parse(text, [...this.#types]);
    const changesType = inner.type !== undefined && inner.type !== base.name.type && !this.keepIndexAcrossTypes;
    return this.#remember(key, (changesType ? new DeviceName({ ...base.name, index: 0 }) : base.name).merge(inner));
  }

  missing(fullName: string, remedy: string): StatusError {
    return invalid(
      `there is no device ${fullName}. The devices are ${this.all.map(({ label }) => label).join(', ')}. ${remedy}`,
    );
  }

  #remember(key: string, name: DeviceName): Request {
    return this.#requests.set(key, { name, text: name.toString(), found: undefined });
  }
}

function textOf(device: DeviceRef): string {
  if (typeof device === 'string') return device;
  checkValue('Placement', 'the device', device, option.device);
  return device.name;
}
