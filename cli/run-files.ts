// The .npy files that `tensoryard run` reads and writes.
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
import { loadNpy } from '../plugins/checkpoint/index.js';
import type { LoadedGraph } from '../plugins/graphdef/index.js';

const MAX_STEM_LENGTH = 200;

/** The feeds by name, on the host. */
export async function readInputs(
  ctx: Context,
  { inputs }: LoadedGraph,
  flags: readonly string[] = [],
): Promise<[string, Tensor][]> {
  const required = inputs.filter(({ optional }) => !optional).map(({ name }) => name);
  const feeds = new Map<string, Tensor>();
  for (const flag of flags) {
    const [, given = required.length === 1 ? required[0] : '', path] = /^(?:([^=]*)=)?(.*)$/s.exec(flag)!;
    if (given === '' || path === '')
      throw invalid(`--input is ${show(flag)}. Give name=file.npy; the graph's inputs are ${show(required)}.`);
    const name = given.includes(':') ? given : `${given}:0`;
    if (feeds.has(name)) throw invalid(`--input gives ${show(name)} twice. Give it once.`);
    const tensor = await loadNpy(ctx, path, { device: 'CPU:0' });
    feeds.set(name, await convert(path, tensor, inputs.find((input) => input.name === name)?.dtype as DType));
  }
  return [...feeds];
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

/** For each fetch, a name that stays inside its folder, that every system allows, and that no other has in any case. */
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
