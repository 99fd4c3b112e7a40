// Ranges, and TensorFlow's stateless random streams.
import { intsOf, sizeOf } from '../../../sdk/index.js';
import type { Kernel, KernelTable } from '../plan.js';
import { ceilDiv } from '../wgsl/shader.js';

/** Each thread draws a block of four values, which `transform` makes of the uniform `u`. */
function random(transform: string): Kernel {
  return (plan, { inputs: [, seed], outputs: [output] }) => {
    const shader = plan.shader();
    const [seeds, size] = [shader.read(seed), sizeOf(output.shape)];
    const body = `let wide = vec4i(${seeds}[0], ${seeds}[0] >> 31u, ${seeds}[1], ${seeds}[1] >> 31u);
    let mixed = philox(bitcast<vec4u>(wide), vec2u(0x3ec8f720u, 0x02461e29u));
    let u = vec4f(philox(vec4u(i, 0u, mixed.zw), mixed.xy) & vec4u(0x7fffffu)) * ${2 ** -23};
    ${transform}
    for (var k = 0u; k < min(4u, ${shader.u32(size)} - 4u * i); k++) { ${shader.write(output)}[4u * i + k] = values[k]; }`;
    shader.forEach(ceilDiv(size, 4), body, 400);
  };
}

export const CREATION_KERNELS: KernelTable = {
  Range(plan, { inputs, outputs: [output] }) {
    const shader = plan.shader();
    const type = output.dtype === 'float32' ? 'f32' : 'i32';
    const [start, , delta] = inputs.map((bound) => shader[type](intsOf(bound)[0]));
    shader.forEach(sizeOf(output.shape), `${shader.write(output)}[i] = ${start} + ${type}(i) * ${delta};`);
  },
  StatelessRandomUniform: random('let values = u;'),
  // Box and Muller's transform, with TensorFlow's floor under the logarithm.
  StatelessRandomNormal: random(`let radius = sqrt(-2.0 * vec2f(f_log(max(u.x, 1e-7)), f_log(max(u.z, 1e-7))));
    let angle = ${2 * Math.PI} * u.yw;
    let values = radius.xxyy * vec4f(f_sin(angle.x), f_cos(angle.x), f_sin(angle.y), f_cos(angle.y));`),
};
