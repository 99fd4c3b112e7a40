// Imported models on the ONNX Runtime device, and exported again.
import { createContext, type Context, type Tensor } from 'tensoryard';
import { exportOnnx, loadOnnx, onnxruntimeDevice } from 'tensoryard/plugins/onnx';
import { afterAll, afterEach, beforeAll, describe, expect, test } from 'vitest';
import { expectNoLeaks, full } from '../support/core.js';
import { expectResults, mapValues, tensorOf, type Values } from './models.js';
import { runOnOrt } from './ort.js';
import { RECORDED_MODELS, recordedModel } from './recorded.js';

let ctx: Context;
beforeAll(async () => {
  // An op that had to leave the device would fail.
  ctx = await createContext({ threads: 1, fallback: false });
  await ctx.register(onnxruntimeDevice({ threads: 1 }));
});
afterEach(() => expectNoLeaks(ctx));
afterAll(() => ctx.close());

const feedsOf = (inputs: Record<string, Values>) => mapValues(inputs, (each) => tensorOf(ctx, each));

describe.each(RECORDED_MODELS)('%s', (name) => {
  const { path, runs } = recordedModel(name);

  test('runs on the device, with no fallback', async () => {
    using model = await loadOnnx(ctx, path);
    for (const { inputs, outputs } of runs)
      await ctx.tidy(async () => {
        const results = ctx.device('ORT:0', () => model.run(feedsOf(inputs)));
        expect(results[model.outputs[0]].device).toBe(full('ORT:0'));
        await expectResults(results, outputs);
      });
    using traced = ctx.fn((feeds: Record<string, Tensor>) => model.run(feeds));
    await ctx.tidy(async () => {
      const feeds = ctx.device('ORT:0', () => feedsOf(runs[0].inputs));
      await expectResults(
        ctx.device('ORT:0', () => traced(feeds)),
        runs[0].outputs,
      );
      const { pieces } = ctx.device('ORT:0', () => traced.graph(feeds));
      expect(pieces.flatMap((piece) => ('graph' in piece && piece.declined) || [])).toEqual([]);
      // Only a loop or a branch cuts a model into several sessions.
      if (!name.includes('newton')) expect(pieces).toHaveLength(1);
    });
  });

  test('is exported again, for the engine and for loadOnnx', async () => {
    const { inputs, outputs } = runs[0];
    using model = await loadOnnx(ctx, path);
    const f = (...args: Tensor[]) => model.run(Object.fromEntries(Object.keys(inputs).map((key, i) => [key, args[i]])));
    const bytes = await exportOnnx(ctx, f, { inputs });
    const fromEngine = await runOnOrt(bytes, inputs);
    using again = await loadOnnx(ctx, bytes);
    await ctx.tidy(() => expectResults(feedsOf(fromEngine), outputs));
    await ctx.tidy(() => expectResults(again.run(feedsOf(inputs)), outputs));
  });
});
