// Saving tensors and variables as safetensors.
import {
  checkLiteralSize,
  checkNameLength,
  checkOptions,
  invalid,
  option,
  sameShape,
  show,
  type Context,
  type NumericData,
  type Tensor,
  type Variable,
  type WaitOptions,
} from '../../sdk/index.js';
import { eachRun } from './blocks.js';
import { elementOf, encode, type Element } from './elements.js';
import { checkTarget, writing, type Path } from './files.js';
import { snapshot } from './layout.js';
import { namedValues, type Named } from './names.js';
import { PART_COUNTS, partName } from './parts.js';
import { encodeHeader, METADATA, STRINGS } from './safetensors.js';

export interface SaveOptions extends WaitOptions {
  /** Text to keep in the header, such as the number of the step. `describeCheckpoint` reads it. */
  readonly metadata?: Readonly<Record<string, string>>;
}

interface Saved {
  readonly name: string;
  readonly element: Element;
  readonly parts: readonly Tensor[];
}

const WHERE = 'saveTensors';

/**
 * Saves the values as they are at this call: they may be assigned or disposed at once. The path holds its old file
 * until the new one is whole. A nested value is named by its keys, as in `layers/0/bias`.
 */
export async function saveTensors(
  ctx: Context,
  path: Path,
  values: Named<Tensor | Variable>,
  options?: SaveOptions,
): Promise<void> {
  checkTarget(WHERE, ctx, path);
  const named = namedValues(WHERE, ctx, values);
  checkOptions(WHERE, options, { metadata: STRINGS, signal: option.signal });
  const metadata = { ...options?.metadata };
  if (Object.hasOwn(metadata, PART_COUNTS))
    throw invalid(`${WHERE}: the metadata key ${PART_COUNTS} is reserved. Use another.`);
  for (const key of Object.keys(metadata)) checkNameLength(`${WHERE}: the metadata key`, key);
  for (const text of [...named.keys(), ...Object.entries(metadata).flat()]) {
    if (/\p{Surrogate}/u.test(text))
      throw invalid(`${WHERE}: ${show(text)} has half a surrogate pair. Give valid Unicode.`);
  }
  const saved: Saved[] = [];
  try {
    for (const [name, value] of named) {
      saved.push({ name, element: elementOf(value.dtype, `${WHERE}: ${show(name)}`), parts: snapshot(value) });
      for (const part of saved.at(-1)!.parts)
        if (part.layout === undefined) checkLiteralSize(part, `${WHERE}: ${show(name)}, to be loaded,`);
    }
    checkNames(saved);
    await writing(WHERE, ctx, path, options?.signal, (write) => writeAll(saved, metadata, write, options?.signal));
  } finally {
    for (const { parts } of saved) for (const part of parts) part.dispose();
  }
}

function checkNames(saved: readonly Saved[]): void {
  const taken = new Set([METADATA]);
  for (const name of saved.flatMap(({ name, parts }) => parts.map((_, k) => partName(name, k)))) {
    checkNameLength(`${WHERE}: the name`, name);
    if (taken.has(name)) {
      const owner = name === METADATA ? 'the format' : 'a part of a parallel tensor';
      throw invalid(`${WHERE}: the name ${show(name)} is reserved for ${owner}. Use another.`);
    }
    taken.add(name);
  }
}

/** At most two parts are in host memory at a time. */
async function writeAll(
  saved: readonly Saved[],
  metadata: Readonly<Record<string, string>>,
  write: (bytes: Uint8Array) => Promise<void>,
  signal: AbortSignal | undefined,
): Promise<void> {
  const bytesOf = async (part: Tensor): Promise<Uint8Array> =>
    encode((await part.data({ signal, bits: true })) as NumericData, 'little');
  const areEqual = async ([first, ...others]: readonly Tensor[]): Promise<boolean> => {
    if (!others.every(({ shape }) => sameShape(shape, first.shape))) return false;
    let bytes: Uint8Array | undefined;
    for (const other of others)
      if (Buffer.compare((bytes ??= await bytesOf(first)), await bytesOf(other))) return false;
    return true;
  };

  const counts: [string, number][] = [];
  const entries = [];
  // Widest first, so that every tensor is aligned to its element.
  for (const { name, element, parts } of saved.toSorted((a, b) => b.element.width - a.element.width)) {
    const kept = (await areEqual(parts)) ? [parts[0]] : parts;
    if (kept.length > 1) counts.push([name, kept.length]);
    entries.push(...kept.map((part, k) => ({ name: partName(name, k), element, shape: part.shape, part })));
  }
  const layout = counts.length > 0 && { [PART_COUNTS]: JSON.stringify(Object.fromEntries(counts)) };
  await write(encodeHeader(entries, { ...metadata, ...layout }));
  for (const { part } of entries) await eachRun(part, signal, (data) => write(encode(data, 'little')));
}
