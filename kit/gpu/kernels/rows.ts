// The template for elementwise work, with any number of outputs and of reductions along rows. A lane group holds a
// row in its registers, so each input is read once. Maps, softmaxes and whole normalisations are made of it.
import { coalesce, expr, isNarrow, sizeOf, type Expr, type Shape } from '../../../sdk/index.js';
import { broadcastStrides } from '../../../sdk/ops/geometry/strides.js';
import { substitute, termsOf } from '../../expr.js';
import { renderCall } from '../expression.js';
import type { Plan, Target, Value } from '../plan.js';
import { ceilDiv, GROUP_SIZE, powerOfTwoFrom, type LaneGroup } from '../shader.js';
import { defineFormula, defineVectorLoad, identityOf, type Formula } from './formula.js';
import { combiner, monoidOf } from './monoids.js';

/** What an input of the expressions stands for. A tensor's `domain` has an element for each of all rows, or one for each row. */
export type Source =
  | { readonly value: Value; readonly domain: Shape }
  | { readonly reduction: string; readonly of: Expr }
  | { readonly isColumn: true };

/** Elements that a thread holds, unless the lane group is as large as it can be. It may then hold twice as many. */
const ELEMENTS = 16;
const WARP = 32;
/** A smaller map does not wait on memory, and does without the second kernel that vectors would be. */
export const MIN_VECTOR_MAP = 1 << 14;
/** Up to this size, dividing to find each element costs less than a launch, and far less than compiling one more kernel. */
const MAX_TINY_MAP = 1 << 10;
const FIELDS = ['x', 'y', 'z', 'w'];

/** Whether a lane group can hold a row. */
export const holdsRows = ({ tiling, maxGroupSize }: Target, columns: number): boolean =>
  tiling === 'workgroup' && columns > 0 && columns <= 2 * ELEMENTS * maxGroupSize;

export class Rows {
  /** Each comes after those that it is made of. */
  readonly sources: Source[] = [];
  readonly results: { readonly value: Expr; readonly output: Value }[] = [];
  readonly #loads = new Map<string, Expr>();

  /** @param columns Left out if nothing is reduced. */
  constructor(
    readonly size: number,
    readonly columns?: number,
  ) {}

