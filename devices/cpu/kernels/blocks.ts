// Plans strided copies of blocks of elements.
import { coalesce, sizeOf, type BlockCopy, type StridedAxis } from '../../../sdk/index.js';
import { renderCopy, renderSquareCopy, type CopyCode, type RowKind } from '../codegen/copy.js';
import { F32, F64, U16, type Lanes } from '../codegen/lanes.js';
import type { KernelStep } from '../kernel.js';
import type { Machine } from '../machine.js';
import { walkArguments } from './layout.js';
import { template, WalkStep } from './steps.js';

/** A transposition moves this many elements of a row before it goes to the next, so that both sides use whole cache lines. */
const TRANSPOSE_TILE = 16;
const MAX_PARTS_SIDE_BY_SIDE = 8;
/** For transposing squares. One of bytes would not fit in the registers. */
const LANES_BY_SIZE: Partial<Record<number, Lanes>> = { 2: U16, 4: F32, 8: F64 };

const copyCode = template<CopyCode, [number, number, RowKind]>(renderCopy);
const squareCopyCode = template<CopyCode, [Lanes, number]>(renderSquareCopy);

function rowKind(size: number, [toStride, fromStride]: readonly number[]): RowKind {
  if (fromStride === 0) return 'fill';
  return toStride === size && fromStride === size ? 'run' : 'strided';
}

/** `length` steps along an axis, each of `step` elements. */
function stepping({ strides }: StridedAxis, length: number, step = 1): StridedAxis {
  return { length, strides: strides.map((stride) => stride * step) };
}

function blockSteps(machine: Machine, size: number, { shape, to, from }: BlockCopy): KernelStep[] {
  const [last = { length: 1, strides: [size, size] }, ...outer] = coalesce(shape, [to.strides, (from ?? to).strides]);
  const kind = from ? rowKind(size, last.strides) : 'zero';
  const walk = (axes: StridedAxis[], skip?: StridedAxis, { copy } = copyCode(machine, size, axes.length, kind)) => {
    const addresses = [to, from ?? to].map(({ address }, i) => address + (skip ? skip.length * skip.strides[i] : 0));
    return new WalkStep(sizeOf(axes.map(({ length }) => length)), copy, walkArguments(addresses, axes));
  };

  // The axis along which the source is adjacent, when that is not the one along which the target is.
  const across = kind === 'strided' && last.strides[0] === size && outer.find(({ strides }) => strides[1] === size);
  const lanes = LANES_BY_SIZE[size];
  if (!across || !lanes || Math.min(last.length, across.length) < lanes.count) return [walk([last, ...outer])];

  const side = lanes.count;

  const others = outer.filter((axis) => axis !== across);
  const tile = Math.min(TRANSPOSE_TILE, last.length - (last.length % side));
  const [tiled, squared] = [last.length - (last.length % tile), across.length - (across.length % side)];
  const squares = [
    stepping(last, tile / side, side),
    stepping(across, squared / side, side),
    stepping(last, tiled / tile, tile),
    ...others,
  ];
  return [
    walk(squares, undefined, squareCopyCode(machine, lanes, squares.length)),
    walk([stepping(last, last.length - tiled), across, ...others], stepping(last, tiled)),
    walk([stepping(last, tiled), stepping(across, across.length - squared), ...others], stepping(across, squared)),
  ];
}

/** Copies blocks of elements of `size` bytes. Their targets must not overlap. */
export function copyStep(machine: Machine, size: number, blocks: readonly BlockCopy[]): KernelStep {
  const parts: KernelStep[] = [];
  for (const block of blocks) if (sizeOf(block.shape) > 0) parts.push(...blockSteps(machine, size, block));
  if (parts.length === 1) return parts[0];
  const units = parts.reduce((sum, part) => sum + part.units, 0);
  return parts.length <= MAX_PARTS_SIDE_BY_SIDE ? sideBySide(parts, units) : oneAfterAnother(parts);
}

export function copyBytesStep(machine: Machine, to: number, from: number, bytes: number): KernelStep {
  const run = (address: number) => ({ address, strides: [1] });
  return copyStep(machine, 1, [{ shape: [bytes], to: run(to), from: run(from) }]);
}

/** A range covers the same share of every part, so that a thread that splits or joins columns keeps to its own rows. */
function sideBySide(parts: readonly KernelStep[], units: number): KernelStep {
  const scaled = (unit: number, part: KernelStep) => Math.floor((unit / units) * part.units);
  return { units, run: (begin, end) => parts.forEach((part) => part.run(scaled(begin, part), scaled(end, part))) };
}

export function oneAfterAnother(parts: readonly KernelStep[]): KernelStep {
  return {
    units: parts.reduce((sum, part) => sum + part.units, 0),
    run(begin, end) {
      let first = 0;
      for (const part of parts) {
        part.run(Math.max(begin - first, 0), Math.min(end - first, part.units));
        first += part.units;
      }
    },
  };
}
