// Ops that take indices.
import { aroundAxis, intsOf, invalid, resolveGather, sizeOf } from '../../../sdk/index.js';
import type { KernelTable } from '../plan.js';
import { checkElements, isOutside } from './check.js';

export const INDEXING_KERNELS: KernelTable = {
  GatherV2(plan, { inputs: [params, indices, axis], attrs, outputs: [output] }) {
    const geometry = resolveGather(params.shape, indices.shape, intsOf(axis)[0], attrs.batch_dims as number);
    if (geometry.outer > 0) {
      checkElements(
        plan,
        indices,
        (shader) => isOutside(shader, 'x', indices, geometry.length),
        (at, index) =>
          invalid(`indices[${at}] = ${index} is not in [0, ${geometry.length}). Keep indices within the axis.`),
      );
    }
    const shader = plan.shader();
    const [outer, length, inner, count] = (['outer', 'length', 'inner', 'count'] as const).map((size) =>
      shader.u32(geometry[size]),
    );
    const bits = plan.bitsOf(params.dtype);
    const body = `let pick = i / ${inner};
    let line = pick / ${count};
    let index = u32(${shader.read(indices)}[pick + (line / ${outer} - line) * ${count}]);
    let at = select(0u, i + (line * ${length} + index - pick) * ${inner}, index < ${length});
    ${shader.store(output, 'i', shader.load(params, 'at', bits), bits)}`;
    shader.forEach(sizeOf(output.shape), body, 4);
  },

  OneHot(plan, { inputs: [indices, , on, off], attrs, outputs: [output] }) {
    const axis = aroundAxis(output.shape, attrs.axis === -1 ? indices.shape.length : (attrs.axis as number));
    const shader = plan.shader();
    const [length, inner] = [shader.u32(axis.length), shader.u32(axis.inner)];
    const bits = plan.bitsOf(output.dtype);
    const choices = [off, on].map((value) => shader.load(value, '0u', bits));
    const body = `let index = ${shader.read(indices)}[i / (${length} * ${inner}) * ${inner} + i % ${inner}];
    let isHot = index == i32(i / ${inner} % ${length});
    ${shader.store(output, 'i', `select(${choices.join(', ')}, isHot)`, bits)}`;
    shader.forEach(sizeOf(output.shape), body, 4);
  },
};
