// Random programs over random stacks match the reference kernels, whatever fails and however early tensors go.
import fc from 'fast-check';
import { ALL_TYPES, Context, sgd, type Tensor } from 'tensoryard';
import * as ops from 'tensoryard/ops';
import { exportGraph, loadGraph } from 'tensoryard/plugins/graphdef';
import { exportOnnx, loadOnnx } from 'tensoryard/plugins/onnx';
import { fakeDevice } from 'tensoryard/testing';
import { expect, test } from 'vitest';
import { seededRandom } from '../support/core.js';
import { randomDelay } from '../support/core-devices.js';
import { COLLECTIVES, CONTROLS, LAYOUTS, LOCAL, pick, RELAYOUTS, small } from './moves.js';
import { stacks, type Fault } from './stacks.js';
import { faults, openTrial, settings } from './trial.js';

const OTHERS = ['assign', 'update', 'load', 'recover', 'read', 'read', 'abandon', 'pause', 'sync'];
const slot = fc.nat(3);
const control = fc.record({ kind: fc.constantFrom(...Object.keys(CONTROLS)), times: fc.constantFrom(1, 0, 2, 3) });
const steps = fc.record({
  action: fc.constantFrom(...[LOCAL, COLLECTIVES, RELAYOUTS].flatMap(Object.keys), ...OTHERS),
  call: fc.constantFrom('eager', 'eager', 'traced', 'donating'),
  /** The branches and loops around the action, innermost first. */
  controls: fc.oneof(fc.constant([]), fc.array(control, { maxLength: 2 })),
  /** The kind of file that a local move passes through. */
  format: fc.constantFrom(undefined, undefined, undefined, 'onnx', 'graphdef'),
  a: slot,
  b: slot,
  out: slot,
  n: fc.nat(59),
});
const programs = fc.record({
  stack: stacks(3),
  dtype: fc.constantFrom('float32', 'float32', 'float16', 'bfloat16'),
  // The larger size queues for the CPU devices' threads.
  side: fc.constantFrom(2, 3, 5, 72),
  steps: fc.array(steps, { minLength: 5, maxLength: 30, size: 'max' }),
});
type Program = typeof programs extends fc.Arbitrary<infer Value> ? Value : never;
type Step = Program['steps'][number];
type Move = (a: Tensor, b: Tensor) => Tensor;

/** What each replica should hold: nothing if a failure has left that open. */
type Parts = readonly Tensor[] | undefined;

interface Slot {
  readonly actual: Tensor;
  readonly parts: Parts;
}

const timesOf = ({ kind, times }: Step['controls'][number]): number => Math.min(times, CONTROLS[kind].most);

const controlled = (move: Move, controls: Step['controls']): Move =>
  controls.reduce(
    (inner: Move, each): Move =>
      (a, b) =>
        CONTROLS[each.kind].run((x) => inner(x, b), a, timesOf(each)),
    move,
  );

/** Exports a move from one context, and loads it into another. */
async function imported(from: Context, to: Context, move: Move, { dtype, shape }: Tensor, { format, n }: Step) {
  const [inputs, compile] = [{ a: { dtype, shape }, b: { dtype, shape } }, n % 5 > 0];
  if (format === 'onnx') {
    const model = await loadOnnx(to, await exportOnnx(from, move, { inputs }), { compile });
    return { run: (a: Tensor, b: Tensor) => model.run({ a, b }).output, [Symbol.dispose]: () => model.dispose() };
  }
  const graph = await loadGraph(to, await exportGraph(from, move, { inputs }), { compile });
  return {
    run: (a: Tensor, b: Tensor) => graph.run({ a, b }, ['Identity'])[0],
    [Symbol.dispose]: () => graph.dispose(),
  };
}

