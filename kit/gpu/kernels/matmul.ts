// MatMul and BatchMatMulV2.
import { sizeOf, widen, type Shape } from '../../../sdk/index.js';
import { decoded } from '../narrow.js';
import type { Call, Plan, Value } from '../plan.js';
import { broadcastStrides } from '../../../sdk/ops/geometry/strides.js';
import { renderOffsets } from '../expression.js';
import type { Shader } from '../shader.js';
import { multiplyInto, type Destination, type Operand } from './product.js';

/** A kernel whose results may go through a fused tail. */
export type ProductKernel = (plan: Plan, call: Omit<Call, 'outputs'>, to: Destination) => void;

/** A function from a position to the element there, converted to `dtype`, which is a wide one. */
export function defineAt(shader: Shader, x: Value, dtype = widen(x.dtype)): string {
  const type = shader.typeOf(dtype);
  return shader.define(`(at: u32) -> ${type} { return ${type}(${decoded(x.dtype, shader.load(x, 'at'))}); }`);
}

/** Matrices of `[lines, depth]` if `alongSteps`, and else of `[depth, lines]`, broadcast to the `batch` shape. */
export function matrix(x: Value, lines: number, depth: number, alongSteps: boolean, batch: Shape = []): Operand {
  const own = batch.length > 0 ? x.shape.slice(0, -2) : [];
  return {
    alongSteps,
    reader(shader, dtype) {
      const { statements, offsets } = renderOffsets(shader, 'batch', batch, [broadcastStrides(own, batch.length)]);
      const start = `(${offsets[0]}) * ${shader.u32(lines * depth)} + index * ${shader.u32(alongSteps ? depth : 1)}`;
      return {
        line: shader.define(`(batch: u32, index: u32) -> u32 { ${statements} return ${start}; }`),
        step: shader.define(`(k: u32) -> u32 { return k * ${shader.u32(alongSteps ? 1 : lines)}; }`),
        at: defineAt(shader, x, dtype),
      };
    },
  };
}

function matMul(flipsA: string, flipsB: string): ProductKernel {
  return (plan, { inputs: [a, b], attrs }, to) => {
    const [rows, columns] = to.output.shape.slice(-2);
    const [batch, depth] = [to.output.shape.slice(0, -2), a.shape.at(attrs[flipsA] ? -2 : -1)!];
    const operands = {
      a: matrix(a, rows, depth, !attrs[flipsA], batch),
      b: matrix(b, columns, depth, attrs[flipsB] === true, batch),
    };
    multiplyInto(plan, { batches: sizeOf(batch), rows, columns, depth, ...operands }, to);
  };
}

export const MATMUL_KERNELS: Readonly<Record<string, ProductKernel>> = {
  MatMul: matMul('transpose_a', 'transpose_b'),
  BatchMatMulV2: matMul('adj_x', 'adj_y'),
};
