// Users' text stays text in logs, printed tensors and graphs, traces, DOT, reports and the command's output.
import { spawnSync } from 'node:child_process';
import { existsSync, readFileSync } from 'node:fs';
import { join } from 'node:path';
import { inspect } from 'node:util';
import { attr, defineDevice, defineOp, printable, printableLines, show, type Tensor } from 'tensoryard';
import { formatEvent, loggingDevice } from 'tensoryard/devices/logging';
import * as ops from 'tensoryard/ops';
import { profiler } from 'tensoryard/plugins/profiler';
import { checkDevice, formatReport } from 'tensoryard/testing';
import { expect, onTestFinished, test, vi } from 'vitest';
import { expectReject, open } from '../support/core.js';
import { CLI, node, project } from '../support/processes.js';

const TEXT = 'a"\'\\N&lt;`${1}\nFORGED\r\x1b[2J\x9b\u2028\u202e\0\uffff';

function expectInert(output: string): void {
  expect(output).toContain('FORGED');
  expect(output).not.toMatch(/^FORGED|(?!\n)\p{Cc}|[\u2028\u202e\uffff]/mu);
}

const refuse = (): never => {
  throw new Error(TEXT);
};
const arrays = { copyIn: ({ data }: any) => data.slice(), copyOut: (payload: any) => payload.slice() };
const label = defineOp({
  name: 'Label',
  inputs: [{ name: 'x', type: 'float32' }],
  attrs: { text: attr.string(), [TEXT]: attr.int(1) },
  infer: ({ inputs: [{ dtype, shape }] }) => [{ dtype, shape }],
  reference: ({ inputs }) => [inputs[0].data],
  samples: () => [{ inputs: [{ dtype: 'float32', shape: [], data: Float32Array.of(1) }], attrs: { text: TEXT } }],
});
const plugins = [{ name: TEXT, apiVersion: 1, setup: (host: any) => host.registerOp(label) }];

test('printable keeps ordinary text, and show is one line for any value', () => {
  expect(printable('naïve 重み 🙂 C:\\new')).toBe('naïve 重み 🙂 C:\\new');
  expect(printable('a\nb\x1b')).toBe('a\\nb\\u001b');
  expect(printableLines('a\r\nb\rc')).toBe('a\n  b\\u000dc');
  for (const value of [TEXT, { [TEXT]: 1 }, Symbol(TEXT), new Error(TEXT), { [TEXT]() {} }[TEXT]])
    expectInert(show(value));
});

test('the logging device and warnings', async () => {
  const ctx = await open();
  const lines: string[] = [];
  const kernels = { Neg: { supports: () => TEXT, run: refuse } };
  await ctx.register(defineDevice({ name: 'PICKY:0', ...arrays, kernels }));
  await ctx.register(loggingDevice({ over: 'PICKY:0', sink: (event) => lines.push(formatEvent(event)) }));
  const x = ctx.tensor(1, { dtype: 'float32', device: 'LOG:0' });
  ops.neg(x);
  const error = { code: 'UNKNOWN', message: TEXT };
  lines.push(formatEvent({ op: 'Neg', device: 'LOG:0', inputs: [], outputs: [], ranOn: [], error } as never));

  const warn = vi.spyOn(console, 'warn').mockImplementation((line) => lines.push(line));
  onTestFinished(() => warn.mockRestore());
  ctx.adopt(new Float32Array(1), { deallocator: refuse }).dispose();
  const named = ctx.fn({ [TEXT]: (n: number) => n }[TEXT]);
  for (let n = 0; n < 16; n++) named(n);
  const quoting = lines.filter((line) => line.includes('FORGED'));
  expect(quoting).toHaveLength(4);
  quoting.forEach(expectInert);
});

