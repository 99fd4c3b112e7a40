// Runs a model on ONNX Runtime itself, for its answers.
import { InferenceSession, Tensor } from 'onnxruntime-node';
import { decodeData, encodeData } from 'tensoryard';
import { mapValues, type Values } from './models.js';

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
