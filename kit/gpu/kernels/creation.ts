// Ranges.
import { sizeOf, type NumericData } from '../../../sdk/index.js';
import { arithmetic } from '../expression.js';
import type { KernelTable, Plan, Value } from '../plan.js';

export function range(plan: Plan, output: Value, start: number | bigint, delta: number | bigint): void {
  const [shader, { dtype }] = [plan.shader(), output];
  const distance = arithmetic('mul', dtype, `${shader.typeOf(dtype)}(i)`, shader.constant(dtype, delta));
  const value = arithmetic('add', dtype, shader.constant(dtype, start), distance);
  shader.forEach(sizeOf(output.shape), `${shader.write(output)}[i] = ${value};`);
}

export const CREATION_KERNELS: KernelTable = {
  Range(plan, { inputs, outputs: [output] }) {
    const [start, , delta] = inputs.map(({ value }) => (value as NumericData)[0]);
    range(plan, output, start, delta);
  },
};
