// Bitcast, and the bitwise ops and shifts of integers of up to 32 bits.
import { bytesOf, bytesPerElement, expr, type DType, type Expr } from '../../../sdk/index.js';
import type { CpuKernel } from '../kernel.js';
import { copyBytesStep } from './blocks.js';
import { MapKernel } from './map.js';
import type { KernelTable } from './steps.js';

const { and, or, sub, mul, cast } = expr;

/** A map whose formula is in int32, and is told how many bits its operands stand for. */
function wordKernel(write: (x: Expr, y: Expr, width: number) => Expr): KernelTable[string] {
  const kernels: Partial<Record<DType, MapKernel>> = {};
  return ({ outputs: [{ dtype }] }) => {
    if (dtype === 'int64') return undefined;
    const word = (index: number) => cast(expr.input(index, dtype), 'int32');
    return (kernels[dtype] ??= MapKernel.of(cast(write(word(0), word(1), 8 * bytesPerElement(dtype)), dtype)));
  };
}

/** `x` times `base` to the power `by`, which is clamped as a shift's is. No instruction shifts each lane by its own count. */
function timesPower(x: Expr, base: number, by: Expr, width: number): Expr {
  const count = expr.min(expr.max(by, 0), width - 1);
  for (let bit = 1; bit < width; bit *= 2) x = expr.select(expr.eq(and(count, bit), 0), x, mul(x, base ** bit));
  return x;
}

const bitcast: CpuKernel = {
  cost: ({ outputs }) => bytesOf(outputs[0]) / 8,
  plan: ({ inputs: [x], outputs: [output] }, machine) => [
    copyBytesStep(machine, output.address, x.address, bytesOf(x)),
  ],
};

export const BIT_KERNELS: KernelTable = {
  Bitcast: () => bitcast,
  BitwiseAnd: wordKernel((x, y) => and(x, y)),
  BitwiseOr: wordKernel((x, y) => or(x, y)),
  BitwiseXor: wordKernel((x, y) => sub(or(x, y), and(x, y))),
  LeftShift: wordKernel((x, y, width) => timesPower(x, 2, y, width)),
  RightShift: wordKernel((x, y, width) => cast(expr.floor(timesPower(cast(x, 'float64'), 0.5, y, width)), 'int32')),
};
