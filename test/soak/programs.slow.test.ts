// Random programs over random stacks match the reference kernels, whatever fails and however early tensors go.
import fc from 'fast-check';
import { Context, createContext, StatusError, type Tensor } from 'tensoryard';
import * as ops from 'tensoryard/ops';
import { fakeDevice } from 'tensoryard/testing';
import { expect, test } from 'vitest';
import { seededRandom } from '../support/core.js';
import { randomDelay } from '../support/core-devices.js';
import { runs } from '../support/soak.js';
import { COLLECTIVES, LOCAL, small } from './moves.js';
import { build, stacks, type Fault } from './stacks.js';

const OTHERS = ['assign', 'update', 'load', 'read', 'read', 'abandon', 'pause', 'sync'];
const slot = fc.nat(3);
const steps = fc.record({
  action: fc.constantFrom(...Object.keys(LOCAL), ...Object.keys(COLLECTIVES), ...OTHERS),
  traced: fc.boolean(),
  a: slot,
  b: slot,
  out: slot,
  n: fc.nat(59),
});
const programs = fc.record({
  stack: stacks(3),
  // The larger size queues for the CPU devices' threads.
  side: fc.constantFrom(2, 3, 5, 72),
  steps: fc.array(steps, { minLength: 5, maxLength: 30, size: 'max' }),
});
type Program = typeof programs extends fc.Arbitrary<infer Value> ? Value : never;

/** A slot's tensor, and what each replica should hold: nothing if a failure has left that open. */
interface Slot {
  readonly actual: Tensor;
  readonly parts: readonly Tensor[] | undefined;
}

const CODES = { throw: 'ABORTED', die: 'UNAVAILABLE', stall: 'DEADLINE_EXCEEDED' };

/** Returns how many reads were compared. With `closesEarly`, the context closes under its work and its reads. */
async function check({ stack, side, steps }: Program, fault?: Fault, closesEarly = false): Promise<number> {
  await using reference = await Context.create(fakeDevice({ name: 'CPU:0' }));
  await using ctx = await createContext({ threads: 1, timeoutMs: fault?.fault === 'stall' ? 250 : 20_000 });
  const { name, mesh, complaints } = await build(ctx, stack, fault);
  const replicas = mesh?.replicas.length ?? 1;
  const excused = [fault && CODES[fault.fault], closesEarly && 'CANCELLED'];
  const excuse = (error: unknown): undefined => {
    if (!(error instanceof StatusError && excused.includes(error.code))) throw error;
  };
  const attempt = <T>(work: () => T): T | undefined => {
    try {
      return ctx.tidy(() => ctx.device(name, work));
    } catch (error) {
      return excuse(error);
    }
  };

  const random = seededRandom(side + steps.length);
  const slots = Array.from({ length: 4 }, (): Slot => {
    const values = Float32Array.from({ length: replicas * side * side }, () => Math.floor(random() * 19) - 9);
    const shape = [replicas * side, side];
    using whole = ctx.tensor(values, { shape });
    const actual = mesh ? mesh.shard(whole) : whole.to(name);
    return { actual, parts: ops.split(reference.tensor(values, { shape }), replicas) };
  });
  const variable = ctx.variable(slots[0].actual, { device: name });
  let held = slots[0].parts;

  let compared = 0;
  const waits: Promise<unknown>[] = [];
  const later = (wait: Promise<unknown> | undefined) => wait && waits.push(wait.catch(excuse).catch((error) => error));
  const read = ({ actual, parts }: Slot, signal?: AbortSignal) =>
    attempt(() => (mesh ? mesh.gather(actual) : actual).data({ signal }))?.then((data) => {
      if (!parts) return;
      const expected = parts.flatMap((part) => [...part.dataSync()]);
      expect(data.length).toBe(expected.length);
      expect([...data].findIndex((value, i) => value !== expected[i])).toBe(-1);
      compared++;
    });
  const pause = randomDelay(steps.length);

  for (const { action, traced, a: i, b: j, out, n } of steps) {
    const [a, b] = [slots[i], slots[j]];
    const apply = <T>(f: (a: Tensor, b: Tensor) => T): T | undefined =>
      attempt(() => {
        using compiled = traced ? ctx.fn(f) : undefined;
        return (compiled ?? f)(a.actual, b.actual);
      });
    const store = (actual: Tensor | undefined, parts: Slot['parts']): void => {
      if (!actual) return;
      slots[out].actual.dispose();
      slots[out] = { actual, parts };
    };
    if (action in LOCAL) {
      const parts = b.parts && a.parts?.map((part, k) => LOCAL[action](part, b.parts![k], n, reference));
      store(
        apply((x, y) => LOCAL[action](x, y, n, ctx)),
        parts,
      );
    } else if (action in COLLECTIVES && mesh) {
      store(
        apply((x) => COLLECTIVES[action].run(mesh, x, n)),
        a.parts && COLLECTIVES[action].model(a.parts, n),
      );
    } else if (action === 'assign') held = apply((x) => (variable.assign(x), true)) ? a.parts : undefined;
    else if (action === 'update') {
      const updated = apply((x) => (variable.assignSub(x), true));
      held = updated && a.parts && held?.map((part, k) => ops.sub(part, a.parts![k]));
    } else if (action === 'load')
      store(
        apply(() => small(variable.read())),
        held?.map(small),
      );
    else if (action === 'read') later(read(a));
    else if (action === 'abandon') {
      const controller = new AbortController();
      later(read(a, controller.signal)?.catch((error) => error.code === 'CANCELLED' || Promise.reject(error)));
      controller.abort();
    } else if (action === 'sync') later(ctx.sync());
    else await pause();
  }

  for (const each of slots) later(read(each));
  if (closesEarly) await ctx.close({ timeoutMs: 1 });
  for (const { actual } of slots) actual.dispose();
  variable.dispose();
  for (const outcome of await Promise.all(waits)) if (outcome instanceof Error) throw outcome;
  if (!closesEarly) {
    await ctx.sync().catch(excuse);
    expect(ctx.memory()).toMatchObject({ tensors: 0, bytes: 0 });
    await ctx.close();
  }
  // A lost device is told nothing more, and neither is one that is closed in the middle of a call.
  if (!closesEarly && (fault?.fault ?? 'throw') === 'throw') expect(complaints()).toEqual([]);
  return compared;
}

const settings = (count: number) => ({ ...runs(count), endOnFailure: true });

test('with no fault, every read is right', async () => {
  const property = fc.asyncProperty(programs, async (program) => (await check(program)) >= 4);
  await fc.assert(property, settings(25));
});

test('with a fault, a read is right or names the fault', async () => {
  const faults = fc.record({
    leaf: fc.nat(8),
    fault: fc.constantFrom('throw', 'throw', 'die', 'stall'),
    at: fc.nat(30),
  });
  let compared = 0;
  const property = fc.asyncProperty(programs, faults, async (program, fault) => {
    compared += await check(program, fault);
  });
  await fc.assert(property, settings(25));
  expect(compared).toBeGreaterThan(0);
});

test('when the context closes early, a read is right or cancelled', async () => {
  await fc.assert(
    fc.asyncProperty(programs, async (program) => void (await check(program, undefined, true))),
    settings(10),
  );
});
