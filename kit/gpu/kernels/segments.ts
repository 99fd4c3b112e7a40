// Sums rows into segments, to the same bits in whatever order the threads run.
import { aroundAxis, invalid, sizeOf, type DType } from '../../../sdk/index.js';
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
/** What 64 bits have left beside a sign and a float64 term that is scaled to under 4, with one to spare. */
const DOUBLE_BITS = 60;

const bitsOfCount = (count: number): number => 32 - Math.clz32(count);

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

/** Sums of 32 bits that start at zero, one for each element of the output. */
function counters(plan: Plan, count: number): Value[] {
  const values = Array.from({ length: count }, () => plan.temporary('int32', plan.call.outputs[0].shape));
  for (const value of values) fillWithZeros(plan, value);
  return values;
}

/** Atomic additions are of 32 bits, so a term of 64 is added as a `vec2<u32>` of its lower and upper halves. */
function addWide(shader: Shader, halves: readonly Value[], term: string): string {
  const [lower, upper] = halves.map((half) => `&${shader.atomic(half)}[r]`);
  return `{ let term = ${term};
  let before = atomicAdd(${lower}, term.x);
  atomicAdd(${upper}, wide_add(vec2<u32>(before, 0u), term).y); }`;
}

const wideAt = (shader: Shader, halves: readonly Value[]): string =>
  `vec2<u32>(${halves.map((half) => `${shader.read(half, 'u32')}[i]`).join(', ')})`;

/** Runs `statements` for each element `i` of the output. */
function finish(plan: Plan, statements: (shader: Shader) => string): void {
  const shader = plan.shader();
  shader.forEach(sizeOf(plan.call.outputs[0].shape), statements(shader), 16);
}

function scatterInt32(plan: Plan, output: Value): void {
  fillWithZeros(plan, output);
  scatter(plan, (shader) => `atomicAdd(&${shader.atomic(output)}[r], u32(x));`);
}

function scatterUint8(plan: Plan, output: Value): void {
  const sums = plan.temporary('int32', output.shape);
  scatterInt32(plan, sums);
  finish(plan, (shader) => `${shader.write(output)}[i] = ${shader.typeOf('uint8')}(${shader.read(sums)}[i] & 255);`);
}

function scatterInt64(plan: Plan, output: Value): void {
  const halves = counters(plan, 2);
  scatter(plan, (shader) => addWide(shader, halves, 'bitcast<vec2<u32>>(x)'));
  finish(plan, (shader) => `${shader.write(output)}[i] = bitcast<i64>(${wideAt(shader, halves)});`);
}

/**
 * A sum of floats depends on their order, and one of integers does not. So the output first holds the magnitude of each
 * sum's largest term, and the terms are added in a fixed point that is scaled to it. If that term is not finite, the
 * lower word notes the signs of the infinities instead.
 */
function scatterFloat32(plan: Plan, output: Value, rows: number): void {
  const halves = counters(plan, 2);
  const lift = SPARE_BITS - bitsOfCount(rows);
  fillWithZeros(plan, output);
  scatter(plan, (shader) => `atomicMax(&${shader.atomic(output)}[r], magnitude(x));`);
  scatter(
    plan,
    (shader) => `let largest = ${shader.read(output, 'u32')}[r];
    if (is_finite(bitcast<f32>(largest))) ${addWide(shader, halves, `to_fixed(x, largest, ${shader.u32(lift)})`)}
    else if (!is_finite(x)) { atomicOr(&${shader.atomic(halves[0])}[r], 1u << (bitcast<u32>(x) >> 31u)); }`,
  );
  finish(plan, (shader) => {
    const sums = shader.write(output, 'u32');
    return `let largest = ${sums}[i];
    let fixed = ${wideAt(shader, halves)};
    let special = select(largest | ((fixed.x >> 1u) << 31u), 0x7fc00000u, fixed.x == 3u);
    let sum = bitcast<u32>(from_fixed(fixed, largest, ${shader.u32(lift)}));
    ${sums}[i] = select(special, sum, is_finite(bitcast<f32>(largest)));`;
  });
}

/** As for float32, with the whole part and the fraction of each scaled term in a sum of its own. A NaN counts as both infinities. */
function scatterFloat64(plan: Plan, output: Value, rows: number): void {
  const [exponents, ...words] = counters(plan, 5);
  const [wholes, fractions] = [words.slice(0, 2), words.slice(2)];
  const scaleAt = (shader: Shader, at: string): string => `let exponent = ${shader.read(exponents, 'u32')}[${at}];
  let scale = bitcast<f64>(u64(2047u - exponent) << 52u);
  let lift = ${shader.constant('float64', 2 ** (DOUBLE_BITS - bitsOfCount(rows)))};`;
  scatter(
    plan,
    (shader) => `atomicMax(&${shader.atomic(exponents)}[r], max(u32(bitcast<u64>(x) >> 52u) & 2047u, 1u));`,
  );
  scatter(
    plan,
    (shader) => `${scaleAt(shader, 'r')}
    if (exponent < 2047u) {
      let scaled = x * scale * lift;
      ${addWide(shader, wholes, 'bitcast<vec2<u32>>(i64(scaled))')}
      ${addWide(shader, fractions, 'bitcast<vec2<u32>>(i64((scaled - f_trunc(scaled)) * lift))')}
    } else if (!is_finite(x)) {
      atomicOr(&${shader.atomic(wholes[0])}[r], u32(!(x < 0)) | (u32(!(x > 0)) << 1u));
    }`,
  );
  finish(
    plan,
    (shader) => `${scaleAt(shader, 'i')}
    let whole = bitcast<i64>(${wideAt(shader, wholes)});
    let sum = (f64(whole) + f64(bitcast<i64>(${wideAt(shader, fractions)})) / lift) / lift / scale;
    let special = f64(select(0.0f, infinity(), (whole & 1) != 0) - select(0.0f, infinity(), (whole & 2) != 0));
    ${shader.write(output)}[i] = select(special, sum, exponent < 2047u);`,
  );
}

const SCATTERS: Partial<Record<DType, (plan: Plan, output: Value, rows: number) => void>> = {
  int32: scatterInt32,
  uint8: scatterUint8,
  int64: scatterInt64,
  float32: scatterFloat32,
  float64: scatterFloat64,
};

export const segmentSum: Kernel = (plan, { inputs: [data, ids], outputs: [output] }) => {
  const { length, inner } = aroundAxis(output.shape, 0);
  checkElements(
    plan,
    ids,
    (shader) => `x >= ${shader.constant(ids.dtype, length)}`,
    (row, id) => invalid(`segment_ids[${row}] = ${id} is not in [0, ${length}). Raise num_segments.`),
  );
  if (length > MAX_FOLDED_SEGMENTS) return SCATTERS[data.dtype]!(plan, output, sizeOf(ids.shape));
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
