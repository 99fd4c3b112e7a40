// The GPT example: against PyTorch, under each parallel scheme, and as a command.
import { execFile } from 'node:child_process';
import { mkdtempSync, readFileSync, rmSync, writeFileSync } from 'node:fs';
import { tmpdir } from 'node:os';
import { join } from 'node:path';
import { promisify } from 'node:util';
import { adamW, clipByGlobalNorm, createContext, grad, valueAndGrad } from 'tensoryard';
import { autocastDevice } from 'tensoryard/devices/autocast';
import { meshDevice } from 'tensoryard/devices/mesh';
import * as T from 'tensoryard/ops';
import { fakeDevice, record } from 'tensoryard/testing';
import 'tensoryard/testing/vitest';
import { afterAll, describe, expect, onTestFinished, test } from 'vitest';
import { layoutOf } from '../../examples/gpt/layouts.js';
import { blockOf, createDecoder, createWeights, lossOf } from '../../examples/gpt/model.js';
import { expectClose, openMesh } from '../mesh/support.js';
import { ROOT } from '../support/processes.js';

const {
  config,
  batch,
  losses: PYTORCH,
} = JSON.parse(readFileSync(new URL('../oracle/gpt-losses.json', import.meta.url), 'utf8'));

function weightsOn(ctx, lay, sizes = config) {
  let count = 0;
  return createWeights(sizes, (role, shape) => {
    const first = count++;
    const values = Float32Array.from(
      { length: shape.reduce((a, b) => a * b) },
      (_, i) => Math.sin((i + first) ** 2 * 0.7) * 0.2 + Number(role === 'scale'),
    );
    return ctx.tidy(() => ctx.variable(lay(ctx.tensor(values, { shape }), role)));
  });
}

function trainer(ctx, weights, lay, { device = null as any, sizes = config } = {}) {
  const optimizer = adamW(weights, { learningRate: 0.01, weightDecay: 0.1 });
  return (tokens, next, seed) => {
    const { value, grad } = valueAndGrad(() =>
      ctx.device(device, () => lossOf(weights, sizes, lay(tokens, 'batch'), lay(next, 'batch'), seed)),
    )(weights);
    optimizer.apply(clipByGlobalNorm(grad, 1));
    return value;
  };
}

function train(ctx, lay: any = (x) => x, options = {}) {
  const step = ctx.fn(trainer(ctx, weightsOn(ctx, lay), lay, options), { donate: true });
  const text = (number, shift) =>
    ctx.tensor(
      Array.from({ length: batch }, (_, row) =>
        Int32Array.from(
          { length: config.context },
          (_, i) => (number + row * 5 + (i + shift) * (1 + (row % 2))) % config.vocabulary,
        ),
      ),
    );
  return PYTORCH.map((_, number) =>
    ctx.tidy(() => step(text(number, 0), text(number, 1), ctx.tensor(Int32Array.of(number, 0))).dataSync()[0]),
  );
}

const layOn = (mesh, fsdp) => (x, role) => mesh.distribute(x, layoutOf(role, { fsdp }));

test("the loss follows PyTorch's, and still falls under autocast", async () => {
  await using ctx = await createContext();
  train(ctx).forEach((loss, i) => expect(Math.abs(loss - PYTORCH[i])).toBeLessThan(1e-3));
  for (const dtype of ['bfloat16', 'float16'] as const) {
    const losses = train(ctx, undefined, {
      device: await ctx.register(autocastDevice({ name: `${dtype.toUpperCase()}:0`, dtype })),
    });
    expect(losses[0]).not.toBe(PYTORCH[0]);
    expect(losses.at(-1)).toBeLessThan(0.6 * losses[0]);
  }
});

test.each([
  ['data', { data: 3, model: 1 }, false],
  ['tensor', { data: 1, model: 3 }, false],
  ['fully sharded', { data: 4, model: 1 }, true],
  ['mixed', { data: 2, model: 2 }, true],
])('%s parallelism follows one device, dropout included', async (_, axes, fsdp) => {
  const { ctx, mesh } = await openMesh(axes);
  onTestFinished(() => ctx.close());
  const options = { sizes: { ...config, dropout: 0.1 } };
  const want = train(ctx, undefined, options);
  train(ctx, layOn(mesh, fsdp), options).forEach((loss, i) => expect(Math.abs(loss - want[i])).toBeLessThan(1e-4));
});

test('a tensor-parallel block makes two all-reduces forward and two backward', async () => {
  const { ctx, mesh } = await openMesh({ data: 1, model: 2 });
  onTestFinished(() => ctx.close());
  const [block] = weightsOn(ctx, layOn(mesh, false)).blocks;
  const x = mesh.distribute(T.randomNormal(ctx, [2, 5, config.width], { seed: 1 }));
  const forward = (x) =>
    T.sum(T.square(blockOf(x, block, config.heads, (q, k, v) => T.attention(q, k, v, { causal: true }))));
  for (const trace of [(f) => f, (f) => ctx.fn(f)]) {
    expect(record(ctx, () => trace(forward)(x))).toCommunicate({ kinds: ['allReduce'], axes: ['model'], maxCount: 2 });
    expect(record(ctx, () => trace((x) => grad(([x]: any) => forward(x))([x, block]))(x))).toCommunicate({
      kinds: ['allReduce'],
      maxCount: 4,
    });
  }
});

