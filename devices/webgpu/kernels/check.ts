// Faults in the data, which WebGPU would pass over in silence, are looked for on the GPU and read back later.
import { sizeOf } from '../../../sdk/index.js';
import { FAULT, type Plan, type Value } from '../plan.js';
import type { Shader } from '../wgsl/shader.js';

/** Fails the op if the condition `isBad` holds for any element `x` of the integers `checked`. */
export function checkElements(
  plan: Plan,
  checked: Value,
  isBad: (shader: Shader) => string,
  refuse: NonNullable<Plan['refuse']>,
): void {
  if (sizeOf(checked.shape) === 0) return;
  plan.refuse = refuse;
  const finder = plan.shader();
  finder.forEach(
    sizeOf(checked.shape),
    `let x = ${finder.read(checked)}[i];
    if (${isBad(finder)}) { atomicMax(&${finder.write(FAULT, 'atomic<u32>')}[0], ~i); }`,
  );
  const quoter = plan.shader();
  const fault = quoter.write(FAULT);
  quoter.forEach(1, `if (${fault}[0] != 0) { ${fault}[1] = ${quoter.read(checked)}[~${fault}[0]]; }`);
}

/** For `checkElements`: the element is negative, or `limit` or more. */
export const outside =
  (limit: number) =>
  (shader: Shader): string =>
    `bitcast<u32>(x) >= ${shader.u32(limit)}`;
