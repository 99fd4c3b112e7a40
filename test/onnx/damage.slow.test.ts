// Whatever is done to a file, it loads and runs, or gives a StatusError. Nothing crashes, hangs or leaks.
import { readFileSync } from 'node:fs';
import { SEED, SOAK } from '../support/soak.js';
import { StatusError } from 'tensoryard';
import { loadOnnx } from 'tensoryard/plugins/onnx';
import { expect, test } from 'vitest';
import { expectReject, open, seededRandom } from '../support/core.js';
import { mapValues, model, node, tensorOf } from './models.js';
import { recordedModel } from './recorded.js';

test.each([
  ['newton-script', 300],
  ['lstm-script', 60],
  ['resnext-dynamo', 20],
  ['llama-dynamo', 20],
])('mutations of %s', async (name, count) => {
  const ctx = await open({ threads: 1, timeoutMs: 1000, memoryLimit: 1 << 28 });
  const { path, runs } = recordedModel(name);
  const [original, random] = [readFileSync(path), seededRandom(SEED)];
  // The nodes come before the weights, and changing a weight tries nothing. Small bytes are mostly lengths, tags and attributes.
  const places = [...original.keys()].filter((i) => i < 12_000 && original[i] < 32);
  const outcomes = new Set<string>();
  for (let round = 0; round < count * SOAK; round++) {
    const bytes = Buffer.from(original);
    for (let changes = 1 + (round % 2); changes > 0; changes--) {
      const at =
        round % 3 > 0
          ? places[Math.floor(random() * places.length)]
          : Math.floor(random() * Math.min(12_000, bytes.length));
      bytes[at] = random() < 0.6 ? Math.floor(random() * 8) : Math.floor(random() * 256);
    }
    try {
      using loaded = await loadOnnx(ctx, bytes, { compile: round % 4 > 0 });
      await ctx.tidy(() =>
        Promise.all(
          Object.values(loaded.run(mapValues(runs[0].inputs, (each) => tensorOf(ctx, each)))).map((y) => y.data()),
        ),
      );
      outcomes.add('ran');
    } catch (error) {
      expect(error, `round ${round}`).toBeInstanceOf(StatusError);
      expect(['UNKNOWN', 'INTERNAL'], `round ${round}: ${String(error)}`).not.toContain((error as StatusError).code);
      outcomes.add((error as StatusError).code);
    }
    await ctx.sync().catch(() => undefined);
    expect(ctx.memory(), `round ${round}`).toMatchObject({ tensors: 0, bytes: 0 });
  }
  expect([...outcomes]).toEqual(expect.arrayContaining(['ran', 'DATA_LOSS']));
});

test('functions that multiply into billions of nodes are refused', async () => {
  const functions = Array.from({ length: 10 }, (_, level) => ({
    ...{
      name: `F${level}`,
      domain: 'local',
      input: ['v0'],
      output: ['v10'],
      opset_import: [{ domain: '', version: 21 }],
    },
    node: Array.from({ length: 10 }, (_, i) =>
      node(`v${i + 1} = ${level === 0 ? 'Neg' : `local.F${level - 1}`}(v${i})`),
    ),
  }));
  const bytes = model({ inputs: { x: 'float32' }, outputs: ['y'], nodes: ['y = local.F9(x)'], functions });
  await expectReject(loadOnnx(await open(), bytes), 'RESOURCE_EXHAUSTED', 'nodes');
});
