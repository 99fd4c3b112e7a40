// One tensor in NumPy's .npy format.
import {
  allocate,
  checkLiteralSize,
  checkOptions,
  invalid,
  option,
  stridesOf,
  type Context,
  type DeviceRef,
  type DType,
  type NumericData,
  type Shape,
  type Tensor,
  type Variable,
  type WaitOptions,
} from '../../sdk/index.js';
import { decode, elementOf, encode, type ByteOrder } from './elements.js';
import { checkTarget, reading, writing, type Path } from './files.js';
import { assemble, checkOwnValue, layoutOf, snapshot } from './layout.js';
import { encodeNpyHeader, readNpyHeader } from './npy-header.js';

export interface SaveNpyOptions extends WaitOptions {
  /** Default: `little`. */
  readonly byteOrder?: ByteOrder;
  /** Stores the first axis fastest. Default: false. */
  readonly fortranOrder?: boolean;
  /** Default: 1, which every reader takes. */
  readonly version?: 1 | 2 | 3;
}

export interface LoadNpyOptions extends WaitOptions {
  /** Default: that of the scope. */
  readonly device?: DeviceRef;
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
  const { replicas } = layoutOf(ctx, value.device);
  if (replicas > 1) {
    throw invalid(
      `${where}: the value has ${replicas} parts, but a .npy file holds one. Gather it, or use saveTensors.`,
    );
  }
  using tensor = snapshot(value)[0];
  const { dtype, shape } = tensor;
  await writing(where, ctx, path, signal, async (write) => {
    const data = (await tensor.data({ signal })) as NumericData;
    await write(encodeNpyHeader({ element, byteOrder, fortranOrder, shape }, version));
    await write(encode(fortranOrder ? reverseAxes(dtype, shape, data) : data, byteOrder));
  });
}

/** The file's array, in row-major order whatever the file's. */
export async function loadNpy(ctx: Context, path: Path, options?: LoadNpyOptions): Promise<Tensor> {
  const where = 'loadNpy';
  checkTarget(where, ctx, path);
  checkOptions(where, options, { device: option.device, signal: option.signal });
  const layout = layoutOf(ctx, options?.device);
  return reading(where, ctx, path, options?.signal, async (file) => {
    const { element, byteOrder, fortranOrder, shape, offset } = await readNpyHeader(file);
    const { dtype } = element;
    checkLiteralSize({ dtype, shape }, 'its array');
    const stored = decode(await file.read(offset, file.size - offset), element, byteOrder, 'its array');
    const data = fortranOrder ? reverseAxes(dtype, shape.toReversed(), stored) : stored;
    return assemble(ctx, layout, [{ dtype, shape, data }]);
  });
}

/** The row-major elements of the transpose, which are the original's in Fortran order. */
function reverseAxes(dtype: DType, shape: Shape, data: NumericData): NumericData {
  if (shape.length < 2) return data;
  const result = allocate(dtype, data.length) as NumericData;
  const strides = stridesOf(shape);
  const position = shape.map(() => 0);
  for (let to = 0, from = 0; to < data.length; to++) {
    result[to] = data[from];
    for (let axis = 0; axis < shape.length; axis++) {
      from += strides[axis];
      if (++position[axis] < shape[axis]) break;
      from -= strides[axis] * shape[axis];
      position[axis] = 0;
    }
  }
  return result;
}
