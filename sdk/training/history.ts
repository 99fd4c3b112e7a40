// What `optimizer.recover` goes back to. A failure may only show some steps later, so a snapshot is taken around each
// step, and kept until a later one is known to be sound.
import { chain, ensure, Future, recover, settleAll, type Eventual } from '../base/async/future.js';
import type { Driver } from '../core/driver.js';
import type { Runtime } from '../core/runtime.js';
import { StatusError } from '../base/status.js';
import { TensorHandle } from '../core/handle.js';
import type { Cell, Storage } from '../core/storage.js';
import { throwIfPoisoned } from '../dispatch/produce.js';
import { copyOut, readValues, whenReady } from '../core/read.js';
import { Snapshot, unowned } from './snapshot.js';

const REMEDY =
  "It has poisoned an optimizer's variables: await optimizer.recover() to go back to the last step that succeeded.";

/** Unchecked snapshots past which the program is held back: two keep a device busy, and small ones may be many. */
const AHEAD = { least: 2, most: 64, bytes: 1 << 20 };

/** The histories that hold values of a variable. */
const HISTORIES = new WeakMap<Cell, Set<History>>();

/** The histories that hold any variable. */
const ACTIVE = new WeakMap<Runtime, Set<History>>();

/** Orders the snapshots of different histories. */
let time = 0;

/** For a variable that is gone. */
export function forgetVariable(variable: Storage): void {
  for (const history of HISTORIES.get(variable.cell!) ?? []) history.forget(variable);
}

/**
 * Frees old values when memory is short, and says whether that may have made room.
 * @param device The one that is full. Default: any.
 * @param canWait It first blocks until the steps so far have ended, which often frees enough at no cost to `recover`.
 */
export function shedOldValues(runtime: Runtime, device: Driver | undefined, canWait: boolean): boolean {
  return [...(ACTIVE.get(runtime) ?? [])].some((history) => history.shed(device, canWait));
}

/** Comes before the read, so that an error which it meets names the remedy by then. */
export function noteRead(cell: Cell): void {
  const histories = HISTORIES.get(cell);
  if (histories) for (const history of histories) history.noteRead(cell.value?.storage);
}

interface Entry {
  readonly snapshot: Snapshot;
  /** Throws if the step that led here failed without poisoning a variable. */
  readonly step: (() => Eventual<void>) | undefined;
  readonly endsStep: boolean;
  /** When the variables were last seen with these values. */
  time: number;
  /** Settles once the devices have answered. */
  readonly checked: Future<void>;
  state: 'unasked' | 'asked' | 'sound' | 'failed';
  failure?: StatusError;
}

export class History {
  readonly #own = new Map<Storage, TensorHandle>();
  /** What the last step wrote besides, if it was traced: a compiled graph fails as a whole. */
  #others: readonly TensorHandle[] = [];
  /** Every variable that a snapshot may hold. */
  readonly #held = new Set<Storage>();
  /** Oldest first. Only the first can be sound, and none has failed. */
  #entries: Entry[] = [];
  #latest: Entry | undefined;
  #ahead = AHEAD.least;
  #steps = 0;

  /** @param label Names it in the errors of backpressure. */
  constructor(
    readonly runtime: Runtime,
    readonly label: string,
    variables: readonly TensorHandle[],
  ) {
    for (const handle of variables) this.#own.set(handle.storage, unowned(handle));
  }

  get name(): string {
    return this.runtime.devices.host.name;
  }

  /** As a device's. It stays low enough never to be an error, since waiting on the event loop takes no memory. */
  get load(): number {
    return Math.min(2, this.#unchecked / this.#ahead);
  }

  get #unchecked(): number {
    return this.#entries.length - (this.#entries[0]?.state === 'sound' ? 1 : 0);
  }

  /** Notes what the variables hold before a step. */
  begin(others: readonly TensorHandle[] = []): void {
    this.#others = others;
    this.#steps++;
    this.#record();
  }

