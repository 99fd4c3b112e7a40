// One tensor in NumPy's .npy format.
import {
  checkLiteralSize,
  checkOptions,
  invalid,
  option,
  show,
  sizeOf,
  StatusError,
  type Context,
  type DeviceRef,
  type NumericData,
  type Tensor,
  type Variable,
  type WaitOptions,
} from '../../sdk/index.js';
import { eachRun } from './blocks.js';
import { convert, loadsAs, type DtypeOptions } from './convert.js';
import { elementOf, encode, NPY_BFLOAT16, type ByteOrder, type Element } from './elements.js';
import { damaged } from './file-errors.js';
import { checkTarget, reading, writing, type OpenFile, type Path } from './files.js';
import { assemble, checkOwnValue, layoutOf, snapshot } from './layout.js';
import { readNpyData, reverseAxes } from './npy-data.js';
import { encodeNpyHeader, readNpyHeader, widthOf, type NpyArray } from './npy-header.js';
import { isZip, listArrays } from './npz.js';

export interface SaveNpyOptions extends WaitOptions {
  /** Default: `little`. */
  readonly byteOrder?: ByteOrder;
  /** Stores the first axis fastest. Default: false. */
  readonly fortranOrder?: boolean;
  /** Default: 1, which every reader takes. */
  readonly version?: 1 | 2 | 3;
}

export interface LoadNpyOptions extends WaitOptions, DtypeOptions {
  /** Default: that of the scope. */
  readonly device?: DeviceRef;
  /** Which array, in a file that `np.save` wrote several to. Default: 0, the first. */
  readonly index?: number;
}

const SAVE_OPTIONS = {
  byteOrder: option.oneOf('little', 'big'),
  fortranOrder: option.boolean,
  version: option.oneOf(1, 2, 3),
  signal: option.signal,
};

/** Saves the value as it is at this call. The path holds its old file until the new one is whole. */
export async function saveNpy(
  ctx: Context,
  path: Path,
  value: Tensor | Variable,
  options?: SaveNpyOptions,
): Promise<void> {
  const where = 'saveNpy';
  checkTarget(where, ctx, path);
  checkOwnValue(where, ctx, 'the value', value);
  checkOptions(where, options, SAVE_OPTIONS);
  const { byteOrder = 'little', fortranOrder = false, version = 1, signal } = options ?? {};
  const element = elementOf(value.dtype, `${where}: the value`);
  if (element.npy === NPY_BFLOAT16 && byteOrder === 'big')
    throw invalid(`${where}: NumPy reads no big-endian bfloat16. Leave out byteOrder, or cast the value to float32.`);
  const { replicas } = layoutOf(ctx, value.device);
  if (replicas > 1) {
    throw invalid(
      `${where}: the value has ${replicas} parts, but a .npy file holds one. Gather it, or use saveTensors.`,
    );
  }
  using tensor = snapshot(value)[0];
  const { dtype, shape } = tensor;
  await writing(where, ctx, path, signal, async (write) => {
    await write(encodeNpyHeader({ element, byteOrder, fortranOrder, shape }, version));
    if (!fortranOrder) return eachRun(tensor, signal, (data) => write(encode(data, byteOrder)));
    const data = (await tensor.data({ signal, bits: true })) as NumericData;
    await write(encode(reverseAxes(dtype, shape, data), byteOrder));
  });
}

/** The file's array, in row-major order whatever the file's. */
export async function loadNpy(ctx: Context, path: Path, options?: LoadNpyOptions): Promise<Tensor> {
  const where = 'loadNpy';
  checkTarget(where, ctx, path);
  checkOptions(where, options, {
    device: option.device,
    index: option.integer(0, Number.MAX_SAFE_INTEGER),
    keepDtypes: option.boolean,
    signal: option.signal,
  });
  const layout = layoutOf(ctx, options?.device);
  return reading(where, ctx, path, options?.signal, async (file) => {
    if (isZip(Buffer.from(await file.read(0, Math.min(file.size, 8))).toString('latin1'))) {
      const names = [...(await listArrays(file)).keys()];
      throw invalid(`it is a .npz archive of the arrays ${show(names)}. Read it with loadTensors.`);
    }
    const array = await findArray(file, options?.index ?? 0);
    const spec = { dtype: loadsAs(array.element, options), shape: array.shape };
    checkLiteralSize(spec, 'its array');
    const data = convert(await readNpyData(file, array), array.element.dtype, spec.dtype, 'its array');
    return assemble(ctx, layout, [{ ...spec, data }]);
  });
}

/** The header of the file's array number `index`, with its range in the whole file. */
async function findArray(file: OpenFile, index: number): Promise<NpyArray & { readonly element: Element }> {
  for (let start = 0, count = 1; ; count++) {
    const rest: OpenFile = { size: file.size - start, read: (offset, length) => file.read(start + offset, length) };
    const array = await readNpyHeader(rest);
    const { element, descr, shape, offset } = array;
    if (count > index && element) return { ...array, element, offset: start + offset, end: start + array.end };
    const width = count > index ? undefined : widthOf(descr);
    if (width === undefined) {
      const which = start === 0 && index === 0 ? 'it' : `its array ${count - 1}`;
      const verb = count > index ? 'loaded' : 'skipped';
      const message = `${which} has the dtype ${show(descr)}, which cannot be ${verb}. Save it as floats, integers or bools.`;
      throw new StatusError('UNIMPLEMENTED', message);
    }
    start += offset + sizeOf(shape) * width;
    if (start > file.size) throw damaged(`it is truncated within its array ${count - 1}`);
    if (start === file.size)
      throw new StatusError('OUT_OF_RANGE', `it has no array ${index}. Give an index from 0 to ${count - 1}.`);
  }
}
