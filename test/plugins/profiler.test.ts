import { mkdtempSync, readFileSync, rmSync } from 'node:fs';
import { tmpdir } from 'node:os';
import { join } from 'node:path';
import { shortName } from 'tensoryard';
import { workerDevice } from 'tensoryard/devices/worker';
import { fill, matMul, neg } from 'tensoryard/ops';
import { profiler } from 'tensoryard/plugins/profiler';
import { expect, it, onTestFinished, vi } from 'vitest';
import acme from './fixtures/acme.mjs';
import { ACME, failure, open } from './support';

function lanesOf({ traceEvents }): string[] {
  const nameOf = (kind, key, id) => traceEvents.find((event) => event.name === kind && event[key] === id).args.name;
  const spans = traceEvents.filter(({ ph }) => ph === 'X');
  return [
    ...new Set<string>(
      spans.map(
        ({ name, pid, tid }) => `${name} ${nameOf('process_name', 'pid', pid)} ${nameOf('thread_name', 'tid', tid)}`,
      ),
    ),
  ];
}

it('counts each op once, and times it where it ran', async () => {
  const profile = profiler();
  const ctx = await open({ threads: 2, plugins: [profile] });
  await ctx.register(acme({ async: true }));
  await ctx.register(workerDevice({ module: ACME, name: 'ACME:1', options: { async: true } }));
  for (const device of ['CPU:0', 'ACME:0', 'ACME:1']) neg(neg(ctx.tensor([1], { device })));
  const ones = fill(ctx, [512, 512], 1);
  let products = 0;
  // The second thread joins in once it has started.
  const multiply = async () => {
    products++;
    await matMul(ones, ones).ready();
    expect(lanesOf(profile.trace())).toContain('MatMul CPU:0 thread 1');
  };
  await vi.waitFor(multiply, { timeout: 20_000 });
  await ctx.sync();
  expect(lanesOf(profile.trace())).toEqual(
    expect.arrayContaining(['Neg CPU:0 main', 'Neg ACME:0 main', 'Neg ACME:1 thread 0', 'MatMul CPU:0 thread 0']),
  );
  const rows = Object.fromEntries(profile.rows().map((row) => [`${row.op} ${shortName(row.device)}`, row]));
  expect(['Neg CPU:0', 'Neg ACME:0', 'Neg ACME:1', 'MatMul CPU:0'].map((key) => rows[key].calls)).toEqual([
    2,
    2,
    2,
    products,
  ]);
  // The driver sleeps in each op, which timing the dispatch alone would miss.
  expect(rows['Neg ACME:1'].totalMs).toBeGreaterThan(0.1);
  expect(profile.table()).toMatch(/^op +device +calls +total ms.*\n(.*\n)*MatMul +CPU:0 +\d+ /);
});

it('writes a trace file, bounds its spans, and can be cleared and stopped', async () => {
  const profile = profiler({ maxSpans: 2 });
  const ctx = await open({ plugins: [profile] });
  const folder = mkdtempSync(join(tmpdir(), 'profile-'));
  onTestFinished(() => rmSync(folder, { recursive: true }));
  const x = neg(neg(neg(ctx.tensor(1))));
  await profile.writeTrace(join(folder, 'trace.json'));
  const trace = JSON.parse(readFileSync(join(folder, 'trace.json'), 'utf8'));
  expect([lanesOf(trace), trace.otherData.droppedSpans, profile.rows()[0].calls]).toEqual([['Neg CPU:0 main'], 1, 3]);
  expect((await failure(() => profile.writeTrace(join(folder, 'absent', 'trace.json')))).code).toBe('NOT_FOUND');
  profile.clear();
  profile.stop();
  neg(x);
  expect(profile.rows()).toEqual([]);
});

it("shows a device's properties in the trace, even after the context has closed", async () => {
  const profile = profiler();
  const ctx = await open({ plugins: [profile] });
  const properties = { model: 'Acme One', cores: 4 };
  const device = await ctx.register({ ...acme(), properties });
  await neg(ctx.tensor([1], { device })).ready();
  await ctx.close();
  const { traceEvents, otherData } = profile.trace();
  expect(otherData.devices).toEqual({ [device.name]: properties });
  const [{ pid }] = traceEvents.filter(({ name }) => name === 'Neg');
  expect(traceEvents.filter(({ name }) => name === 'process_labels')).toMatchObject([
    { pid, args: { labels: 'model: Acme One, cores: 4' } },
  ]);
});
