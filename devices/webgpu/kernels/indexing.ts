// Ops that take indices.
import { aroundAxis, intsOf, invalid, resolveGather, sizeOf } from '../../../sdk/index.js';
import type { KernelTable, Plan, Value } from '../plan.js';
import { checkElements, outside } from './check.js';
import { fillWithZeros } from './copy.js';
import { fold, into, sumOf } from './fold.js';

/** With so few segments, each reads every row rather than have all threads contend for a few words. */
const MAX_FOLDED_SEGMENTS = 32;

/** WGSL has no atomic addition of floats, so a thread tries until no other has come between. */
function scatterAdd(plan: Plan, data: Value, ids: Value, output: Value): void {
  const { length, inner } = aroundAxis(output.shape, 0);
  fillWithZeros(plan, output);
  const shader = plan.shader();
  const width = shader.u32(inner);
  const add = `var seen = atomicLoad(sum);
  loop {
    let outcome = atomicCompareExchangeWeak(sum, seen, bitcast<u32>(bitcast<f32>(seen) + x));
    if (outcome.exchanged) { break; }
    seen = outcome.old_value;
  }`;
  const body = `let id = bitcast<u32>(${shader.read(ids)}[i / ${width}]);
  if (id >= ${shader.u32(length)}) { return; }
  let x = ${shader.read(data)}[i];
  let sum = &${shader.write(output, 'atomic<u32>')}[id * ${width} + i % ${width}];
  ${data.dtype === 'float32' ? add : 'atomicAdd(sum, bitcast<u32>(x));'}`;
  shader.forEach(sizeOf(data.shape), body, 16);
}

export const INDEXING_KERNELS: KernelTable = {
  GatherV2(plan, { inputs: [params, indices, axis], attrs, outputs: [output] }) {
    const geometry = resolveGather(params.shape, indices.shape, intsOf(axis)[0], attrs.batch_dims as number);
    if (geometry.outer > 0) {
      checkElements(plan, indices, outside(geometry.length), (at, index) =>
        invalid(`indices[${at}] = ${index} is not in [0, ${geometry.length}). Keep indices within the axis.`),
      );
    }
    const shader = plan.shader();
    const [outer, length, inner, count] = (['outer', 'length', 'inner', 'count'] as const).map((size) =>
      shader.u32(geometry[size]),
    );
    const body = `let pick = i / ${inner};
    let line = pick / ${count};
    let index = u32(${shader.read(indices)}[pick + (line / ${outer} - line) * ${count}]);
    ${shader.write(output, 'u32')}[i] = ${shader.read(params, 'u32')}[i + (line * ${length} + index - pick) * ${inner}];`;
    shader.forEach(sizeOf(output.shape), body, 4);
  },

  UnsortedSegmentSum(plan, { inputs: [data, ids], outputs: [output] }) {
    const { length, inner } = aroundAxis(output.shape, 0);
    checkElements(
      plan,
      ids,
      (shader) => `x >= ${shader.i32(length)}`,
      (row, id) => invalid(`segment_ids[${row}] = ${id} is not in [0, ${length}). Raise num_segments.`),
    );
    if (length > MAX_FOLDED_SEGMENTS) return scatterAdd(plan, data, ids, output);
    const monoid = sumOf(data.dtype);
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
  },

  OneHot(plan, { inputs: [indices, , on, off], attrs, outputs: [output] }) {
    const axis = aroundAxis(output.shape, attrs.axis === -1 ? indices.shape.length : (attrs.axis as number));
    const shader = plan.shader();
    const [length, inner] = [shader.u32(axis.length), shader.u32(axis.inner)];
    const body = `let index = ${shader.read(indices)}[i / (${length} * ${inner}) * ${inner} + i % ${inner}];
    let isHot = index == i32(i / ${inner} % ${length});
    ${shader.write(output, 'u32')}[i] = select(${shader.read(off, 'u32')}[0], ${shader.read(on, 'u32')}[0], isHot);`;
    shader.forEach(sizeOf(output.shape), body, 4);
  },
};
