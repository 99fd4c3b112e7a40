// Widens a narrow operand to float32, one block at a time.
import { bytesPerElement, expr, widen, type DType, type Expr } from '../../../sdk/index.js';
import type { Located } from '../kernel.js';
import type { Machine } from '../machine.js';
import { MapKernel } from './map.js';

const converters: Partial<Record<DType, MapKernel>> = {};

export function asFloat32(x: Expr): Expr {
  return expr.cast(expr.cast(x, widen(x.dtype)), 'float32');
}

/**
 * For a matrix whose lines are `lineLength` elements long: a function that writes a block of it as float32 at `to`, with
 * lines `pitch` bytes apart, and returns `to`.
 */
export function blockConverter(
  machine: Machine,
  { dtype, address }: Pick<Located, 'dtype' | 'address'>,
  lineLength: number,
  to: number,
  pitch: number,
): (line: number, lines: number, start: number, length: number) => number {
  const walk = (converters[dtype] ??= MapKernel.of(asFloat32(expr.input(0, dtype)))!).walk(machine, 2);
  const size = bytesPerElement(dtype);
  return (line, lines, start, length) => {
    const from = address + (line * lineLength + start) * size;
    walk(0, lines * length, to, from, length, 4, size, lines, pitch, lineLength * size);
    return to;
  };
}
