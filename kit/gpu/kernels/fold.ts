// The template for reductions. Each thread folds a short run, its lane group combines the runs, and further passes
// fold the groups' results. That keeps long sums accurate, and gives the same bits every time.
import { encoded } from '../narrow.js';
import type { Plan, Value } from '../plan.js';
import { ceilDiv, GROUP_SIZE, powerOfTwoFrom, type Shader, type LaneGroup } from '../shader.js';
import { combiner, type Monoid } from './monoids.js';

/** Elements for one thread. A GPU waits for each load, so it does better with more threads and shorter runs. */
const RUN = { register: 64, workgroup: 16 };
const MAX_PARTIALS = 1 << 22;
/** Neighbouring results for one workgroup, so that its loads fill whole lines of the cache. */
const COLUMNS = 32;
/** With so many results, one thread for each fills a GPU. */
const ENOUGH_RESULTS = 1 << 17;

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

/** A `finish` that keeps the total as it is, or what `value` makes of it. A narrow output rounds it. */
export const into =
  (output: Value, value = 'total'): Fold['finish'] =>
  (shader) =>
    shader.store(output, 'r', encoded(output.dtype, value));

function laneGroupFor({ target }: Plan, { results, length, alongRows }: Fold): LaneGroup {
  const groupSize = Math.min(target.maxGroupSize, 2 * GROUP_SIZE);
  const most = alongRows ? groupSize : groupSize / Math.min(COLUMNS, powerOfTwoFrom(results));
  const isAlone = target.tiling === 'register' || length <= 16 || (!alongRows && results >= ENOUGH_RESULTS);
  // Few sizes, since each is a kernel to compile.
  const size = isAlone ? 1 : length > 1024 ? most : Math.min(most, 32);
  return { size, isAdjacent: alongRows, groupSize };
}

export function fold(plan: Plan, task: Fold): void {
  const { monoid, results, length, alongRows } = task;
  const lanes = laneGroupFor(plan, task);
  const reach = RUN[lanes.size > 1 ? 'workgroup' : 'register'] * lanes.size;
  const parts = length <= 2 * reach ? 1 : Math.min(ceilDiv(length, reach), ceilDiv(MAX_PARTIALS, results));
  const partials = parts > 1 ? plan.temporary('int32', [results, parts], monoid.type) : undefined;
  const shader = plan.shader();
  const { prepare = '', locate = '', value } = task.element(shader);
  const step = partials ? shader.u32(parts) : '1u';
  const count = shader.u32(results);
  const place = alongRows
    ? `let r = i / ${step}; let part = i % ${step};`
    : `let r = i % ${count}; let part = i / ${count};`;
  shader.forLaneGroups(
    results * parts,
    lanes,
    `${partials ? place : 'let r = i; let part = 0u;'}
    ${prepare}
    var total = ${monoid.start};
    for (var j = part * ${lanes.size}u + member; j < ${shader.u32(length)}; j += ${step} * ${lanes.size}u) {
      ${locate}
      let a = total;
      let b = ${value};
      total = ${monoid.combine};
    }
    ${combiner(shader, lanes)(monoid, 'total')}
    if (isNeeded && member == 0u) {
      ${partials ? `${shader.write(partials, monoid.type)}[i] = total;` : task.finish(shader)}
    }`,
    4 * ceilDiv(length, parts * lanes.size),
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
