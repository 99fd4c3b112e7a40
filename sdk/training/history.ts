// What `optimizer.recover` goes back to. A failure may only show some steps later, so a snapshot is taken around each
// step, and kept until a later one is known to hold no failure.
import { chain, Future, settleAll, type Eventual } from '../base/async/future.js';
import { StatusError } from '../base/status.js';
import type { Driver } from '../core/driver.js';
import type { CallHook } from '../core/executor.js';
import type { TensorHandle } from '../core/handle.js';
import type { Evictable, Runtime } from '../core/runtime.js';
import { forgetVariable, type Storage, type VariableWatcher } from '../core/storage.js';
import { holdersOf, Snapshot } from './snapshot.js';
import { failureOf, nameRemedy, REMEDY, verify, wrapperFailures } from './verify.js';

/** Unchecked snapshots past which the program is held back: two keep a device busy, and small ones may be many. */
const AHEAD = { min: 2, max: 64, bytes: 1 << 20 };

/** Orders the snapshots of different histories. */
let time = 0;

interface Entry {
  readonly snapshot: Snapshot;
  /** Throws if the step that led here failed without poisoning a variable. */
  readonly step: (() => Eventual<void>) | undefined;
  readonly endsStep: boolean;
  /** When the variables were last seen with these values. */
  time: number;
  /** Settles once the devices have answered. */
  readonly checked: Future<void>;
  state: 'unchecked' | 'checking' | 'good' | 'failed';
  failure?: StatusError;
  /** That of the first failed entry after this one. Later steps may fail for reasons of their own. */
  nextFailure?: StatusError;
}

type StepResults = readonly (TensorHandle | null)[];

/** How an optimizer reports its steps. */
export interface StepLog {
  /** Notes the variables' first values. */
  open(): void;
  /** Notes what the variables hold before a step. */
  begin(): void;
  /** Runs the rest of the step. `update` gives tensors that have failed if the step has. */
  finish<T extends StepResults>(update: () => T): T;
}

export class History implements StepLog, Evictable, VariableWatcher {
  /** The optimizer was disposed, so nothing more is kept. */
  closed = false;
  readonly #own = new Map<Storage, TensorHandle>();
  /** What the last step wrote besides, if it was traced: a compiled graph fails as a whole. */
  #others: readonly TensorHandle[] = [];
  /** Every variable that a snapshot may hold. */
  readonly #held = new Set<Storage>();
  /** Oldest first. Only the first can be good, and none has failed. */
  #entries: Entry[] = [];
  #latest: Entry | undefined;
  #ahead = AHEAD.min;
  #steps = 0;
  /** The last step was free to write over the variables. */
  #wasDonated = false;

  /** @param label Names it in the errors of backpressure. */
  constructor(
    readonly runtime: Runtime,
    readonly label: string,
    variables: readonly TensorHandle[],
  ) {
    for (const handle of variables) this.#own.set(handle.storage, handle.unowned());
  }

  get name(): string {
    return this.runtime.devices.host.name;
  }

  /** For backpressure, as a device's `load`. It is capped below the level that throws: waiting checks take no memory. */
  get load(): number {
    return Math.min(2, this.#unchecked / this.#ahead);
  }

  get #unchecked(): number {
    return this.#entries.length - (this.#entries[0]?.state === 'good' ? 1 : 0);
  }

  open(): void {
    this.begin();
  }

  begin(others: readonly TensorHandle[] = []): void {
    if (this.closed) return;
    this.#others = others;
    this.#wasDonated = false;
    this.#steps++;
    this.#record();
  }