test('printed tensors', async () => {
  const ctx = await open();
  await ctx.register(defineDevice({ name: 'BAD:0', ...arrays, kernels: { Neg: { run: refuse } } }));
  await ctx.register(defineDevice({ name: 'SHY:0', ...arrays, summary: () => TEXT }));
  const tensors = [ctx.tensor(TEXT), ops.neg(ctx.tensor(1, { device: 'BAD:0' })), ctx.tensor(1, { device: 'SHY:0' })];
  for (const tensor of tensors) expectInert(inspect(tensor));
});

async function labelledGraph() {
  const ctx = await open({ plugins });
  const f = ctx.fn((x: Tensor) => [ctx.execute('Label', [x], { text: TEXT })[0], ctx.tensor(TEXT)]);
  return f.graph(ctx.tensor(1));
}

test('printed graphs', async () => {
  const graph = await labelledGraph();
  expectInert(graph.toString());
  expectInert(graph.toDot());
  expect(graph.toDot().replace(/"(\\.|[^"\\])*"/g, '')).not.toContain('FORGED');
});

test.skipIf(spawnSync('dot', ['-V']).error)('Graphviz draws the text as it is printed (needs dot)', async () => {
  const input = (await labelledGraph()).toDot();
  const { stdout, stderr } = spawnSync('dot', ['-Tsvg'], { input, encoding: 'utf8' });
  expect(stderr).toBe('');
  const entities: Record<string, string> = { amp: '&', quot: '"', lt: '<', gt: '>', '#39': "'" };
  const drawn = stdout.replace(/&(#?\w+);/g, (whole, name) => entities[name] ?? whole);
  expect(drawn).toContain(`>Label {text: ${show(TEXT)}, ${show(TEXT)}: 1}</text>`);
});

test("the profiler's table and trace", async () => {
  const profile = profiler();
  const ctx = await open({ plugins: [profile] });
  const span = { op: TEXT, thread: TEXT, start: 1, end: 2 };
  await ctx.register(defineDevice({ name: 'TIMED:0', ...arrays, open: (host) => host.recordSpan(span) }));
  expectInert(profile.table());
  const path = join(project({}), 'trace.json');
  await profile.writeTrace(path);
  expect(JSON.parse(readFileSync(path, 'utf8')).traceEvents.at(-1).name).toBe(TEXT);
});

test('names that go into generated code as they are must be identifiers', async () => {
  const ctx = await open();
  const setup = (host: any) => host.registerOp({ ...label, name: TEXT });
  for (const refused of [
    () => ctx.use({ name: 'p', apiVersion: 1, setup }),
    async () => ctx.register(defineDevice({ name: `${TEXT}:0`, ...arrays })),
  ])
    expectInert((await expectReject(refused(), 'INVALID_ARGUMENT')).message);
});

test("the conformance kit's report, and the code in it", async () => {
  const broken = () => defineDevice({ name: 'BAD:0', ...arrays, kernels: { Label: { run: refuse } } });
  const report = await checkDevice(broken, { context: { plugins }, only: ['op/Label', 'op/Neg'], skip: { Neg: TEXT } });
  expectInert(formatReport(report));
  const given: unknown[] = [];
  const execute = (_op: string, _inputs: unknown, attrs: unknown) => (given.push(attrs), []);
  const ctx = { tensor() {}, sync() {}, execute, device: (_name: string, fn: () => unknown) => fn() };
  await new Function('ctx', `return (async () => {${report.failures[0].code}\n})()`)(ctx);
  expect(given).toEqual([{ text: TEXT }]);
});

test("the command's errors and scaffolds", async () => {
  const argument = TEXT.replace('\0', '');
  const folder = project({ 'tensoryard.config.mjs': `throw new Error(${JSON.stringify(TEXT)});` });
  const runs = [
    ['devices'],
    ['new', argument],
    ['new', 'made', '--name', argument],
    ['new', 'made', '--type', argument],
  ];
  for (const { status, stderr } of await Promise.all(runs.map((args) => node(folder, CLI, ...args)))) {
    expect(status).toBe(2);
    expectInert(stderr);
  }
  expect(existsSync(join(folder, 'made'))).toBe(false);
});
