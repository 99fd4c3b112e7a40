// Stateless uniform and normal values in float32 and the 16-bit floats: a whole stream, or a block of one.
import {
  bytesPerElement,
  coalesce,
  DTYPES,
  expr,
  sizeOf,
  widen,
  byteStrides,
  type DType,
  type OpSpec,
  type Shape,
  type ValueType,
} from '../../../sdk/index.js';
import { GROUP_BYTES, renderRandom, type Distribution, type RandomCode } from '../codegen/random.js';
import type { CpuKernel } from '../kernel.js';
import { MapKernel } from './map.js';
import { CACHED_ELEMENTS, ceilDiv, groupedStep, template, type KernelTable } from './steps.js';

const GROUP = GROUP_BYTES / 4;
const NANOSECONDS = { uniform: 1.5, normal: 5 };

const randomCode = template<RandomCode, [Distribution, number]>(renderRandom);
const finishers = new Map<string, MapKernel>();

/** From the float32 values of a stream to those of `dtype`. A narrow uniform value is the lowest bits of the wide one. */
function finisherOf(distribution: Distribution, dtype: DType): MapKernel {
  const key = `${distribution} ${dtype}`;
  if (!finishers.has(key)) {
    let value = expr.input(0, 'float32');
    if (distribution === 'uniform' && dtype !== 'float32') {
      const shifted = expr.mul(value, 2 ** 23 * DTYPES[dtype as ValueType].epsilon!);
      value = expr.sub(shifted, expr.floor(shifted));
    }
    finishers.set(key, MapKernel.of(expr.cast(value, dtype))!);
  }
  return finishers.get(key)!;
}

/** The output is the block at `begin` of a stream in the shape `whole`. It is drawn one run of neighbours at a time. */
function randomKernel(
  { outputs: [{ dtype, shape }] }: OpSpec,
  distribution: Distribution,
  seedInput: number,
  whole = shape,
  begin: Shape = [],
): CpuKernel | undefined {
  if (widen(dtype) !== 'float32') return undefined;
  const strides = byteStrides({ dtype: 'uint8', shape: whole });
  const corner = begin.reduce((position, start, axis) => position + start * strides[axis], 0);
  const axes = coalesce(shape, [strides]);
  const length = axes[0]?.strides[0] === 1 ? axes.shift()!.length : 1;
  const runs = sizeOf(shape) / length;
  const positionOf = (run: number): number => {
    let position = corner;
    for (const axis of axes) {
      position += (run % axis.length) * axis.strides[0];
      run = Math.floor(run / axis.length);
    }
    return position;
  };
  return {
    cost: () => runs * (length + 2 * GROUP) * NANOSECONDS[distribution],
    plan({ inputs, outputs: [output] }, machine) {
      const seed = inputs[seedInput];
      const code = randomCode(machine, distribution, bytesPerElement(seed.dtype));
      const finish = finisherOf(distribution, dtype).walk(machine, 1);
      const size = bytesPerElement(dtype);
      const draw = (run: number, from: number, to: number) => {
        const first = positionOf(run) + from;
        code.draw(machine.scratch, seed.address, Math.floor(first / GROUP), ceilDiv(first + to - from, GROUP));
        finish(0, to - from, output.address + (run * length + from) * size, machine.scratch + (first % GROUP) * 4);
      };
      return [groupedStep(runs, length, draw, CACHED_ELEMENTS)];
    },
  };
}

export const RANDOM_KERNELS: KernelTable = {
  StatelessRandomUniform: (op) => randomKernel(op, 'uniform', 1),
  StatelessRandomNormal: (op) => randomKernel(op, 'normal', 1),
  StatelessRandomSlice: (op) =>
    randomKernel(op, op.attrs.distribution as Distribution, 0, op.attrs.shape as Shape, op.attrs.begin as Shape),
};
