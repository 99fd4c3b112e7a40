// TensorFlow's stateless random streams. A stream is a row of blocks, each of four words.
import { DTYPES, sizeOf, stridesOf, widen, type DType, type Shape, type ValueType } from '../../../sdk/index.js';
import { arithmetic, renderOffsets } from '../expression.js';
import { encoded } from '../narrow.js';
import type { KernelTable, Plan, Value } from '../plan.js';
import { ceilDiv, type Shader } from '../shader.js';

/** The values, in the wide dtype, that the block `bits` stands for. */
type Distribution = (shader: Shader, dtype: DType) => string[];

const WORDS = ['bits.x', 'bits.y', 'bits.z', 'bits.w'];
const PAIRS = [WORDS.slice(0, 2), WORDS.slice(2)];
/** Roughly the operations in a block. */
const COST = 400;

/** It fills the dtype's mantissa, so that no value rounds up to 1. */
const uniform: Distribution = (shader, dtype) => {
  if (dtype === 'float64')
    return PAIRS.map(([upper, lower]) => `((f64(${upper} & 0xfffffu) * ${2 ** 32}.0 + f64(${lower})) * ${2 ** -52})`);
  const step = DTYPES[dtype as ValueType].epsilon!;
  const [mask, scale] = [shader.u32(1 / step - 1), shader.constant('float32', step)];
  return WORDS.map((word) => `(f32(${word} & ${mask}) * ${scale})`);
};

/** Box and Muller's transform, with TensorFlow's floor under the logarithm. */
const normal: Distribution = (shader, dtype) => {
  const [floor, turn] = [1e-7, 2 * Math.PI].map((value) => shader.constant(widen(dtype), value));
  return uniform(shader, widen(dtype)).map((_, k, all) => {
    const [u, v] = all.slice(k - (k % 2));
    return `f_sqrt(-2.0f * f_log(f_max(${u}, ${floor}))) * ${k % 2 ? 'f_cos' : 'f_sin'}(${turn} * ${v})`;
  });
};

function integers(least: bigint, count: bigint): Distribution {
  return (shader, dtype) => {
    const offsets =
      dtype === 'int32'
        ? WORDS.map((word) => `i32(${word} % ${shader.u32(Number(count))})`)
        : PAIRS.map(
            ([lower, upper]) => `i64((u64(${lower}) | u64(${upper}) << 32u) % u64(${shader.constant(dtype, count)}))`,
          );
    return offsets.map((offset) => arithmetic('add', dtype, offset, shader.constant(dtype, least)));
  };
}

/** Statements that make `bits` of block number `index`. */
function renderBlock(shader: Shader, seed: Value, index: string): string {
  const seeds = shader.read(seed);
  const halves = [0, 1].map((k) => `u32(${seeds}[${k}]), u32((${seeds}[${k}] >> 31u) >> 1u)`);
  return `let mixed = philox(vec4<u32>(${halves.join(', ')}), 0x3ec8f720u, 0x02461e29u);
  let bits = philox(vec4<u32>(${index}, 0u, mixed.z, mixed.w), mixed.x, mixed.y);`;
}

/** Each thread draws a block. */
function drawAll(plan: Plan, distribution: Distribution): void {
  const [shader, [, seed], [output]] = [plan.shader(), plan.call.inputs, plan.call.outputs];
  const [size, values] = [shader.u32(sizeOf(output.shape)), distribution(shader, output.dtype)];
  const stores = values.map(
    (value, k) =>
      `if (first + ${k}u < ${size}) { ${shader.store(output, `first + ${k}u`, encoded(output.dtype, value))} }`,
  );
  const body = `${renderBlock(shader, seed, 'i')}\nlet first = ${values.length}u * i;\n${stores.join('\n')}`;
  shader.forEach(ceilDiv(sizeOf(output.shape), values.length), body, COST);
}

export const RANDOM_KERNELS: KernelTable = {
  StatelessRandomUniform: (plan) => drawAll(plan, uniform),
  StatelessRandomNormal: (plan) => drawAll(plan, normal),

  StatelessRandomUniformInt(plan, { inputs }) {
    const [least, limit] = inputs.slice(2).map(({ value }) => BigInt(value![0]));
    drawAll(plan, integers(least, limit - least));
  },

  // Each thread draws the block that its element is in.
  StatelessRandomSlice(plan, { inputs: [seed], attrs, outputs: [output] }) {
    const [shader, strides] = [plan.shader(), stridesOf(attrs.shape as Shape)];
    const first = (attrs.begin as Shape).reduce((sum, start, axis) => sum + start * strides[axis], 0);
    const { statements, offsets } = renderOffsets(shader, 'i', output.shape, [strides]);
    const values = (attrs.distribution === 'uniform' ? uniform : normal)(shader, output.dtype);
    const body = `${statements}
    let at = ${shader.u32(first)} + ${offsets[0]};
    ${renderBlock(shader, seed, `at / ${values.length}u`)}
    var values = array<${shader.typeOf(widen(output.dtype))}, ${values.length}>(${values.join(', ')});
    ${shader.store(output, 'i', encoded(output.dtype, `values[at % ${values.length}u]`))}`;
    shader.forEach(sizeOf(output.shape), body, COST);
  },
};
