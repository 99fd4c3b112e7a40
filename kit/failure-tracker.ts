// For a device that returns payloads before it has computed them, and so learns of failures late.
import { invalid, show, type Eventually, type StatusError } from '../sdk/index.js';

/** Whether a piece of queued work, and all that it depends on, has succeeded. Only the work's first ending counts. */
export interface Outcome<Failure = StatusError> {
  /** Its work, or that of an input, has yet to end. */
  readonly isPending: boolean;
  /** That of its first input to have one, or else its own. */
  readonly failure: Failure | undefined;
  /** The work has ended well. The outcome still fails if an input does. */
  succeed(): void;
  /** The work has failed. That is reported by `host.fail`, unless an input fails too and so explains it. */
  fail(op: string, thrown: unknown, hook?: string): void;
  /** `fail`, without waiting for inputs that are still pending: for a lost device whose work read another's payloads. */
  abandon(op: string, thrown: unknown, hook?: string): void;
  /** Calls back as soon as it is no longer pending, which may be at once. The callback must not throw. */
  whenSettled(callback: (failure: Failure | undefined) => void): void;
}

/** A payload, or anything else that work can depend on. */
export interface Tracked<Failure = StatusError> {
  readonly outcome: Outcome<Failure>;
}

/** A host input has no payload, and counts as a success. */
type Inputs<Failure> = readonly (Tracked<Failure> | undefined)[];

/** A `DeviceHost` is one. It gives what reads of the failed values throw. */
interface Reporter<Failure> {
  fail(op: string, thrown: unknown, hook?: string): Failure;
}

/** What the outcomes of one tracker share. */
interface Shared<Failure> {
  readonly host: Reporter<Failure>;
  pending: number;
  readonly whenIdle: (() => void)[];
}

/** The outcome of a payload that was complete when it was made. */
export const SUCCEEDED: Outcome<never> = Object.freeze({
  isPending: false,
  failure: undefined,
  succeed: () => undefined,
  fail: () => undefined,
  abandon: () => undefined,
  whenSettled: (callback: (failure: undefined) => void) => callback(undefined),
});

/** The failure of the first of `inputs` that is already known to have failed. Work on it need not be queued. */
export function knownFailure<Failure>(inputs: Inputs<Failure>): Failure | undefined {
  for (let i = 0; i < inputs.length; i++) {
    const { failure } = outcomeOf(inputs[i]);
    if (failure) return failure;
  }
  return undefined;
}

/** Reports each failure once, and hands it on to all that depends on the failed work. Work may end in any order. */
export class FailureTracker<Failure = StatusError> {
  readonly #shared: Shared<Failure>;

  constructor(host: Reporter<Failure>) {
    this.#shared = { host, pending: 0, whenIdle: [] };
  }

