// Reads the weights that a model keeps in files beside it.
import { realpath } from 'node:fs/promises';
import { dirname, isAbsolute, relative, sep } from 'node:path';
import { fileURLToPath } from 'node:url';
import { bytesOf, formatSpec, invalid, show, StatusError, type Context } from '../../../sdk/index.js';
import { pathBeside, withOpenFile, type Path } from '../../checkpoint/index.js';
import { formatOf } from '../../importer/index.js';
import { damaged } from './parse.js';
import type { StoredTensor } from './stored-tensor.js';

const MAX_EXTERNAL_BYTES = 32 * 2 ** 30;
/** A Git LFS pointer or an error page is shorter. */
const MAX_STUB_BYTES = 1 << 20;

interface Range {
  readonly offset: number;
  readonly length: number;
  readonly tensors: StoredTensor[];
}

/** By file, and then by position, since tied weights share their bytes. */
function rangesOf(tensors: readonly StoredTensor[]): Map<string, Map<string, Range>> {
  const files = new Map<string, Map<string, Range>>();
  for (const tensor of tensors) {
    const {
      location = '',
      offset = '0',
      length: stated,
    } = Object.fromEntries(tensor.external!) as Record<string, string | undefined>;
    const length = bytesOf(tensor.spec);
    if (!/^\d{1,15}$/.test(offset) || (stated !== undefined && Number(stated) !== length))
      throw damaged(
        `tensor ${show(tensor.name)} is ${formatSpec(tensor.spec)}, with offset ${show(offset)} and length ${show(stated)}`,
      );
    const ranges = files.get(location) ?? new Map<string, Range>();
    const range = ranges.get(`${offset} ${length}`) ?? { offset: Number(offset), length, tensors: [] };
    range.tensors.push(tensor);
    files.set(location, ranges.set(`${offset} ${length}`, range));
  }
  return files;
}

const localPathOf = (path: Path): string | undefined =>
  /^file:/i.test(String(path))
    ? fileURLToPath(path)
    : /^[a-z][a-z\d+.-]*:\/\//i.test(String(path))
      ? undefined
      : String(path);

/** A download cache links both files into a store of its own, so the folder that the model really lies in counts too. */
async function isLinkedOutside(model: Path, data: Path): Promise<boolean> {
  const [modelPath, dataPath] = [localPathOf(model), localPathOf(data)];
  // Opening a file that is missing says so.
  const target = modelPath && dataPath && (await realpath(dataPath).catch(() => undefined));
  if (!target) return false;
  const folders = [await realpath(dirname(modelPath)), dirname(await realpath(modelPath))];
  return folders
    .map((folder) => relative(folder, target))
    .every((way) => way.split(sep)[0] === '..' || isAbsolute(way));
}

const totalOf = (ranges: Map<string, Range>): number =>
  [...ranges.values()].reduce((sum, { length }) => sum + length, 0);

/** Gives each tensor its `content`. @param model Undefined if the model came as bytes. */
export async function readExternalData(
  ctx: Context,
  model: Path | undefined,
  tensors: readonly StoredTensor[],
  signal: AbortSignal | undefined,
): Promise<void> {
  const files = rangesOf(tensors);
  const total = [...files.values()].reduce((sum, ranges) => sum + totalOf(ranges), 0);
  if (total > MAX_EXTERNAL_BYTES)
    throw new StatusError(
      'RESOURCE_EXHAUSTED',
      `its external data claims ${total} bytes, over the limit of 32 GiB. Split the model.`,
    );
  for (const [location, ranges] of files) {
    if (model === undefined)
      throw new StatusError(
        'FAILED_PRECONDITION',
        `its weights are in ${show(location)}. Give the model's path, with that file beside it.`,
      );
    const path = pathBeside(model, location);
    if (path === undefined || (await isLinkedOutside(model, path)))
      throw invalid(
        `its external data ${show(location)} is outside the model's folder. Put that file in the folder, or below it.`,
      );
    await withOpenFile('its external data', ctx, path, signal, async (file) => {
      const end = [...ranges.values()].reduce((last, { offset, length }) => Math.max(last, offset + length), 0);
      const other = file.size <= MAX_STUB_BYTES ? formatOf(await file.read(0, file.size)) : undefined;
      if (other?.format === 'a Git LFS pointer' || (other?.format === 'a web page' && end > file.size))
        throw invalid(`it is ${other.format}, not the weights. ${other.remedy}`);
      if (end > file.size) throw damaged(`it has ${file.size} bytes, but the weights end at byte ${end}`);
      if (totalOf(ranges) > file.size) throw damaged('the weights in it overlap');
      for (const { offset, length, tensors } of ranges.values()) {
        const content = await file.read(offset, length);
        for (const tensor of tensors) tensor.content = content;
      }
    });
  }
}
