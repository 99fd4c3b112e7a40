// One call of a custom device's `execute`, `copyIn` or `copyOut`, and who owns the tensors that it makes.
import { Future, type Eventual } from '../base/async/future.js';
import { LIMITS } from '../base/limits.js';
import { endlessReentry } from '../base/reentry.js';
import type { CopyPolicy } from '../contract/context.js';
import { Owner, tensorsInside } from './lifetimes.js';
import type { Runtime } from './runtime.js';
import { bareScope, type Scope } from './scope.js';

/** Created when the op is issued, to remember the caller's scope: a queued call runs later, in some other scope. */
export class CustomCall {
  ended = false;
  /** How deeply such calls are nested. It is limited, since endless asynchronous recursion would exhaust the heap. */
  readonly depth: number;
  readonly #tidy: Owner | undefined;

  private constructor(
    readonly runtime: Runtime,
    { programTidy, customCall: outer }: Scope,
  ) {
    this.#tidy = programTidy?.live;
    // Work that a device starts after its call has ended is not nested in that call.
    this.depth = outer && !outer.ended ? outer.depth + 1 : 1;
    if (this.depth > LIMITS.hookDepth + 1) throw endlessReentry();
  }

  /** Undefined for the commonest call, which needs no record: the program's own, outside any `tidy`. */
  static from(runtime: Runtime, caller: Scope): CustomCall | undefined {
    return caller.programTidy || caller.customCall ? new CustomCall(runtime, caller) : undefined;
  }

  /**
   * What `call` makes in `scope` joins the caller's `tidy` only after the call, since the `tidy` may end before it.
   * @param payloadsOf The payloads that the call was given or has returned. The tensors in those stay the device's.
   */
  run<T>(
    policy: CopyPolicy,
    call: (scope: Scope) => Eventual<T>,
    payloadsOf: (result: T | undefined) => readonly unknown[],
  ): Eventual<T> {
    const made = this.#tidy && new Owner(this.#tidy);
    let result: Eventual<T> | undefined;
    try {
      return (result = call(bareScope(policy, this, made)));
    } finally {
      if (result instanceof Future) {
        const future = result;
        future.whenSettled(() => this.#end(made, payloadsOf, future.state === 'resolved' ? future.get() : undefined));
      } else this.#end(made, payloadsOf, result);
    }
  }

  #end<T>(made: Owner | undefined, payloadsOf: (result: T) => readonly unknown[], result: T): void {
    this.ended = true;
    if (!made) return;
    made.ended = true;
    if (made.isEmpty) return;
    const payloads = payloadsOf(result).filter((payload) => payload !== undefined && !ArrayBuffer.isView(payload));
    const held = tensorsInside(payloads);
    // A payload that shows no tensor, such as a key to the device's own table, may stand for any of them.
    const isOpaque = payloads.some((payload) => tensorsInside(payload).size === 0);
    this.runtime.lifetimes.passOn(made, (tensor) => isOpaque || held.has(tensor));
  }
}
