// The values of a .npy array, in either order of its axes.
import { allocate, stridesOf, type DType, type NumericData, type Shape } from '../../sdk/index.js';
import { decode } from './elements.js';
import type { OpenFile } from './files.js';
import type { NpyArray } from './npy-header.js';

/** In row-major order, whatever the file's. The array must have an `element`. */
export async function readNpyData(file: OpenFile, array: NpyArray): Promise<NumericData> {
  const { element, byteOrder, fortranOrder, shape, offset, end } = array;
  const stored = decode(await file.read(offset, end - offset), element!, byteOrder);
  return fortranOrder ? reverseAxes(element!.dtype, shape.toReversed(), stored) : stored;
}

/** The row-major elements of the transpose, which are the original's in Fortran order. */
export function reverseAxes(dtype: DType, shape: Shape, data: NumericData): NumericData {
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
