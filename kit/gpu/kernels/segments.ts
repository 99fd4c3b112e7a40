// Sums rows into segments, to the same bits in whatever order the threads run.
import { aroundAxis, invalid, sizeOf, type OpSpec } from '../../../sdk/index.js';
import type { Kernel, Plan, Value } from '../plan.js';
import type { Shader } from '../shader.js';
import { checkElements, isOutside } from './check.js';
import { fillWithZeros } from './copy.js';
import { fold, into } from './fold.js';
import { sumOf } from './monoids.js';

/** With so few segments, each reads every row rather than have all threads contend for a few words. */
const MAX_FOLDED_SEGMENTS = 32;
/** What 64 bits have left beside a sign and a mantissa. */
const SPARE_BITS = 39;
/** Elements that the threads of a fold may read between them. */
const MAX_FOLDED = 2 ** 37;

/** Atomic additions are of 32 bits. */
const scatters = ({ outputs: [{ dtype, shape }] }: OpSpec): boolean =>
  shape[0] > MAX_FOLDED_SEGMENTS && (dtype === 'float32' || dtype === 'int32');

export const sumsSegments = (op: OpSpec): boolean =>
  scatters(op) || op.outputs[0].shape[0] * sizeOf(op.inputs[0].shape) <= MAX_FOLDED;

/** Runs `statements` for each element `x` of the data that belongs to a segment, and so to element `r` of the output. */
function scatter(plan: Plan, statements: (shader: Shader) => string): void {
  const [data, ids] = plan.call.inputs;
  const { length, inner } = aroundAxis(plan.call.outputs[0].shape, 0);
  const shader = plan.shader();
  const width = shader.u32(inner);
  const body = `let id = ${shader.read(ids)}[i / ${width}];
  if ${isOutside(shader, 'id', ids, length)} { return; }
  let x = ${shader.read(data)}[i];
  let r = u32(id) * ${width} + i % ${width};
  ${statements(shader)}`;
  shader.forEach(sizeOf(data.shape), body, 16);
}

function scatterIntegers(plan: Plan, output: Value): void {
  fillWithZeros(plan, output);
  scatter(plan, (shader) => `atomicAdd(&${shader.atomic(output)}[r], bitcast<u32>(x));`);
}

/**
 * A sum of floats depends on their order, and one of integers does not. So the output first holds the magnitude of each
 * sum's largest term, and the terms are added in a fixed point that is scaled to it. If that term is not finite, the
 * lower word notes the signs of the infinities instead.
 */
function scatterFloats(plan: Plan, rows: number, output: Value): void {
  const halves = [0, 1].map(() => plan.temporary('int32', output.shape));
  const lift = SPARE_BITS - (32 - Math.clz32(rows));
  for (const value of [output, ...halves]) fillWithZeros(plan, value);
  scatter(plan, (shader) => `atomicMax(&${shader.atomic(output)}[r], magnitude(x));`);
  scatter(plan, (shader) => {
    const [lower, upper] = halves.map((half) => `&${shader.atomic(half)}[r]`);
    return `let largest = ${shader.read(output, 'u32')}[r];
    if (is_finite(bitcast<f32>(largest))) {
      let term = to_fixed(x, largest, ${shader.u32(lift)});
      let before = atomicAdd(${lower}, term.x);
      atomicAdd(${upper}, wide_add(vec2<u32>(before, 0u), term).y);
    } else if (!is_finite(x)) {
      atomicOr(${lower}, 1u << (bitcast<u32>(x) >> 31u));
    }`;
  });
  const shader = plan.shader();
  const [sums, [lower, upper]] = [shader.write(output, 'u32'), halves.map((half) => `${shader.read(half, 'u32')}[i]`)];
  const body = `let largest = ${sums}[i];
  let special = select(largest | ((${lower} >> 1u) << 31u), 0x7fc00000u, ${lower} == 3u);
  let sum = bitcast<u32>(from_fixed(vec2<u32>(${lower}, ${upper}), largest, ${shader.u32(lift)}));
  ${sums}[i] = select(special, sum, is_finite(bitcast<f32>(largest)));`;
  shader.forEach(sizeOf(output.shape), body, 16);
}

export const segmentSum: Kernel = (plan, { inputs: [data, ids], outputs: [output] }) => {
  const { length, inner } = aroundAxis(output.shape, 0);
  checkElements(
    plan,
    ids,
    (shader) => `x >= ${shader.constant(ids.dtype, length)}`,
    (row, id) => invalid(`segment_ids[${row}] = ${id} is not in [0, ${length}). Raise num_segments.`),
  );
  if (scatters(plan.call))
    return data.dtype === 'float32' ? scatterFloats(plan, sizeOf(ids.shape), output) : scatterIntegers(plan, output);
  const monoid = sumOf(plan, data.dtype);
  fold(plan, {
    monoid,
    results: length * inner,
    length: sizeOf(ids.shape),
    alongRows: inner === 1,
    element(shader) {
      const width = shader.u32(inner);
      return {
        prepare: `let id = i32(r / ${width}); let column = r % ${width};`,
        value: `select(${monoid.start}, ${shader.read(data)}[j * ${width} + column], ${shader.read(ids)}[j] == id)`,
      };
    },
    finish: into(output),
  });
};