  finish<T extends StepResults>(update: () => T): T {
    if (this.closed) return update();
    let results: T;
    try {
      results = update();
    } catch (error) {
      this.#record(() => {
        throw error;
      });
      throw error;
    }
    const hidden = results.flatMap((tensor) => (tensor ? wrapperFailures(tensor) : []));
    this.#steps++;
    this.#record(hidden.length > 0 ? () => settleAll(hidden.map((check) => check())) : () => undefined);
    if (this.load > 1) this.runtime.crowded.add(this);
    return results;
  }

  /** A whole call of a traced function counts as one step. */
  standIn(): StepLog & CallHook {
    let isStep = false;
    let others: readonly TensorHandle[] | undefined;
    return {
      open() {},
      begin: () => void (isStep = true),
      finish: (update) => update(),
      around: (run, written, donates) => {
        // Old values that are kept could not be written over.
        if (donates && isStep) return (this.#clear(), this.#steps++, (this.#wasDonated = true), run());
        if (!isStep || this.closed) return run();
        this.begin((others ??= this.#notOwn(written)));
        return this.finish(run);
      },
    };
  }

  /** Resolves to the failure that it has undone, if there was one. */
  async recover(signal: AbortSignal | undefined): Promise<StatusError | undefined> {
    const { scheduler, failures } = this.runtime;
    for (;;) {
      const steps = this.#steps;
      const current = this.#record(undefined, true)!;
      await scheduler.wait(settleAll(this.#entries.concat(current).map((entry) => this.#check(entry))), signal);
      const { failure } = current;
      const lastGood = this.#entries.at(0);
      const loss =
        failure && lastGood
          ? await scheduler.wait(
              failureOf(() => verify(lastGood.snapshot)),
              signal,
            )
          : failure;
      this.runtime.checkOpen();
      // The program may have taken more steps during a wait.
      if (steps !== this.#steps) continue;
      if (!failure) return undefined;
      if (lastGood !== this.#entries.at(0)) continue;
      if (loss) {
        const message = `recover: no sound values are left to go back to${this.#wasDonated ? ', since the step was traced with donate' : ''}. Restore a checkpoint, or assign the variables and the optimizer's state. The cause: ${loss.message.replace(` ${REMEDY}`, '')}`;
        throw new StatusError('FAILED_PRECONDITION', message, { cause: loss });
      }
      const first = lastGood!.nextFailure ?? failure;
      lastGood!.nextFailure = undefined;
      lastGood!.snapshot.restore();
      this.#latest = { ...lastGood!, step: undefined };
      for (const each of [first, failure]) failures.observe(each);
      return first;
    }
  }

  /** Called before a variable is read, so that the error of a poisoned one names `recover`. */
  noteRead(value: Storage | undefined): void {
    const latest = this.#latest;
    if (latest?.state === 'unchecked') void this.runtime.untraced(() => this.#check(latest));
    if (value?.error && !value.device.failure) nameRemedy(value.error);
  }

  forget(variable: Storage): void {
    for (const { snapshot } of this.#entries) snapshot.forget(variable);
    this.#own.delete(variable);
    this.#held.delete(variable);
    variable.cell!.watchers?.delete(this);
    if (this.#held.size === 0) this.runtime.evictables.delete(this);
  }

  evict(device: Driver | undefined, canWait: boolean): boolean {
    const countOld = (): number => this.#entries.findLastIndex(({ snapshot }) => snapshot.hasOldValues(device)) + 1;
    if (countOld() === 0) return false;
    if (canWait && this.#unchecked > 0) {
      const checks = [...this.#entries].map((entry) => (void this.#check(entry), entry.checked));
      const haveEnded = (): boolean => checks.every(({ state }) => state !== 'pending');
      this.runtime.scheduler.blockUntil(haveEnded);
      if (this.#unchecked === 0) return true;
    }
    // The old values are then the only good ones.
    if (this.#latest?.state === 'failed') return false;
    this.#drop(countOld());
    if (this.#entries.length === 0) this.#latest = undefined;
    return true;
  }

  close(): void {
    this.closed = true;
    this.#clear();
  }

  #notOwn(variables: readonly TensorHandle[]): TensorHandle[] {
    const own = new Set([...this.#own.values()].flatMap(holdersOf).map(({ storage }) => storage));
    return variables.filter(({ storage }) => !own.has(storage));
  }

  /** Frees all snapshots. */
  #clear(): void {
    for (const variable of this.#held) variable.cell!.watchers!.delete(this);
    this.#held.clear();
    this.runtime.evictables.delete(this);
    this.#drop(this.#entries.length);
    this.#latest = undefined;
  }

  /** @param force Even if nothing has changed. */
  #record(step?: Entry['step'], force = false): Entry | undefined {
    const latest = this.#latest;
    const variables = [...this.#own.values(), ...this.#others].filter(({ storage }) => isAlive(storage));
    const isUnchanged = latest !== undefined && variables.every((handle) => latest.snapshot.isCurrentFor(handle));
    if (isUnchanged && !force) return void (latest.time = ++time);
    let snapshot: Snapshot;
    try {
      snapshot = new Snapshot(variables);
    } catch (error) {
      if (force) throw error;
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
      state: 'unchecked',
    };
    this.#entries.push((this.#latest = entry));
    if (latest) void this.#check(latest);
    if (!force) this.#checkSoon(entry);
    return entry;
  }

  #hold(variable: Storage): void {
    if (this.#held.has(variable)) return;
    this.#held.add(variable);
    this.runtime.evictables.add(this);
    (variable.cell!.watchers ??= new Set()).add(this);
    variable.onFree ??= forgetVariable.bind(undefined, variable);
  }

  /** Other optimizers of the same variables, which a program may well drop without `dispose`, let go of older values. */
  #supersede({ time }: Entry): void {
    for (const variable of this.#own.keys()) {
      for (const other of variable.cell!.watchers ?? []) {
        if (!(other instanceof History)) continue;
        const latest = other.#latest;
        if (other.#own.has(variable) && latest?.state === 'good' && latest.time < time) other.#clear();
      }
    }
  }

  /**
   * A check blocks a driver's queue until it is answered. So it is queued after the next step's work, or as soon as the
   * program awaits something.
   */
  #checkSoon(entry: Entry): void {
    const { values } = entry.snapshot;
    const bytes = values.reduce((total, { storage }) => total + storage.bytes, 0);
    this.#ahead = Math.max(AHEAD.min, Math.min(AHEAD.max, Math.floor(AHEAD.bytes / bytes)));
    const queued = values.find(({ storage: { device } }) => hasDriverQueue(device));
    if (!queued) return void this.#check(entry);
    queued.storage.device.lane.include(entry.checked);
    queueMicrotask(() => void this.#check(entry));
  }

  #check(entry: Entry): Eventual<void> {
    if (entry.state === 'unchecked') {
      entry.state = 'checking';
      const check = (): Eventual<void> => chain(verify(entry.snapshot), () => entry.step?.());
      // One that a later snapshot has replaced holds no values any more.
      const failure = this.#entries.includes(entry) ? failureOf(check) : undefined;
      entry.checked.follow(() => chain(failure, (failure) => this.#settle(entry, failure)));
    }
    return entry.checked;
  }

  #settle(entry: Entry, failure: StatusError | undefined): void {
    entry.state = failure ? 'failed' : 'good';
    entry.failure = failure;
    const place = this.#entries.indexOf(entry);
    if (place < 0) return;
    if (failure && place > 0) this.#entries[place - 1].nextFailure ??= failure;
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
