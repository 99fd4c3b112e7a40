// What the enclosing blocks have set up. It follows `await`, so concurrent tasks each have their own.
import { AsyncLocalStorage } from 'node:async_hooks';
import { isThenable } from '../base/async/future.js';
import type { Attrs } from '../contract/attrs.js';
import { COPY_POLICIES, type CopyPolicy } from '../contract/context.js';
import type { Operand } from '../contract/tensor.js';
import type { Call } from './call.js';
import type { CustomCall } from './custom-call.js';
import type { Driver } from './driver.js';
import type { TensorHandle } from './handle.js';
import { Owner } from './lifetimes.js';
import type { Request } from './registry.js';
import type { Runtime } from './runtime.js';

export interface Scope {
  readonly request: Request | undefined;
  readonly copyPolicy: CopyPolicy;
  readonly tidy: Owner | undefined;
  /** The innermost `tidy` that the program itself has opened. It gets what custom devices make. */
  readonly programTidy: Owner | undefined;
  readonly recorder: Recorder | undefined;
  /** True while a device's own code runs. */
  readonly inDevice: boolean;
  /** In a custom device's code, the call that it is running. */
  readonly customCall: Pick<CustomCall, 'depth' | 'ended'> | undefined;
  /** Takes each op in place of a device. */
  readonly dryRun: ((call: Call) => TensorHandle[]) | undefined;
  readonly interceptor: Interceptor | undefined;
}

/** Told of what the program has run: the gradient tapes that are open. */
export interface Recorder {
  recordCall(call: Call, outputs: readonly TensorHandle[], device: Driver): void;
  recordCopy(source: TensorHandle, copy: TensorHandle): void;
}

/** Stands between the program and the dispatcher. */
export interface Interceptor {
  /** Takes each op in place of `dispatch`. */
  dispatch(name: string, operands: readonly Operand[], attrs: Attrs | undefined, addressee?: Driver): TensorHandle[];
  /** Told of tensors that the program gets other than from an op. */
  expose(tensors: readonly TensorHandle[]): void;
}

const OUTERMOST_CALL = { depth: 1, ended: false };

export function bareScope(copyPolicy: CopyPolicy, customCall?: Scope['customCall'], tidy?: Owner): Scope {
  return {
    request: undefined,
    copyPolicy,
    tidy,
    programTidy: tidy?.parent,
    recorder: undefined,
    inDevice: true,
    customCall,
    dryRun: undefined,
    interceptor: undefined,
  };
}

export class Scopes {
  readonly root: Scope;
  readonly #bare = Object.fromEntries(COPY_POLICIES.map((policy) => [policy, bareScope(policy, OUTERMOST_CALL)]));
  // Made on first use: on Node 20 each enabled storage slows every `await` in the process.
  #storage: AsyncLocalStorage<Scope> | undefined;

  constructor(copyPolicy: CopyPolicy) {
    this.root = { ...bareScope(copyPolicy), inDevice: false };
  }

  current(): Scope {
    return this.#storage?.getStore() ?? this.root;
  }

  run<T, A = undefined>(scope: Scope, fn: (argument: A) => T, argument?: A): T {
    if (!this.#storage && scope === this.root) return fn(argument as A);
    return (this.#storage ??= new AsyncLocalStorage()).run(scope, fn, argument as A);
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

/**
 * Runs `fn` in a new `tidy`, inside the current scope with `changes`.
 * @param byProgram False for a library's own, which the program cannot see. It leaves alone what custom devices make.
 */
export function tidy<T>({ scopes, lifetimes }: Runtime, changes: Partial<Scope>, fn: () => T, byProgram = false): T {
  const scope = { ...scopes.current(), ...changes };
  const owner = new Owner(scope.tidy?.live);
  return untilSettled(
    () => scopes.run({ ...scope, tidy: owner, programTidy: byProgram ? owner : scope.programTidy }, fn),
    (result) => lifetimes.end(owner, result),
  );
}