  load(value: Value, domain: Shape): Expr {
    const count = sizeOf(value.shape);
    const key = `${value.slot} ${count === 1 || count === sizeOf(domain) ? sizeOf(domain) : [...value.shape, '', ...domain].join()}`;
    if (!this.#loads.has(key)) this.#loads.set(key, expr.input(this.sources.push({ value, domain }) - 1, value.dtype));
    return this.#loads.get(key)!;
  }

  apply({ expr: root, inputs }: Formula, domain: Shape): Expr {
    return substitute(root, (term) => (term.op === 'input' ? this.load(inputs[term.index], domain) : undefined));
  }

  /** @param reduction An op's name, such as `Sum`. */
  reduce(reduction: string, of: Expr): Expr {
    return expr.input(this.sources.push({ reduction, of }) - 1, of.dtype);
  }

  column(): Expr {
    return expr.input(this.sources.push({ isColumn: true }) - 1, 'int32');
  }

  /** `output` has an element for each of all rows, or one for each row. If it is narrow, `value` may be wide. */
  store(output: Value, value: Expr): void {
    this.results.push({ output, value: expr.cast(value, output.dtype) });
  }
}

/** Each member of a lane group holds `chunks` runs of `width` neighbours. */
function layoutOf({ tiling, maxGroupSize, wordsOnly }: Target, { size, columns: given, results }: Rows) {
  const savesAtomics = wordsOnly && results.some(({ output }) => isNarrow(output.dtype));
  const mayUseVectors = (tiling === 'workgroup' || savesAtomics) && (given !== undefined || size >= MIN_VECTOR_MAP);
  const width = mayUseVectors && (given ?? size) % 4 === 0 ? 4 : 1;
  const columns = given ?? width;
  const members = Math.max(Math.min(WARP, columns / width), columns / ELEMENTS);
  const laneCount = Math.min(powerOfTwoFrom(members), maxGroupSize);
  const lanes: LaneGroup = { size: laneCount, isAdjacent: true, groupSize: Math.max(laneCount, GROUP_SIZE) };
  return { columns, width, lanes, chunks: ceilDiv(columns, width * laneCount) };
}

/** A broadcast that repeats each element and then the whole, as most do. Undefined for any other. */
function cycleOf(shape: Shape, domain: Shape): { repeats: number; length: number } | undefined {
  const axes = coalesce(domain, [broadcastStrides(shape, domain.length)]);
  if (axes.filter(({ strides }) => strides[0] !== 0).length > 1) return undefined;
  return { repeats: axes[0]?.strides[0] === 0 ? axes[0].length : 1, length: sizeOf(shape) };
}

/** One dispatch. If anything is reduced, `holdsRows` must be true. */
export function planRows(plan: Plan, rows: Rows): void {
  const shader = plan.shader();
  const { columns, width, lanes, chunks } = layoutOf(plan.target, rows);
  const length = rows.columns === undefined ? `${columns}u` : shader.u32(columns);
  const combine = combiner(shader, lanes);
  const statements: string[] = [];
  const elements = Array.from({ length: chunks * width }, (_, e) => ({ chunk: Math.floor(e / width), k: e % width }));
  // Only the last chunk of a row can be past its end. It then reads the row's start, and its values go unused.
  const isInside = (chunk: number): string => `column${chunk} < ${length}`;
  const guarded = (chunk: number, statement: string): string =>
    chunk < chunks - 1 ? statement : `if (${isInside(chunk)}) { ${statement} }`;
  const eachChunk = <T>(make: (chunk: number) => T): T[] => Array.from({ length: chunks }, (_, chunk) => make(chunk));
  const declared = new Map<string, string>();
  const declare = (value: string): string => {
    if (!declared.has(value)) declared.set(value, `t${statements.push(`let t${statements.length + 1} = ${value};`)}`);
    return declared.get(value)!;
  };
  eachChunk((chunk) =>
    statements.push(`let column${chunk} = (${chunk * lanes.size}u + member) * ${width}u;
    let at${chunk} = i * ${length} + select(0u, column${chunk}, ${isInside(chunk)});`),
  );

  /** For each term one name if it is the same along the row, and else one for each element that the thread holds. */
  const names = new Map<Expr, readonly string[]>();
  const nameOf = (term: Expr, e: number): string => names.get(term)![e] ?? names.get(term)![0];
  const render = (root: Expr): void => {
    for (const term of termsOf(root)) if (!names.has(term)) names.set(term, renderTerm(term));
  };
  function renderTerm(term: Expr): string[] {
    if (term.op === 'const') return [shader.constant(term.dtype, term.value)];
    if (term.op !== 'input') {
      const count = Math.max(...term.args.map((arg) => names.get(arg)!.length));
      const operandsOf = (e: number): string[] => term.args.map((arg) => nameOf(arg, e));
      return Array.from({ length: count }, (_, e) => declare(renderCall(shader, term, operandsOf(e))));
    }
    const source = rows.sources[term.index];
    if ('isColumn' in source) return elements.map(({ chunk, k }) => `i32(column${chunk} + ${k}u)`);
    if ('value' in source) return renderLoad(source.value, source.domain);
    render(source.of);
    const monoid = monoidOf(plan, source.reduction, term.dtype);
    const total = `t${statements.push(`var t${statements.length + 1} = ${monoid.start};`)}`;
    elements.forEach(({ chunk }, e) =>
      statements.push(
        guarded(chunk, `{ let a = ${total}; let b = ${nameOf(source.of, e)}; ${total} = ${monoid.combine}; }`),
      ),
    );
    statements.push(combine(monoid, total));
    return [total];
  }
  function renderLoad(value: Value, domain: Shape): string[] {
    const cycle = rows.columns === undefined && rows.size <= MAX_TINY_MAP && cycleOf(value.shape, domain);
    if (cycle) return [declare(shader.load(value, `at0 / ${shader.u32(cycle.repeats)} % ${shader.u32(cycle.length)}`))];
    if (sizeOf(value.shape) === 1) return [declare(shader.load(value, '0u'))];
    const isPerRow = sizeOf(domain) !== rows.size;
    if (isPerRow || width === 1) {
      const load = defineFormula(shader, identityOf(value), domain);
      return isPerRow ? [declare(`${load}(i)`)] : eachChunk((chunk) => declare(`${load}(at${chunk})`));
    }
    const load = defineVectorLoad(shader, value, domain);
    return eachChunk((chunk) => declare(`${load}(at${chunk})`)).flatMap((four) => FIELDS.map((f) => `${four}.${f}`));
  }

  // All loads come before the first store. A compiler can then start them together, and an output can replace an input.
  for (const { value } of rows.results) render(value);
  for (const { output, value } of rows.results) {
    const type = `vec4<${shader.typeOf(output.dtype)}>`;
    const four = (chunk: number): string => `${type}(${FIELDS.map((_, k) => nameOf(value, 4 * chunk + k)).join(', ')})`;
    const store = (chunk: number): string =>
      width === 1
        ? shader.store(output, `at${chunk}`, nameOf(value, chunk))
        : shader.storeFour(output, `at${chunk} / 4u`, four(chunk));
    statements.push(
      sizeOf(output.shape) === rows.size
        ? `if (isNeeded) {\n${eachChunk((chunk) => guarded(chunk, store(chunk))).join('\n')}\n}`
        : `if (isNeeded && member == 0u) { ${shader.store(output, 'i', nameOf(value, 0))} }`,
    );
  }
  shader.forLaneGroups(rows.size / columns, lanes, statements.join('\n'), statements.length);
}
