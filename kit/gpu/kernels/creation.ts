// Ranges, and TensorFlow's stateless random streams.
import { sizeOf, type NumericData } from '../../../sdk/index.js';
import { arithmetic } from '../expression.js';
import type { Kernel, KernelTable, Plan, Value } from '../plan.js';
import { ceilDiv } from '../shader.js';

export function range(plan: Plan, output: Value, start: number | bigint, delta: number | bigint): void {
  const [shader, { dtype }] = [plan.shader(), output];
  const distance = arithmetic('mul', dtype, `${shader.typeOf(dtype)}(i)`, shader.constant(dtype, delta));
  const value = arithmetic('add', dtype, shader.constant(dtype, start), distance);
  shader.forEach(sizeOf(output.shape), `${shader.write(output)}[i] = ${value};`);
}

/** Each thread draws a block of four words, and so pairs of uniform values, of which `transform` makes two results. */
function random(transform: (u: string, v: string, constant: (value: number) => string) => string[]): Kernel {
  return (plan, { inputs: [, seed], outputs: [output] }) => {
    const shader = plan.shader();
    const [seeds, size, to] = [shader.read(seed), shader.u32(sizeOf(output.shape)), shader.write(output)];
    const constant = (value: number): string => shader.constant(output.dtype, value);
    const single = (word: string): string => `(f32(bits.${word} & 0x7fffffu) * ${2 ** -23}f)`;
    const double = (upper: string, lower: string): string =>
      `((f64(bits.${upper} & 0xfffffu) * ${2 ** 32}.0 + f64(bits.${lower})) * ${2 ** -52})`;
    const values =
      output.dtype === 'float32'
        ? [...transform(single('x'), single('y'), constant), ...transform(single('z'), single('w'), constant)]
        : transform(double('x', 'y'), double('z', 'w'), constant);
    const halves = [0, 1].map((k) => `u32(${seeds}[${k}]), u32((${seeds}[${k}] >> 31u) >> 1u)`);
    const body = `let mixed = philox(vec4<u32>(${halves.join(', ')}), 0x3ec8f720u, 0x02461e29u);
    let bits = philox(vec4<u32>(i, 0u, mixed.z, mixed.w), mixed.x, mixed.y);
    let first = ${values.length}u * i;
    ${values.map((value, k) => `if (first + ${k}u < ${size}) { ${to}[first + ${k}u] = ${value}; }`).join('\n')}`;
    shader.forEach(ceilDiv(sizeOf(output.shape), values.length), body, 400);
  };
}

export const CREATION_KERNELS: KernelTable = {
  Range(plan, { inputs, outputs: [output] }) {
    const [start, , delta] = inputs.map(({ value }) => (value as NumericData)[0]);
    range(plan, output, start, delta);
  },
  StatelessRandomUniform: random((u, v) => [u, v]),
  // Box and Muller's transform, with TensorFlow's floor under the logarithm.
  StatelessRandomNormal: random((u, v, constant) => {
    const radius = `f_sqrt(-2.0f * f_log(f_max(${u}, ${constant(1e-7)})))`;
    const angle = `${constant(2 * Math.PI)} * ${v}`;
    return [`${radius} * f_sin(${angle})`, `${radius} * f_cos(${angle})`];
  }),
};
