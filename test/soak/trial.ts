// A context with a stack of devices, and the rules for what may fail in it and what must be left at its end.
import fc from 'fast-check';
import { createContext, StatusError, type Tensor } from 'tensoryard';
import { expect } from 'vitest';
import { runs } from '../support/soak.js';
import { build, type Fault, type Stack } from './stacks.js';

const CODES = { throw: 'ABORTED', die: 'UNAVAILABLE', stall: 'DEADLINE_EXCEEDED' };

export const faults = (ops: number): fc.Arbitrary<Fault> =>
  fc.record({ leaf: fc.nat(8), fault: fc.constantFrom('throw', 'throw', 'die', 'stall'), at: fc.nat(ops) });

export const settings = (count: number) => ({ ...runs(count), endOnFailure: true });

/** With `closesEarly`, the context closes under its work and its reads. */
export async function openTrial(stack: Stack, fault?: Fault, closesEarly = false) {
  const ctx = await createContext({ threads: 1, timeoutMs: fault?.fault === 'stall' ? 250 : 20_000 });
  const { name, group, mesh, complaints, promises } = await build(ctx, stack, fault);
  const excused = [fault && CODES[fault.fault], closesEarly && 'CANCELLED'];
  const excuse = (error: unknown): undefined => {
    if (!(error instanceof StatusError && excused.includes(error.code))) throw error;
  };
  const waits: Promise<unknown>[] = [];
  const trial = {
    ctx,
    name,
    group,
    mesh,
    excuse,
    /** Whether the program has divided by zero on purpose, which `ctx.sync` then reports. */
    hasDivided: false,
    /** Gives nothing if the work fails as it may. Work that `blocks` is refused by devices that answer with promises. */
    attempt<T>(work: () => T, blocks = false): T | undefined {
      try {
        return ctx.tidy(() => ctx.device(name, work));
      } catch (error) {
        if (blocks && promises && isBlocked(error)) return undefined;
        return excuse(error);
      }
    },
    /** The values of all replicas, one after another. */
    read: (x: Tensor, signal?: AbortSignal) => trial.attempt(() => (group ? group.gather(x) : x).data({ signal })),
    sync: () => ctx.sync().catch((error) => (trial.hasDivided && error.op === 'FloorDiv') || excuse(error)),
    /** Leaves a wait for the end. */
    later: (wait: Promise<unknown> | undefined) => wait && waits.push(wait.catch(excuse).catch((error) => error)),
    async end(dispose: () => void): Promise<void> {
      if (closesEarly) await ctx.close({ timeoutMs: 1 });
      dispose();
      for (const outcome of await Promise.all(waits)) if (outcome instanceof Error) throw outcome;
      if (closesEarly) return;
      await trial.sync();
      expect(ctx.memory()).toMatchObject({ tensors: 0, bytes: 0 });
      await ctx.close();
      // A lost device is told nothing more, and neither is one that is closed in the middle of a call.
      if ((fault?.fault ?? 'throw') === 'throw') expect(complaints()).toEqual([]);
    },
    [Symbol.asyncDispose]: () => ctx.close(),
  };
  return trial;
}

const isBlocked = (error: unknown): boolean =>
  error instanceof StatusError && error.code === 'FAILED_PRECONDITION' && /promise|not yet ready/.test(error.message);