/** Returns how many reads were compared. */
async function check({ stack, dtype, side, steps }: Program, fault?: Fault, closesEarly = false): Promise<number> {
  await using reference = await Context.create(fakeDevice({ name: 'CPU:0', dtypes: ALL_TYPES }));
  await using trial = await openTrial(stack, fault, closesEarly);
  const { ctx, name, group, mesh, attempt, later } = trial;
  const replicas = group?.replicas.length ?? 1;

  const random = seededRandom(side + steps.length);
  const slots = Array.from({ length: 4 }, (_, k): Slot => {
    const values = Array.from({ length: replicas * side * side }, () => Math.floor(random() * 19) - 9);
    const shape = [replicas * side, side];
    using whole = ctx.tensor(values, { dtype, shape });
    const actual =
      group?.shard(whole) ??
      mesh?.distribute(whole, pick(LAYOUTS, k + steps.length)) ??
      ctx.tensor(values, { dtype, shape, device: name });
    return { actual, parts: ops.split(reference.tensor(values, { dtype, shape }), replicas) };
  });
  const variable = ctx.variable(slots[0].actual, { device: name });
  let held = slots[0].parts;

  let compared = 0;
  const read = ({ actual, parts }: Slot, signal?: AbortSignal) =>
    trial.read(actual, signal)?.then((data) => {
      if (!parts) return;
      const expected = parts.flatMap((part) => [...part.dataSync()]);
      expect(data.length).toBe(expected.length);
      expect([...data].findIndex((value, i) => value !== expected[i])).toBe(-1);
      compared++;
    });
  const zip = (move: Move, a: Parts, b: Parts): Parts => b && a?.map((part, k) => move(part, b[k]));
  const store = (out: number, actual: Tensor | undefined, parts: Parts): void => {
    if (!actual) return;
    slots[out].actual.dispose();
    slots[out] = { actual, parts };
  };

  /** A move on the stack, and the same on the reference. */
  function moveOf({ action, n }: Step): [Move, (a: Parts, b: Parts) => Parts] | undefined {
    const local =
      (on: Context): Move =>
      (a, b) =>
        LOCAL[action](a, b, n, on);
    if (action in LOCAL) return [local(ctx), (a, b) => zip(local(reference), a, b)];
    if (action in COLLECTIVES && group)
      return [(a) => COLLECTIVES[action].run(group, a, n), (a) => a && COLLECTIVES[action].model(a, n)];
    if (action in RELAYOUTS && mesh) return [(a) => RELAYOUTS[action](mesh, a, n), (a) => a];
    if (action === 'load') return [() => small(variable.read()), () => held?.map(small)];
    if (action === 'assign')
      return [(a) => (variable.assign(a), ops.neg(a)), (a) => (held = a)?.map((x) => ops.neg(x))];
    if (action === 'update')
      return [(a) => (variable.assignSub(a), ops.identity(a)), (a) => ((held = zip(ops.sub, held, a)), a)];
  }

  async function take(step: Step, move: Move, model: (a: Parts, b: Parts) => Parts): Promise<void> {
    const { action, call, format, controls, n } = step;
    const [a, b] = [slots[step.a], slots[step.b]];
    // An exported GraphDef has no branches or loops, so they stay outside it.
    const inside = format === 'onnx' && action in LOCAL ? 1 + (n % 2) : 0;
    const exported = controlled((x, y) => LOCAL[action](x, y, n, reference), controls.slice(0, inside));
    using file = format && action in LOCAL ? await imported(reference, ctx, exported, a.actual, step) : undefined;
    const f = controlled(file?.run ?? move, controls.slice(inside));
    const actual = attempt(
      () => {
        if (call === 'eager') return f(a.actual, b.actual);
        using compiled = ctx.fn(f, { donate: call === 'donating' && [0] });
        // A donated tensor that shares its storage with a slot must leave that slot as it was.
        return compiled(call === 'donating' && step.out !== step.a ? ops.identity(a.actual) : a.actual, b.actual);
      },
      controls.length > 0 || call !== 'eager',
    );
    let parts = a.parts;
    for (let left = controls.reduce((times, each) => times * timesOf(each), 1); left > 0; left--)
      parts = model(parts, b.parts);
    if (!actual && (action === 'assign' || action === 'update')) held = undefined;
    store(step.out, actual, parts);
  }

  /** Takes a good step, one that divides by zero, and one more. Recovery leaves only the first. */
  async function recover({ call, a, b, out }: Step): Promise<void> {
    using weights = attempt(() => ctx.variable(slots[a].actual));
    using optimizer = weights && attempt(() => sgd(weights, { learningRate: 1, momentum: 0.5 }));
    if (!weights || !optimizer) return;
    const train = (x: Tensor, divisor: Tensor) =>
      optimizer.minimize(() => ops.sum(ops.mul(ops.mul(weights, x), ops.cast(ops.floorDiv(1, divisor), dtype))));
    using traced = ctx.fn(train);
    trial.hasDivided = true;
    for (const divisor of [1, 0, 1]) {
      const loss = attempt(
        () => (call === 'eager' ? train : traced)(slots[b].actual, ctx.tensor(divisor, { dtype: 'int32' })),
        call !== 'eager',
      );
      if (!loss) return;
      loss.dispose();
    }
    const error = await optimizer.recover().catch((error) => error);
    // A fault may come first, or leave no sound values to go back to.
    if (fault && /no sound values/.test(error?.message)) return;
    if (error?.code !== 'INVALID_ARGUMENT') return trial.excuse(error);
    store(
      out,
      attempt(() => small(weights.read())),
      zip((x, y) => small(ops.sub(x, y)), slots[a].parts, slots[b].parts),
    );
  }

  const pause = randomDelay(steps.length);
  for (const step of steps) {
    // A donating call may have failed after it took its argument.
    if (slots[step.a].actual.disposed || slots[step.b].actual.disposed) continue;
    const move = moveOf(step);
    if (move) await take(step, ...move);
    else if (step.action === 'recover') await recover(step);
    else if (step.action === 'read') later(read(slots[step.a]));
    else if (step.action === 'abandon') {
      const controller = new AbortController();
      later(
        read(slots[step.a], controller.signal)?.catch((error) => error.code === 'CANCELLED' || Promise.reject(error)),
      );
      controller.abort();
    } else if (step.action === 'sync') later(trial.sync());
    else await pause();
  }

  for (const each of slots) if (!each.actual.disposed) later(read(each));
  await trial.end(() => [...slots.map(({ actual }) => actual), variable].forEach((each) => each.dispose()));
  return compared;
}

test('with no fault, every read is right', async () => {
  const property = fc.asyncProperty(programs, async (program) => (await check(program)) > 0);
  await fc.assert(property, settings(20));
});

test('with a fault, a read is right or names the fault', async () => {
  let compared = 0;
  const property = fc.asyncProperty(programs, faults(100), async (program, fault) => {
    compared += await check(program, fault);
  });
  await fc.assert(property, settings(20));
  expect(compared).toBeGreaterThan(0);
});

test('when the context closes early, a read is right or cancelled', async () => {
  await fc.assert(
    fc.asyncProperty(programs, async (program) => void (await check(program, undefined, true))),
    settings(8),
  );
});