test('fully sharded, each of four devices keeps under 35% of the weights and their state', async () => {
  const { ctx, mesh } = await openMesh({ data: 4, model: 1 });
  onTestFinished(() => ctx.close());
  const held = () => Object.values(ctx.memory().devices).map(({ bytes }) => bytes);
  train(ctx, layOn(mesh, true));
  const each = held();
  train(ctx);
  expect(Math.max(...each) / (held()[0] - each[0])).toBeLessThan(0.35);
});

test('the cached decoder gives the logits of the whole text, from one trace', async () => {
  await using ctx = await createContext();
  const weights = weightsOn(ctx, (x) => x);
  const [decode, text] = [createDecoder(ctx, weights, config), Int32Array.of(3, 1, 4, 1, 5, 9)];
  const int = (n) => ctx.tensor(n, { dtype: 'int32' });
  const logits = T.stack([...text.slice(0, -1)].map((token, position) => decode(int(token), int(position))));
  const want = lossOf(weights, config, int([text.slice(0, -1)]), int([text.slice(1)]), undefined);
  expectClose(T.mean(T.sparseSoftmaxCrossEntropy(logits, text.slice(1))).dataSync() as any, want.dataSync() as any);
  expect(decode.traces).toBe(1);
});

test('a step of a billion weights is planned on 64 devices that hold no values', async () => {
  await using ctx = await createContext();
  const properties = { memoryBytes: 80e9 };
  const devices = await Promise.all(
    Array.from({ length: 64 }, (_, k) => ctx.register(fakeDevice({ name: `PLAN:${k}`, values: false, properties }))),
  );
  const mesh = await ctx.register(meshDevice({ axes: { data: 8, model: 8 }, devices }));
  const sizes = { vocabulary: 256, context: 128, width: 6656, heads: 64, layers: 2, dropout: 0 };
  const lay = layOn(mesh, true);
  let count = 0;
  const weights = createWeights(sizes, (role, shape) => {
    count += shape.reduce((a, b) => a * b);
    return ctx.tidy(() => ctx.variable(lay(() => T.randomNormal(ctx, shape, { seed: 1 }), role)));
  });
  const tokens = T.zeros(ctx, [64, sizes.context], 'int32');
  ctx.tidy(() => trainer(ctx, weights, lay, { sizes })(tokens, tokens, undefined));
  const { devices: memory } = ctx.memory({ detail: true });
  expect(count).toBeGreaterThan(1e9);
  for (const { name } of devices) {
    expect(memory[name].peakBytes).toBeGreaterThan((count * 12) / 64);
    // Activations included, a device needs less than the weights alone take.
    expect(memory[name].peakBytes).toBeLessThan(count * 4);
    expect(mesh.traffic()[name]).toBeGreaterThan(count / 64);
  }
});

describe('the command', () => {
  const folder = mkdtempSync(join(tmpdir(), 'gpt-'));
  afterAll(() => rmSync(folder, { recursive: true }));
  const run = async (...args) =>
    (await promisify(execFile)(process.execPath, [join(ROOT, 'examples/gpt/index.js'), ...args], { cwd: folder }))
      .stdout;

  test('a resumed run equals an unbroken one, and resumes on another mesh', async () => {
    const unbroken = await run('--steps', '4', '--checkpoint', 'a.safetensors');
    await run('--steps', '2', '--checkpoint', 'b.safetensors');
    const resumed = await run('--steps', '4', '--checkpoint', 'b.safetensors');
    expect(readFileSync(join(folder, 'b.safetensors')).equals(readFileSync(join(folder, 'a.safetensors')))).toBe(true);
    expect(resumed.slice(-330)).toBe(unbroken.slice(-330));
    expect(
      await run(
        '--steps',
        '5',
        '--checkpoint',
        'b.safetensors',
        '--mesh',
        'data=2,model=2',
        '--fsdp',
        '--dtype',
        'bfloat16',
      ),
    ).toMatch(/Resuming from step 4[^]*step 5\/5 {2}loss \d[^]*traced 1 time/);
  });

  test('says what is wrong with its input', async () => {
    writeFileSync(join(folder, 'short.txt'), 'Too short.');
    await expect(run('short.txt')).rejects.toThrow(/The text has 10 characters/);
    await expect(run('--mesh', 'rows=2')).rejects.toThrow(/Give sizes such as data=2,model=2/);
    await expect(run('--mesh', 'data=2', '--devices', '3')).rejects.toThrow(/3 devices were given/);
  });
});
