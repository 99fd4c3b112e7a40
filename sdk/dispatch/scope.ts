// What the enclosing blocks have set up. It follows `await`, so concurrent tasks each have their own.
import { AsyncLocalStorage } from 'node:async_hooks';
import { isThenable } from '../async/future.js';
import type { Driver } from '../device/driver.js';
import type { Request } from '../device/registry.js';
import type { Attrs } from '../ops/attrs.js';
import type { Runtime } from '../runtime.js';
import type { Recording } from '../tape/recording.js';
import type { TensorHandle } from '../values/handle.js';
import { Owner } from '../values/lifetimes.js';
import type { Operand } from '../values/tensor.js';
import type { Call } from './call.js';

/** What happens to an input that is on another physical device than its op. */
export const COPY_POLICIES = ['silent', 'warn', 'explicit', 'silent_for_int32'] as const;
export type CopyPolicy = (typeof COPY_POLICIES)[number];

export interface Scope {
  readonly request: Request | undefined;
  readonly copyPolicy: CopyPolicy;
  readonly tidy: Owner | undefined;
  readonly recording: Recording | undefined;
  /** It is a device's own code that is running. */
  readonly inDevice: boolean;
  /** In a wrapper's op: how many such ops, this one included, have led to one another. */
  readonly wrappers: number;
  /** Takes each op in place of a device. */
  readonly dryRun: ((call: Call) => TensorHandle[]) | undefined;
  readonly interceptor: Interceptor | undefined;
}

/** Stands between the program and the dispatcher. */
export interface Interceptor {
  /** Takes each op in place of `dispatch`. */
  dispatch(name: string, operands: readonly Operand[], attrs: Attrs | undefined, addressee?: Driver): TensorHandle[];
  /** Told of tensors that the program gets other than from an op. */
  expose(tensors: readonly TensorHandle[]): void;
}

export function bareScope(copyPolicy: CopyPolicy, tidy?: Owner, wrappers = 0): Scope {
  return {
    request: undefined,
    copyPolicy,
    tidy,
    recording: undefined,
    inDevice: true,
    wrappers,
    dryRun: undefined,
    interceptor: undefined,
  };
}

export class Scopes {
  readonly root: Scope;
  readonly #bare = Object.fromEntries(COPY_POLICIES.map((policy) => [policy, bareScope(policy)]));
  // Made on first use: on Node 20 each enabled storage slows every `await` in the process.
  #storage: AsyncLocalStorage<Scope> | undefined;

  constructor(copyPolicy: CopyPolicy) {
    this.root = { ...bareScope(copyPolicy), inDevice: false };
  }

  current(): Scope {
    return this.#storage?.getStore() ?? this.root;
  }

  run<T, A = undefined>(scope: Scope, fn: (argument: A) => T, argument?: A): T {
    return scope === this.current() ? fn(argument as A) : this.runNew(scope, fn, argument as A);
  }

  /** Like `run`, for a scope that cannot be the current one. */
  runNew<T, A>(scope: Scope, fn: (argument: A) => T, argument: A): T {
    return (this.#storage ??= new AsyncLocalStorage()).run(scope, fn, argument);
  }

  /** Runs `fn` with some of the current scope replaced. */
  within<T>(changes: Partial<Scope>, fn: () => T): T {
    return this.run({ ...this.current(), ...changes }, () => fn());
  }

  /** Runs a device's code outside all scopes, but for a copy policy. */
  runBare<T, A = undefined>(copyPolicy: CopyPolicy, fn: (argument: A) => T, argument?: A): T {
    return this.run(this.#bare[copyPolicy], fn, argument);
  }

  close(): void {
    this.#storage?.disable();
    this.#storage = undefined;
  }
}

/** Runs `fn`, then `end`: at once, or when the promise that `fn` returns has settled. */
export function untilSettled<T>(fn: () => T, end: (result?: unknown) => void): T {
  const fail = (error: unknown): never => {
    end();
    throw error;
  };
  let result: T;
  try {
    result = fn();
  } catch (error) {
    return fail(error);
  }
  if (isThenable(result)) return result.then((value) => (end(value), value), fail) as T;
  end(result);
  return result;
}

/** Runs `fn` in a new `tidy`, inside the current scope with `changes`. */
export function tidy<T>({ scopes, lifetimes }: Runtime, changes: Partial<Scope>, fn: () => T): T {
  const scope = { ...scopes.current(), ...changes };
  const owner = new Owner(scope.tidy?.live);
  return untilSettled(
    () => scopes.run({ ...scope, tidy: owner }, fn),
    (result) => lifetimes.end(owner, result),
  );
}