  /** The outcome of work that is being queued. End it with its `succeed` or `fail`. Inputs may be other trackers'. */
  start(inputs?: Inputs<Failure>): Outcome<Failure> {
    return new Work(this.#shared, inputs && pendingOrFailed(inputs));
  }

  /** `start`, for an op whose end a promise tells. */
  track(
    op: { readonly name: string; readonly inputs: readonly { readonly payload: Tracked<Failure> | undefined }[] },
    done: PromiseLike<unknown>,
  ): Outcome<Failure> {
    const { name, inputs } = op;
    const outcome = this.start(inputs.map(({ payload }) => payload));
    done.then(
      () => outcome.succeed(),
      (thrown) => outcome.fail(name, thrown),
    );
    return outcome;
  }

  /** The outcome of work that can fail only by way of its inputs. It needs no ending. */
  combine(inputs: Inputs<Failure>): Outcome<Failure> {
    const outcomes = pendingOrFailed(inputs);
    if (!outcomes || outcomes.length === 1) return outcomes?.[0] ?? SUCCEEDED;
    const outcome = new Work(this.#shared, outcomes);
    outcome.succeed();
    return outcome;
  }

  /** For a device's `ready` and `copyOut`: waits for one payload, and throws if it has failed. */
  async ready(payload: Tracked<Failure>): Promise<void> {
    const outcome = outcomeOf(payload);
    if (outcome.isPending) await new Promise((resolve) => outcome.whenSettled(resolve));
    if (outcome.failure) throw outcome.failure as unknown;
  }

  /** For a device's `sync`: waits until no outcome is pending. It never throws, since the failures have been reported. */
  sync(): Eventually<void> {
    return this.#shared.pending === 0 ? undefined : new Promise((resolve) => this.#shared.whenIdle.push(resolve));
  }
}

/** Taking a payload without an outcome for a success would let a failed op's values through. */
function outcomeOf<Failure>(input: Tracked<Failure> | undefined): Outcome<Failure> {
  const outcome = input === undefined ? SUCCEEDED : input?.outcome;
  if (outcome) return outcome;
  throw invalid(
    `FailureTracker: ${show(input)} has no outcome. Pass payloads, and give each an outcome: SUCCEEDED if it is complete.`,
  );
}

/** The inputs' outcomes as they are now, since a payload that is written again gets another. */
function pendingOrFailed<Failure>(inputs: Inputs<Failure>): Outcome<Failure>[] | undefined {
  let outcomes: Outcome<Failure>[] | undefined;
  for (let i = 0; i < inputs.length; i++) {
    const outcome = outcomeOf(inputs[i]);
    if (!outcome.isPending && !outcome.failure) continue;
    if (!outcomes) outcomes = [outcome];
    else if (outcomes[outcomes.length - 1] !== outcome) outcomes.push(outcome);
  }
  return outcomes;
}

/** Waiting outcomes settle from a list, since a long chain of them would overflow the stack. */
let due: (() => void)[] | undefined;

function runInTurn(callback: () => void): void {
  if (due) return void due.push(callback);
  due = [callback];
  try {
    for (let i = 0; i < due.length; i++) due[i]();
  } finally {
    due = undefined;
  }
}

class Work<Failure> implements Outcome<Failure> {
  isPending = true;
  failure: Failure | undefined = undefined;
  readonly #shared: Shared<Failure>;
  /** Dropped on settling, so that a tensor does not hold its whole history. */
  #inputs: readonly Outcome<Failure>[] | undefined;
  #hasEnded = false;
  #fault: Parameters<Outcome['fail']> | undefined = undefined;
  #callbacks: ((failure: Failure | undefined) => void)[] | undefined = undefined;

  constructor(shared: Shared<Failure>, inputs: readonly Outcome<Failure>[] | undefined) {
    this.#shared = shared;
    this.#inputs = inputs;
    shared.pending++;
  }

  succeed(): void {
    if (this.#hasEnded) return;
    this.#hasEnded = true;
    this.#settleFrom(0);
  }

  fail(op: string, thrown: unknown, hook?: string): void {
    if (this.#hasEnded) return;
    this.#fault = [op, thrown, hook];
    this.succeed();
  }

  abandon(op: string, thrown: unknown, hook?: string): void {
    if (this.#hasEnded) return;
    this.#inputs = this.#inputs?.filter(({ isPending }) => !isPending);
    this.fail(op, thrown, hook);
  }

  whenSettled(callback: (failure: Failure | undefined) => void): void {
    if (this.isPending) (this.#callbacks ??= []).push(callback);
    else callback(this.failure);
  }

  /** The inputs before `first` have succeeded. */
  #settleFrom(first: number): void {
    const shared = this.#shared;
    const inputs = this.#inputs;
    let failure: Failure | undefined;
    for (let i = first; inputs && i < inputs.length && !failure; i++) {
      if (inputs[i].isPending) return this.#waitForInput(i);
      failure = inputs[i].failure;
    }
    this.failure = failure ?? (this.#fault && shared.host.fail(...this.#fault));
    this.isPending = false;
    this.#inputs = this.#fault = undefined;
    if (this.#callbacks) for (const callback of this.#callbacks.splice(0)) callback(this.failure);
    if (--shared.pending === 0) while (shared.whenIdle.length > 0) shared.whenIdle.pop()!();
  }

  /** Apart from its caller, since V8 allocates for a closure on entry, whether it is used or not. */
  #waitForInput(i: number): void {
    this.#inputs![i].whenSettled(() => runInTurn(() => this.#settleFrom(i)));
  }
}
