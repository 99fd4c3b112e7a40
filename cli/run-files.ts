// The files of tensors that `tensoryard run` reads and writes.
import { mkdir } from 'node:fs/promises';
import {
  invalid,
  isFloat,
  isInteger,
  show,
  StatusError,
  statusOf,
  type Context,
  type DType,
  type Tensor,
  type ValueType,
} from '../index.js';
import { describeCheckpoint, loadNpy, loadTensors, withOpenFile } from '../plugins/checkpoint/index.js';
import type { Model } from './model.js';

const MAX_STEM_LENGTH = 200;

const FLAG = /^(?:([^=]*)=)?(.*?(?:\.(?:npz|safetensors|json)(?=#)|$))(?:#(.*))?$/is;

/** Where an input's values are: in a .npy file, or under `key` in a file of named tensors. */
interface Source {
  readonly name: string;
  readonly path: string;
  readonly key?: string;
}

/** The feeds by name, on CPU:0. */
export async function readInputs(
  ctx: Context,
  graph: Model,
  flags: readonly string[] = [],
): Promise<[string, Tensor][]> {
  const feeds = new Map<string, Tensor>();
  const device = 'CPU:0';
  for (const flag of flags) {
    for (const { name, path, key } of await sourcesOf(ctx, graph, flag)) {
      if (feeds.has(name)) throw invalid(`--input gives ${show(name)} twice. Give it once.`);
      const tensor =
        key === undefined
          ? await loadNpy(ctx, path, { device })
          : (await loadTensors(ctx, path, { device, names: [key] }))[key];
      feeds.set(name, await convert(path, tensor, graph.inputs.find((input) => input.name === name)?.dtype as DType));
    }
  }
  return [...feeds];
}

/** A flag is `name=file#key`, and the name and the key may be left out where they are evident. */
async function sourcesOf(ctx: Context, model: Model, flag: string): Promise<Source[]> {
  const { inputs } = model;
  const required = inputs.filter(({ optional }) => !optional).map(({ name }) => name);
  const [, given, path = '', key]: (string | undefined)[] = FLAG.exec(flag)!;
  const unclear = (): Error =>
    invalid(`--input is ${show(flag)}. Give name=file.npy; the graph's inputs are ${show(required)}.`);
  if (given === '' || path === '') throw unclear();
  const name = given === undefined ? (required.length === 1 ? required[0] : undefined) : model.fullName(given);
  if (key !== undefined || (await isNpy(ctx, path))) {
    if (name === undefined) throw unclear();
    return [{ name, path, key }];
  }
  const keys = Object.keys((await describeCheckpoint(ctx, path)).tensors);
  const wanted = given === undefined ? inputs.map(({ name }) => name) : [name];
  const named = keys
    .map((key) => ({ name: model.fullName(key), path, key }))
    .filter(({ name }) => wanted.includes(name));
  if (named.length > 0) return named;
  if (name !== undefined && keys.length === 1) return [{ name, path, key: keys[0] }];
  throw invalid(
    `${path} holds ${show(keys)}, and none is named after ${show(wanted)}. Choose one with --input name=${path}#key.`,
  );
}

/** By the file's extension, or else its magic number. */
async function isNpy(ctx: Context, path: string): Promise<boolean> {
  if (/\.npy$/i.test(path)) return true;
  const start = await withOpenFile('--input', ctx, path, undefined, (file) => file.read(0, Math.min(file.size, 6)));
  return Buffer.from(start).toString('latin1') === '\x93NUMPY';
}

/** NumPy makes float64 and int64 unless it is told otherwise. Floats are never turned into integers. */
async function convert(path: string, tensor: Tensor, dtype: DType): Promise<Tensor> {
  const fits = isFloat(dtype) ? tensor.dtype !== 'bool' : isInteger(dtype) && isInteger(tensor.dtype);
  if (tensor.dtype === dtype || !fits) return tensor;
  using stored = tensor;
  const data = await stored.data();
  try {
    return stored.context.tensor(data, { dtype: dtype as ValueType, shape: stored.shape, device: 'CPU:0' });
  } catch (cause) {
    throw invalid(`${path} does not convert to ${dtype}: ${statusOf(cause).message}`);
  }
}

export async function makeFolder(path: string): Promise<void> {
  try {
    await mkdir(path, { recursive: true });
  } catch (cause) {
    const message = `--out: ${statusOf(cause).message}. Give a folder that can be written to.`;
    throw new StatusError('FAILED_PRECONDITION', message, { cause });
  }
}

/** For each fetch, a file name that stays inside its folder, is valid on every system, and is unique ignoring case. */
export function fileNamesOf(fetches: readonly string[]): string[] {
  const taken = new Set<string>();
  return fetches.map((fetch) => {
    const stem = fetch
      .replace(/:0$/, '')
      .replace(/[^\w-]|^-/g, '_')
      .replace(/^(con|prn|aux|nul|com\d|lpt\d)$/i, '_$1')
      .slice(0, MAX_STEM_LENGTH);
    let name = stem;
    for (let copy = 2; taken.has(name.toLowerCase()); copy++) name = `${stem}-${copy}`;
    taken.add(name.toLowerCase());
    return `${name}.npy`;
  });
}
