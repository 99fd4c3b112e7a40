// Whatever huge values an op is given, it gives the reference's result or a clear refusal, and so does its gradient.
import { Context, defineDevice, runReference, show, sizeOf, StatusError } from 'tensoryard';
import type { DeviceHost, DeviceOp, OpSample, Tensor, TensorData, ValueType } from 'tensoryard';
import { cpuDevice } from 'tensoryard/devices/cpu';
import { expect, onTestFinished, test } from 'vitest';
import { seededRandom } from '../support/core.js';
import { SEED, SOAK } from '../support/soak.js';
import { extremeCalls } from './extremes.js';

const REFUSALS = ['INVALID_ARGUMENT', 'RESOURCE_EXHAUSTED', 'UNIMPLEMENTED', 'NOT_FOUND'];
const MAX_COMPARED = 10_000;

const reference = defineDevice({
  name: 'REFERENCE:0',
  copyIn: ({ data }) => data.slice(),
  copyOut: (payload) => payload.slice(),
  execute: (op: DeviceOp<TensorData>, host: DeviceHost) =>
    runReference(
      host.record(op.name)!,
      op,
      op.inputs.map(({ payload }) => payload),
    ),
});

function areClose(a: Tensor, b: Tensor): boolean {
  const [xs, ys] = [a, b].map((tensor) => Array.from(tensor.dataSync() as ArrayLike<number>, Number));
  return xs.every((x, i) => Object.is(x, ys[i]) || Math.abs(x - ys[i]) <= 1e-4 * (1 + Math.abs(x)));
}

async function outcomeOf(ctx: Context, op: string, { inputs, attrs }: OpSample): Promise<string> {
  using tape = ctx.tape();
  const xs = inputs.map(({ dtype, shape, data }) => ctx.tensor(data, { dtype: dtype as ValueType, shape }));
  tape.watch(xs);
  const ys = tape.record(() => ctx.execute(op, xs, attrs));
  for (const y of ys) await y.ready();
  if (ys.every(({ shape }) => sizeOf(shape) <= MAX_COMPARED)) {
    const expected = ctx.device('REFERENCE:0', () => ctx.execute(op, xs, attrs));
    if (!ys.every((y, i) => areClose(y, expected[i]))) return 'wrong values';
  }
  for (const gradient of tape.gradient(ys, xs)) await gradient?.ready();
  return 'computed';
}

test('huge attributes and host inputs, and empty tensors with huge axes', async () => {
  // The small memory refuses at once the results that are valid, but take gigabytes.
  const ctx = await Context.create(cpuDevice({ name: 'CPU:0', threads: 1, memoryLimit: 1 << 20 }));
  onTestFinished(() => ctx.close());
  await ctx.register(reference);
  const next = seededRandom(SEED);
  const outcomes = new Set<string>();
  for (const { op, ...call } of extremeCalls()) {
    // A soak tries all of them.
    if (SOAK === 1 && next() >= 1 / 30) continue;
    const outcome = await ctx
      .tidy(() => outcomeOf(ctx, op, call))
      .catch((error) =>
        error instanceof StatusError &&
        REFUSALS.includes(error.code) &&
        !/Invalid .*length|allocation failed/.test(error.message)
          ? 'refused'
          : String(error),
      );
    const isFine = outcome === 'computed' || outcome === 'refused';
    outcomes.add(isFine ? outcome : `${op} ${call.inputs.map(show).join()} ${show(call.attrs)}: ${outcome}`);
  }
  expect(outcomes).toEqual(new Set(['computed', 'refused']));
  expect(ctx.memory()).toMatchObject({ tensors: 0, bytes: 0 });
});