  /** Runs the rest of the step. `update` gives tensors that have failed if the step has. */
  finish<T extends readonly (TensorHandle | null)[]>(update: () => T): T {
    let witnesses: T;
    try {
      witnesses = update();
    } catch (error) {
      this.#record(() => {
        throw error;
      });
      throw error;
    }
    const hidden = witnesses.flatMap((tensor) => (tensor ? wrapperFailures(tensor) : []));
    this.#steps++;
    this.#record(hidden.length > 0 ? () => settleAll(hidden.map((check) => check())) : () => undefined);
    if (this.load > 1) this.runtime.crowded.add(this);
    return witnesses;
  }

  /** Resolves to the failure that it has undone, if there was one. */
  async recover(signal: AbortSignal | undefined): Promise<StatusError | undefined> {
    const { scheduler, failures } = this.runtime;
    for (;;) {
      const steps = this.#steps;
      const current = this.#record(undefined, true)!;
      await scheduler.wait(settleAll(this.#entries.concat(current).map((entry) => this.#ask(entry))), signal);
      const { failure } = current;
      const sound = this.#entries.at(0);
      const loss =
        failure && sound
          ? await scheduler.wait(
              failureOf(() => verify(sound.snapshot)),
              signal,
            )
          : failure;
      this.runtime.checkOpen();
      // The program may have taken more steps during a wait.
      if (steps !== this.#steps) continue;
      if (!failure) return undefined;
      if (sound !== this.#entries.at(0)) continue;
      if (loss) {
        const message = `recover: no sound values are left to go back to. Restore a checkpoint, or assign the variables and the optimizer's state. The cause: ${loss.message.replace(` ${REMEDY}`, '')}`;
        throw new StatusError('FAILED_PRECONDITION', message, { cause: loss });
      }
      sound!.snapshot.restore();
      this.#latest = { ...sound!, step: undefined };
      failures.observe(failure);
      return failure;
    }
  }

  noteRead(value: Storage | undefined): void {
    if (this.runtime.tracer) return;
    if (this.#latest) void this.#ask(this.#latest);
    if (value?.error && !value.device.failure) nameRemedy(value.error);
  }

  forget(variable: Storage): void {
    for (const { snapshot } of this.#entries) snapshot.forget(variable);
    this.#own.delete(variable);
    this.#held.delete(variable);
    HISTORIES.get(variable.cell!)?.delete(this);
    if (this.#held.size === 0) ACTIVE.get(this.runtime)?.delete(this);
  }

  shed(device: Driver | undefined, canWait: boolean): boolean {
    const countOld = (): number => this.#entries.findLastIndex(({ snapshot }) => snapshot.hasOldValues(device)) + 1;
    if (countOld() === 0) return false;
    if (canWait && this.#unchecked > 0) {
      const checks = [...this.#entries].map((entry) => (void this.#ask(entry), entry.checked));
      const haveEnded = (): boolean => checks.every(({ state }) => state !== 'pending');
      this.runtime.scheduler.blockUntil(haveEnded);
      if (this.#unchecked === 0) return true;
    }
    // The old values are then the only sound ones.
    if (this.#latest?.state === 'failed') return false;
    this.#drop(countOld());
    if (this.#entries.length === 0) this.#latest = undefined;
    return true;
  }

  /** Frees all snapshots. */
  clear(): void {
    for (const variable of this.#held) HISTORIES.get(variable.cell!)!.delete(this);
    this.#held.clear();
    ACTIVE.get(this.runtime)?.delete(this);
    this.#drop(this.#entries.length);
    this.#latest = undefined;
  }

  /** @param anew Even if nothing has changed. */
  #record(step?: Entry['step'], anew = false): Entry | undefined {
    const latest = this.#latest;
    const variables = [...this.#own.values(), ...this.#others].filter(({ storage }) => isAlive(storage));
    const isUnchanged = latest !== undefined && variables.every((handle) => latest.snapshot.isCurrentFor(handle));
    if (isUnchanged && !anew) return void (latest.time = ++time);
    let snapshot: Snapshot;
    try {
      snapshot = new Snapshot(variables);
    } catch (error) {
      if (anew) throw error;
      // The step's own read of that variable fails in the same way.
      return undefined;
    }
    for (const { storage } of variables) this.#hold(storage);
    snapshot.offerForEviction();
    const endsStep = step !== undefined;
    if (isUnchanged || snapshot.isOpaque || latest?.snapshot.isOpaque) step ??= latest?.step;
    const entry: Entry = {
      snapshot,
      step,
      endsStep,
      time: ++time,
      checked: new Future(this.runtime.scheduler),
      state: 'unasked',
    };
    this.#entries.push((this.#latest = entry));
    if (latest) void this.#ask(latest);
    if (!anew) this.#askSoon(entry);
    return entry;
  }

  #hold(variable: Storage): void {
    if (this.#held.has(variable)) return;
    this.#held.add(variable);
    ACTIVE.set(this.runtime, (ACTIVE.get(this.runtime) ?? new Set<History>()).add(this));
    HISTORIES.set(variable.cell!, (HISTORIES.get(variable.cell!) ?? new Set<History>()).add(this));
    variable.onFree ??= forgetVariable.bind(undefined, variable);
  }

  /** Other optimizers of the same variables, which a program may well drop without `dispose`, let go of older values. */
  #supersede({ time }: Entry): void {
    for (const variable of this.#own.keys()) {
      for (const other of HISTORIES.get(variable.cell!) ?? []) {
        const latest = other.#latest;
        if (other.#own.has(variable) && latest?.state === 'sound' && latest.time < time) other.clear();
      }
    }
  }

  /**
   * A question holds up a driver's queue until it is answered. So it follows the next step's work, unless the program
   * stops to wait first.
   */
  #askSoon(entry: Entry): void {
    const { values } = entry.snapshot;
    const bytes = values.reduce((total, { storage }) => total + storage.bytes, 0);
    this.#ahead = Math.max(AHEAD.least, Math.min(AHEAD.most, Math.floor(AHEAD.bytes / bytes)));
    const queued = values.find(({ storage: { device } }) => hasDriverQueue(device));
    if (!queued) return void this.#ask(entry);
    queued.storage.device.lane.include(entry.checked);
    queueMicrotask(() => void this.#ask(entry));
  }

  #ask(entry: Entry): Eventual<void> {
    if (entry.state === 'unasked') {
      entry.state = 'asked';
      const check = (): Eventual<void> => chain(verify(entry.snapshot), () => entry.step?.());
      // One that a later snapshot has replaced holds no values any more.
      const failure = this.#entries.includes(entry) ? failureOf(check) : undefined;
      entry.checked.follow(() => chain(failure, (failure) => this.#settle(entry, failure)));
    }
    return entry.checked;
  }

  #settle(entry: Entry, failure: StatusError | undefined): void {
    entry.state = failure ? 'failed' : 'sound';
    entry.failure = failure;
    const place = this.#entries.indexOf(entry);
    if (place < 0) return;
    if (failure) this.#entries.splice(place, 1)[0].snapshot.release();
    else this.#drop(place);
    if (!failure && entry.endsStep) this.#supersede(entry);
  }

  #drop(count: number): void {
    for (const { snapshot } of this.#entries.splice(0, count)) snapshot.release();
  }
}

function isAlive({ refs, cell }: Storage): boolean {
  return refs > 0 && !cell!.disposed;
}

function hasDriverQueue({ isCustom, physical }: Driver): boolean {
  return !isCustom && !physical.hostMemory && (physical.ready !== undefined || physical.sync !== undefined);
}

function failureOf(check: () => Eventual<unknown>): Eventual<StatusError | undefined> {
  return recover(
    () => chain(check(), () => undefined),
    (error) => error as StatusError | undefined,
  );
}

/** Waits for all values, and then throws the first failure. */
function verify({ values }: Snapshot): Eventual<void> {
  // One wait for a device's last value lets it answer for the others at once, which costs far less than a wait each.
  const lasts = new Map<Driver, TensorHandle>();
  for (const value of values) if (value.storage.device.physical.hostMemory) lasts.set(value.storage.device, value);
  const waited = settleAll([...lasts.values()].map((value) => failureOf(() => whenReady(value))));
  return chain(waited, () => verifyEach(values.filter(({ disposed }) => !disposed)));
}

function verifyEach(values: readonly TensorHandle[]): Eventual<void> {
  const failures = values.map((value) => {
    const { device } = value.storage;
    return recover<unknown>(
      () => whenSound(value),
      (thrown) => {
        const error = thrown as StatusError;
        // A device may tell of it only once, and the program has yet to hear.
        if (error.hook === 'sync') device.runtime.failures.report(error);
        if (!device.failure) nameRemedy(error);
        return error;
      },
    );
  });
  return chain(settleAll(failures), () => {
    for (const outcome of failures) {
      const failure: unknown = outcome instanceof Future ? outcome.get() : outcome;
      if (failure instanceof StatusError) throw failure;
    }
  });
}

/** Like `whenReady`, but on a device that has no `ready` to say what has failed, it looks at the values. */
function whenSound(value: TensorHandle): Eventual<unknown> {
  const { device } = value.storage;
  if (device.physical.ready) return whenReady(value);
  const held = value.share();
  const look = (): Eventual<unknown> => {
    if (!device.isCustom) return device.hasFailedLate ? readValues(held, 'borrow') : undefined;
    const { inner, parts = inner && [inner] } = held;
    if (parts) return settleAll(parts.map(whenSound));
    return chain(copyOut(held, 'borrow'), (out) => {
      using below = out instanceof TensorHandle ? out : undefined;
      return below && whenSound(below);
    });
  };
  return ensure(
    () => chain(whenReady(held), look),
    () => held.dispose(),
  );
}

/** A wrapper's own failure keeps an update from the variable below, rather than poisoning it. */
function wrapperFailures(tensor: TensorHandle): (() => Eventual<void>)[] {
  const { storage } = tensor;
  const { device, pending, error } = storage;
  if (!device.isCustom) return [];
  if (pending || error) return [() => chain(pending, () => throwIfPoisoned([{ storage }]))];
  const { inner, parts = inner ? [inner] : [] } = tensor;
  return parts.flatMap(wrapperFailures);
}

/** All that a failure has poisoned throws the one error, so that is where the remedy goes. */
function nameRemedy(error: StatusError): void {
  const { message, stack } = error;
  if (message.includes(REMEDY) || Object.isFrozen(error)) return;
  error.message = `${message} ${REMEDY}`;
  error.stack = stack?.replace(message, () => error.message);
}
