// Plans strided copies of blocks of elements.
import { sizeOf, type Shape } from '../../../sdk/index.js';
import { renderCopy, type CopyCode, type RowKind } from '../codegen/copy.js';
import type { Step } from '../kernel.js';
import type { Machine } from '../machine.js';
import { coalesce, walkArguments, type Axis } from './layout.js';
import { template, WalkStep } from './steps.js';

/** Where the elements of a block lie. Strides are in bytes, and may be zero or negative. */
export interface Strided {
  readonly address: number;
  readonly strides: readonly number[];
}

export interface BlockCopy {
  readonly shape: Shape;
  readonly to: Strided;
  /** Zeros, if there is none. */
  readonly from?: Strided;
}

/** A transposition moves this many elements of a row before it goes to the next, so that both sides use whole cache lines. */
const TRANSPOSE_TILE = 16;

const copyCode = template<CopyCode, [number, number, RowKind]>(renderCopy);

function rowKind(size: number, [toStride, fromStride]: readonly number[]): RowKind {
  if (fromStride === 0) return 'fill';
  return toStride === size && fromStride === size ? 'run' : 'strided';
}

function blockSteps(machine: Machine, size: number, { shape, to, from }: BlockCopy): Step[] {
  const walk = (axes: Axis[], skipped = 0) => {
    const [{ strides }] = axes;
    const { copy } = copyCode(machine, size, axes.length, from ? rowKind(size, strides) : 'zero');
    const addresses = [to.address + skipped * strides[0], (from ?? to).address + skipped * strides[1]];
    return new WalkStep(sizeOf(axes.map(({ length }) => length)), copy, walkArguments(addresses, axes));
  };
  const [last = { length: 1, strides: [size, size] }, ...outer] = coalesce(shape, [to.strides, (from ?? to).strides]);
  const across = outer.find(({ strides }) => strides[1] === size);
  if (!across || last.length <= TRANSPOSE_TILE || rowKind(size, last.strides) !== 'strided') {
    return [walk([last, ...outer])];
  }
  const others = outer.filter((axis) => axis !== across);
  const rest = last.length % TRANSPOSE_TILE;
  const tiles = {
    length: (last.length - rest) / TRANSPOSE_TILE,
    strides: last.strides.map((stride) => stride * TRANSPOSE_TILE),
  };
  return [
    walk([{ ...last, length: TRANSPOSE_TILE }, across, tiles, ...others]),
    walk([{ ...last, length: rest }, across, ...others], last.length - rest),
  ];
}

/** Copies blocks of elements of `size` bytes. Their targets must not overlap. */
export function copyStep(machine: Machine, size: number, blocks: readonly BlockCopy[]): Step {
  const parts: Step[] = [];
  for (const block of blocks) if (sizeOf(block.shape) > 0) parts.push(...blockSteps(machine, size, block));
  if (parts.length === 1) return parts[0];
  return {
    units: parts.reduce((sum, { units }) => sum + units, 0),
    run(begin, end) {
      let first = 0;
      for (const part of parts) {
        part.run(Math.max(begin - first, 0), Math.min(end - first, part.units));
        first += part.units;
      }
    },
  };
}
