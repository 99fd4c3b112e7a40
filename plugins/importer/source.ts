// Gets a model's bytes, from a path or from its caller.
import { isUint8Array } from 'node:util/types';
import { option, type Context } from '../../sdk/index.js';
import { withOpenFile, type Path } from '../checkpoint/index.js';
import { prefixed } from './errors.js';

export const CONTEXT = option.rule(
  'the context first',
  (value) => typeof (value as Partial<Context>)?.fn === 'function',
);
export const SOURCE = option.rule(
  "a path, a URL or a Uint8Array with the file's bytes",
  (value) => isUint8Array(value) || value instanceof URL || (typeof value === 'string' && value !== ''),
);

/**
 * Gives `load` bytes that it may keep. Every failure is a StatusError that names the source.
 * @param checkSize Comes before anything is read.
 */
export async function loadFrom<Model>(
  where: string,
  ctx: Context,
  source: Path | Uint8Array,
  signal: AbortSignal | undefined,
  checkSize: (bytes: number) => void,
  load: (bytes: Uint8Array) => Promise<Model>,
): Promise<Model> {
  if (!isUint8Array(source)) {
    return withOpenFile(where, ctx, source, signal, async (file) => {
      checkSize(file.size);
      return load(await file.read(0, file.size));
    });
  }
  try {
    checkSize(source.length);
    // Weights are read from the bytes for each new device, and the caller may reuse its buffer before then.
    return await load(new Uint8Array(source));
  } catch (cause) {
    throw prefixed(`${where}: the data`, cause);
  }
}
