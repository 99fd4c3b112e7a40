// Faults in the data, which a GPU would pass over in silence, are looked for there and read back later.
import { sizeOf } from '../../../sdk/index.js';
import { FAULT, type Plan, type Value } from '../plan.js';
import type { Shader } from '../shader.js';
import { fold } from './fold.js';

const NONE = '0xffffffffu';

/** Fails the op if the condition `isBad` holds for any element `x` of the integers `checked`. */
export function checkElements(
  plan: Plan,
  checked: Value,
  isBad: (shader: Shader) => string,
  refuse: NonNullable<Plan['refuse']>,
): void {
  if (sizeOf(checked.shape) === 0) return;
  plan.refuse = refuse;
  fold(plan, {
    monoid: { type: 'u32', start: NONE, combine: 'min(a, b)' },
    results: 1,
    length: sizeOf(checked.shape),
    alongRows: true,
    element: (shader) => ({
      locate: `let x = ${shader.read(checked)}[j];`,
      value: `select(${NONE}, j, ${isBad(shader)})`,
    }),
    finish(shader) {
      const fault = shader.write(FAULT);
      return `let bad = ${shader.read(checked)}[select(total, 0u, total == ${NONE})];
      ${fault}[0] = i32(total + 1u);
      ${fault}[1] = i32(bad);
      ${fault}[2] = i32((bad >> 31u) >> 1u);`;
    },
  });
}

/** A condition: the integer `x`, an element of `indices`, is negative, or `limit` or more. */
export const isOutside = (shader: Shader, x: string, { dtype }: Value, limit: number): string =>
  `(${x} < 0 || ${x} >= ${shader.constant(dtype, limit)})`;
