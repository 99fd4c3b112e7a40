// The template for reductions. Each thread folds a short run, and further passes fold the runs' results: that needs
// no barrier, keeps long sums accurate, and gives the same bits every time.
import type { DType } from '../../../sdk/index.js';
import type { Plan, Value } from '../plan.js';
import { ceilDiv, storedType, type Shader } from '../wgsl/shader.js';

const RUN = 64;
const MAX_PARTIALS = 1 << 22;

/** An associative operation on a WGSL type. */
export interface Monoid {
  readonly type: string;
  readonly start: string;
  /** Of `a` and `b`. */
  readonly combine: string;
}

export const sumOf = (dtype: DType): Monoid => {
  const type = storedType(dtype);
  return { type, start: `${type}()`, combine: 'a + b' };
};

/** Of pairs (score, position): the highest score, at its first position. */
export const BEST: Monoid = {
  type: 'vec2i',
  start: 'vec2i(-0x7fffffff - 1, 0x7fffffff)',
  combine: 'select(a, b, (b.x > a.x) | ((b.x == a.x) & (b.y < a.y)))',
};

export interface Fold {
  readonly monoid: Monoid;
  readonly results: number;
  /** Elements in each result. */
  readonly length: number;
  /** Whether a result's elements are neighbours in memory, rather than the results. Neighbouring threads follow that. */
  readonly alongRows: boolean;
  /** Statements for result `r`, statements for its element `j`, and that element. */
  element(shader: Shader): { readonly prepare?: string; readonly locate?: string; readonly value: string };
  /** Statements that keep `total`, which is result `r`. */
  finish(shader: Shader): string;
}

/** A `finish` that keeps the total as it is, or what `value` makes of it. */
export const into =
  (output: Value, value = 'total', type?: string): Fold['finish'] =>
  (shader) =>
    `${shader.write(output, type)}[r] = ${value};`;

export function fold(plan: Plan, task: Fold): void {
  const { monoid, results, length, alongRows } = task;
  const parts = length <= 2 * RUN ? 1 : Math.min(ceilDiv(length, RUN), ceilDiv(MAX_PARTIALS, results));
  const partials =
    parts > 1 ? plan.temporary('int32', [results, parts], monoid.type.startsWith('vec2') ? 2 : 1) : undefined;
  const shader = plan.shader();
  const { prepare = '', locate = '', value } = task.element(shader);
  const step = partials ? shader.u32(parts) : '1u';
  const count = shader.u32(results);
  const place = alongRows
    ? `let r = i / ${step}; let part = i % ${step};`
    : `let r = i % ${count}; let part = i / ${count};`;
  shader.forEach(
    results * parts,
    `${partials ? place : 'let r = i; let part = 0u;'}
    ${prepare}
    var total = ${monoid.start};
    for (var j = part; j < ${shader.u32(length)}; j += ${step}) {
      ${locate}
      let a = total;
      let b = ${value};
      total = ${monoid.combine};
    }
    ${partials ? `${shader.write(partials, monoid.type)}[i] = total;` : task.finish(shader)}`,
    4 * ceilDiv(length, parts),
  );
  if (partials) foldPartials(plan, { ...task, length: parts }, partials);
}

/** Folds a matrix that is `[results, length]` if `alongRows`, and else its transpose. */
export function foldPartials(plan: Plan, task: Omit<Fold, 'element'>, partials: Value): void {
  const { monoid, results, length, alongRows } = task;
  const element: Fold['element'] = (shader) => {
    const at = alongRows ? `r * ${shader.u32(length)} + j` : `j * ${shader.u32(results)} + r`;
    return { value: `${shader.read(partials, monoid.type)}[${at}]` };
  };
  fold(plan, { ...task, element });
}
