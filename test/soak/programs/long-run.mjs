// Runs so many ops on one kind of device, and prints what the process holds after the first half and at the end.
import assert from 'node:assert/strict';
import { createContext, whileLoop, wrapDevice } from 'tensoryard';
import { meshDevice } from 'tensoryard/devices/mesh';
import { parallelDevice } from 'tensoryard/devices/parallel';
import { processDevice, workerDevice } from 'tensoryard/devices/worker';
import { add, cast, floorDiv, less, mul, reshape, slice, sum } from 'tensoryard/ops';

const [kind, count] = [process.argv[2], Number(process.argv[3])];
const ctx = await createContext({ cpus: 2 });
const module = new URL('../../parallel/array-device.mjs', import.meta.url);
const DEVICES = {
  cpu: () => ({ name: 'CPU:1' }),
  wrapper: () => ctx.register(wrapDevice({ name: 'WRAP:0' })),
  parallel: () => ctx.register(parallelDevice({ components: ['CPU:0', 'CPU:1'] })),
  mesh: () => ctx.register(meshDevice({ axes: { x: 2 }, devices: ['CPU:0', 'CPU:1'] })),
  process: () => ctx.register(processDevice({ module })),
  worker: () => ctx.register(workerDevice({ module })),
};
const device = await DEVICES[kind]();
const OPS_PER_STEP = 10;

await ctx.device(device, async () => {
  const [total, ramp] = [ctx.variable(0), ctx.tensor(Float32Array.from({ length: 64 }, (_, i) => i + 1))];
  const spread = device.distribute?.(ramp, ['x']) ?? ramp;
  const double = ctx.fn((x) => add(x, x));
  const grow = ctx.fn(
    (x) =>
      whileLoop(
        (y) => less(y, 4),
        (y) => add(y, y),
        x,
      ),
    { donate: [0] },
  );
  // Shapes and literals change from step to step, as do the entries of any cache. Now and then an op fails.
  const step = (n) => {
    const [tape, x] = [ctx.tape(), slice(spread, [0], [1 + (n % 64)])];
    tape.watch(x);
    const gradient = tape.gradient(
      tape.record(() => sum(mul(add(x, n), 0.5))),
      x,
    );
    total.assignAdd(double(reshape(slice(gradient, [0], [1]), [])));
    if (n % 20 === 0) grow(cast(ctx.tensor(1), 'bfloat16'));
    if (n % 10 === 0) floorDiv(ctx.tensor(n, { dtype: 'int32' }), 0);
  };
  const held = [];
  const steps = count / OPS_PER_STEP / 2;
  for (const half of [1, 2]) {
    for (let n = 0; n < steps; n++) ctx.tidy(() => step(half * steps + n));
    await assert.rejects(ctx.sync(), { op: 'FloorDiv' });
    assert.equal(await ctx.tidy(() => (device.unpack?.(total)[1] ?? total.read()).array()), half * steps);
    globalThis.gc();
    const [{ heapUsed, rss }, { tensors, bytes }] = [process.memoryUsage(), ctx.memory()];
    held.push({ tensors, bytes, heapMb: heapUsed / 1e6, residentMb: rss / 1e6 });
  }
  console.log(JSON.stringify({ warm: held[0], end: held[1] }));
});
