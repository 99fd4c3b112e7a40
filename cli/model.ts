// A model's file of either format, as `tensoryard run` and `tensoryard check --model` use it.
import type { Context, Tensor } from '../index.js';
import { withOpenFile } from '../plugins/checkpoint/index.js';
import { loadGraph, type GraphInputInfo } from '../plugins/graphdef/index.js';
import { formatOf } from '../plugins/importer/index.js';
import { loadOnnx } from '../plugins/onnx/index.js';

export interface Model {
  readonly inputs: readonly GraphInputInfo[];
  readonly outputs: readonly string[];
  /** A name as a user gives it, in the form that `inputs` has. */
  fullName(name: string): string;
  run(feeds: Readonly<Record<string, Tensor>>, fetches: readonly string[]): Tensor[];
}

/** By the file's extension, or else its first bytes. A file that cannot be read is left to the loader to report. */
async function isOnnx(ctx: Context, path: string): Promise<boolean> {
  if (/\.onnx$/i.test(path)) return true;
  const start = withOpenFile('run', ctx, path, undefined, (file) => file.read(0, Math.min(file.size, 16)));
  return start.then(
    (bytes) => formatOf(bytes)?.format === 'an ONNX model',
    () => false,
  );
}

/** @param devices What becomes of the `device` fields of a GraphDef's nodes. */
export async function openModel(ctx: Context, path: string, devices: 'keep' | 'clear'): Promise<Model> {
  if (await isOnnx(ctx, path)) {
    const model = await loadOnnx(ctx, path);
    const run: Model['run'] = (feeds, fetches) => {
      const results = model.run(feeds, fetches);
      return fetches.map((name) => results[name]);
    };
    return { inputs: model.inputs, outputs: model.outputs, fullName: (name) => name, run };
  }
  const graph = await loadGraph(ctx, path, { devices });
  const fullName = (name: string): string => (/:\d+$/.test(name) ? name : `${name}:0`);
  return { inputs: graph.inputs, outputs: graph.outputs, fullName, run: (feeds, fetches) => graph.run(feeds, fetches) };
}
