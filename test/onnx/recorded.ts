// The models that PyTorch exported, each with ONNX Runtime's answers at two shapes.
import { readdirSync, readFileSync } from 'node:fs';
import { join } from 'node:path';
import { mapValues, values, type Values } from './models.js';

const FOLDER = join(import.meta.dirname, '../oracle/onnx');

export const RECORDED_MODELS = readdirSync(FOLDER).flatMap((file) => /^(.*)\.onnx$/.exec(file)?.[1] ?? []);

export function recordedModel(name: string): {
  path: string;
  runs: Record<'inputs' | 'outputs', Record<string, Values>>[];
} {
  const decode = (tensors: Record<string, Values>) =>
    mapValues(tensors, ({ dtype, shape, data }) => values(dtype, shape, data));
  const runs = JSON.parse(readFileSync(join(FOLDER, `${name}.json`), 'utf8'));
  return {
    path: join(FOLDER, `${name}.onnx`),
    runs: runs.map(({ inputs, outputs }: any) => ({ inputs: decode(inputs), outputs: decode(outputs) })),
  };
}
