// Runs a model on ONNX Runtime itself, for its answers.
import { expectNoLeaks } from '../support/core.js';
import { InferenceSession, Tensor } from 'onnxruntime-node';
import { decodeData, encodeData, type Context } from 'tensoryard';
import { loadOnnx } from 'tensoryard/plugins/onnx';
import { expectResults, mapValues, model, tensorOf, type ModelParts, type Values } from './models.js';

export async function runOnOrt(
  model: string | Uint8Array,
  feeds: Record<string, Values>,
): Promise<Record<string, Values>> {
  const session = await InferenceSession.create(model as string, {
    graphOptimizationLevel: 'disabled',
    intraOpNumThreads: 1,
    logSeverityLevel: 4,
  });
  try {
    const results = await session.run(
      mapValues(feeds, ({ dtype, data, shape }) => new Tensor(dtype, encodeData(dtype, data) as any, shape)),
    );
    return mapValues(results, ({ type, dims, data }) => {
      const bits =
        type === 'float16' ? new Uint16Array((data as any).buffer, (data as any).byteOffset, data.length) : data;
      return { dtype: type, shape: dims, data: decodeData(type as any, bits as any) };
    });
  } finally {
    await session.release();
  }
}

/**
 * Runs a model compiled and op by op, and expects ONNX Runtime's results and no leak. Its inputs' types are those of the feeds.
 * @returns The ops that a device got.
 */
export async function expectAsOrt(
  ctx: Context,
  parts: ModelParts,
  feeds: Record<string, Values>,
  tolerance = 1e-5,
): Promise<string[]> {
  const bytes = model({
    inputs: mapValues(feeds, ({ dtype, shape }) => ({ dtype, shape: shape.map(() => -1) })),
    ...parts,
  });
  const expected = await runOnOrt(bytes, feeds);
  const ops: string[] = [];
  for (const compile of [true, false]) {
    using loaded = await loadOnnx(ctx, bytes, { compile });
    const stop = ctx.observe(({ op }) => compile && ops.push(op));
    await ctx
      .tidy(() => expectResults(loaded.run(mapValues(feeds, (each) => tensorOf(ctx, each))), expected, tolerance))
      .finally(stop);
  }
  await expectNoLeaks(ctx);
  return ops;
}
