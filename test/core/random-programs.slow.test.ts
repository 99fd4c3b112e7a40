import fc from 'fast-check';
import type { Context, Tensor } from 'tensoryard';
import { cpuDevice } from 'tensoryard/devices/cpu';
import { add, maximum, mod, neg, reshape, reverse, square } from 'tensoryard/ops';
import { expect, test } from 'vitest';
import { expectNoLeaks, keepBusy, open } from '../support/core.js';
import { addAcme, addWrapper, randomDelay } from '../support/core-devices.js';
import { runs } from '../support/soak.js';

/** Every result is a small whole number, so all devices agree exactly. */
const OPS: Record<string, (a: Tensor, b: Tensor) => Tensor> = {
  neg: (a) => neg(a),
  add: (a, b) => mod(add(a, b), 251),
  square: (a) => mod(square(a), 251),
  maximum,
  reverse: (a) => reverse(a),
  view: (a) => reshape(a, [-1]),
};
const CPUS = ['CPU:0', 'CPU:1', 'CPU:2'];
const DEVICES = [...CPUS, 'ACME:0', 'ACME:1', 'WRAP:0', 'WRAP:1', 'WRAP:2', 'WRAP:3'];

const slot = fc.nat(3);
const stepOf = fc.record({
  action: fc.constantFrom(...Object.keys(OPS), 'copy', 'assign', 'update', 'load', 'read', 'pause', 'busy'),
  device: fc.constantFrom(...DEVICES),
  a: slot,
  b: slot,
  out: slot,
});
const programOf = fc.record({
  length: fc.constantFrom(3, 3, 2000),
  home: fc.constantFrom(...DEVICES),
  steps: fc.array(stepOf, { minLength: 10, maxLength: 40 }),
});
type Program = typeof programOf extends fc.Arbitrary<infer Value> ? Value : never;

/** Runs a program over four slots and a variable, disposing of each tensor as it is replaced. Gives all that it read. */
async function run(ctx: Context, { length, home, steps }: Program, spread: boolean): Promise<unknown[]> {
  const place = (device: string): string => (spread ? device : 'CPU:0');
  const slots = [1, 2, 3, 4].map((k) => ctx.tensor(Float32Array.from({ length }, (_, i) => (i * k) % 251)));
  const variable = ctx.variable(slots[0], { device: place(home) });
  const reads: Promise<unknown>[] = [];
  const pause = randomDelay(steps.length);
  for (const { action, device, a, b, out } of steps) {
    const store = (make: () => Tensor): void => {
      const made = ctx.tidy(() => ctx.device(place(device), make));
      slots[out].dispose();
      slots[out] = made;
    };
    // Unrelated custom devices cannot meet in one op, so a wrapped operand moves first.
    const beside = (tensor: Tensor, target: string): Tensor =>
      /WRAP/.test(tensor.device) ? tensor.to(place(target)) : tensor;
    if (action === 'copy') store(() => slots[a].to(place(device)));
    else if (action === 'load') store(() => variable.read());
    else if (action === 'assign') ctx.tidy(() => variable.assign(beside(slots[a], home)));
    else if (action === 'update') ctx.tidy(() => variable.assignAdd(mod(beside(slots[a], home), 2).to(place(home))));
    else if (action === 'read') reads.push(slots[a].data());
    else if (action === 'pause') await pause();
    else if (action === 'busy') keepBusy(ctx, place(CPUS[a % 3]), 192).dispose();
    else store(() => OPS[action](beside(slots[a], device), beside(slots[b], device)));
  }
  for (const tensor of [...slots, variable.read()]) {
    reads.push(tensor.data());
    tensor.dispose();
  }
  variable.dispose();
  return (await Promise.all(reads)).map(String);
}

test('random programs over stacks of devices match a plain run, without a hang or a leak', async () => {
  const [ctx, plain] = [await open({ timeoutMs: 10_000 }), await open()];
  const acmes = [await addAcme(ctx, { delay: randomDelay(1) }), await addAcme(ctx, { name: 'ACME:1' })];
  await addWrapper(ctx, 'WRAP:0', 'CPU:1');
  await addWrapper(ctx, 'WRAP:1', 'WRAP:0', randomDelay(2));
  await addWrapper(ctx, 'WRAP:2', 'ACME:0', randomDelay(3));
  await addWrapper(ctx, 'WRAP:3', 'WRAP:2');
  const property = fc.asyncProperty(programOf, async (program) => {
    expect(await run(ctx, program, true)).toEqual(await run(plain, program, false));
    await expectNoLeaks(ctx);
    expect(acmes.map(({ faults, live }) => [faults, live.size])).toEqual([
      [[], 0],
      [[], 0],
    ]);
  });
  await fc.assert(property, { ...runs(60), endOnFailure: true });
});

test('the CPU heap keeps values apart under random sizes, and uploads while commands are queued', async () => {
  const ctx = await open();
  await ctx.register(cpuDevice({ name: 'WIDE:0', threads: 2 }));
  const change = fc.record({
    action: fc.constantFrom('upload', 'upload', 'compute', 'compute', 'move', 'check', 'busy'),
    device: fc.constantFrom('CPU:1', 'WIDE:0'),
    length: fc.tuple(fc.nat(18), fc.nat(1000)).map(([power, part]) => Math.floor((2 ** power * part) / 1000)),
    from: fc.nat(7),
    to: fc.nat(7),
  });
  const ramp = (length: number, start: number) => new Int32Array(length).map((_, i) => start + i);
  const property = fc.asyncProperty(fc.array(change, { minLength: 100, maxLength: 200 }), async (changes) => {
    const live = Array.from({ length: 8 }, () => ({ tensor: ctx.tensor(ramp(1, 0)), start: 0 }));
    const checks: Promise<number>[] = [];
    const check = ({ tensor, start }: (typeof live)[number]): void => {
      checks.push(tensor.data().then((data) => (data as Int32Array).findIndex((value, i) => value !== start + i)));
    };
    changes.forEach(({ action, device, length, from, to }, step) => {
      const source = live[from];
      const replace = (tensor: Tensor, start: number): void => {
        live[to].tensor.dispose();
        live[to] = { tensor, start };
      };
      if (action === 'upload') replace(ctx.tensor(ramp(length, step * 1e6), { device }), step * 1e6);
      else if (action === 'compute') replace(add(source.tensor, 7), source.start + 7);
      else if (action === 'move') replace(source.tensor.to(device), source.start);
      else if (action === 'busy') keepBusy(ctx, device, 192).dispose();
      else check(source);
    });
    live.forEach(check);
    for (const { tensor } of live) tensor.dispose();
    expect(new Set(await Promise.all(checks))).toEqual(new Set([-1]));
    await expectNoLeaks(ctx);
    for (const { detail } of Object.values(ctx.memory({ detail: true }).devices)) expect(detail!.usedBytes).toBe(0);
  });
  await fc.assert(property, { ...runs(15), endOnFailure: true });
});
