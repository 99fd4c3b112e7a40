// The associative operations that reductions are made of, and how a lane group combines its members' totals.
import { isFloat, widen, type DType } from '../../../sdk/index.js';
import { arithmetic } from '../expression.js';
import type { Plan } from '../plan.js';
import { bytesOfType, type Shader, type LaneGroup } from '../shader.js';

export interface Monoid {
  readonly type: string;
  readonly start: string;
  /** Of `a` and `b`. */
  readonly combine: string;
}

/** The lowest and highest value of each type, and of a dtype that fills only part of its type. */
const BOUNDS: Readonly<Record<string, readonly [string, string]>> = {
  f32: ['f_neg(infinity())', 'infinity()'],
  f64: ['f64(-infinity())', 'f64(infinity())'],
  i32: ['i32(-0x7fffffff - 1)', 'i32(0x7fffffff)'],
  i64: ['i64(-0x7fffffffffffffff - 1)', 'i64(0x7fffffffffffffff)'],
  u8: ['u8(0)', 'u8(255)'],
  int8: ['i32(-128)', 'i32(127)'],
};
/** Each reduction's operation, and its result for no elements. */
const REDUCTIONS: Readonly<
  Record<string, readonly [op: string, start: (type: string, bounds: readonly string[]) => string]>
> = {
  Sum: ['add', (type) => `${type}()`],
  Prod: ['mul', (type) => `${type}(1)`],
  Max: ['max', (_, [lowest]) => lowest],
  Min: ['min', (_, [, highest]) => highest],
  All: ['and', (type) => `${type}(1)`],
  Any: ['or', (type) => `${type}()`],
};
export const REDUCTION_NAMES = Object.keys(REDUCTIONS);

/** For a narrow dtype, it works in the wide one. */
export function monoidOf(plan: Plan, reduction: string, dtype: DType): Monoid {
  const [[op, start], type] = [REDUCTIONS[reduction], plan.typeOf(widen(dtype))];
  const combine = `${type}(${arithmetic(op, dtype, 'a', 'b')})`;
  return { type, start: start(type, BOUNDS[dtype] ?? BOUNDS[type]), combine };
}

export const sumOf = (plan: Plan, dtype: DType): Monoid => monoidOf(plan, 'Sum', dtype);

/** Integers that are ordered as the elements of a dtype are. */
export interface Scores {
  readonly type: string;
  readonly highest: string;
  /** @param ofNaN The score of a NaN. */
  of(x: string, ofNaN?: string): string;
  /** Of pairs (score, position): the highest score, at its first position. */
  readonly best: Monoid;
}

export function scoresOf(plan: Plan, dtype: DType): Scores {
  const type = bytesOfType(plan.typeOf(dtype)) === 8 ? 'i64' : 'i32';
  const [lowest, highest] = BOUNDS[type];
  return {
    type,
    highest,
    of: (x, ofNaN = highest) => (isFloat(dtype) ? `select(rank_of(${x}), ${ofNaN}, is_nan(${x}))` : `${type}(${x})`),
    best: {
      type: `vec2<${type}>`,
      start: `vec2<${type}>(${lowest}, ${highest})`,
      combine: 'select(a, b, (b.x > a.x) | ((b.x == a.x) & (b.y < a.y)))',
    },
  };
}

/** Values that a thread reads from workgroup memory between two barriers. */
const RADIX = 8;

/** Returns a writer of statements after which each member's variable `total` holds the whole lane group's. */
export function combiner(shader: Shader, lanes: LaneGroup): (monoid: Monoid, total: string) => string {
  const { size, isAdjacent, groupSize } = lanes;
  const nearest = isAdjacent ? 1 : groupSize / size;
  const scratch = new Map<string, string>();
  return ({ type, combine }, total) => {
    const take = (other: string): string => `{ let a = ${total}; let b = ${other}; ${total} = ${combine}; }`;
    const statements: string[] = [];
    let apart = nearest;
    for (; apart < Math.min(nearest * size, shader.plan.target.subgroupSize); apart *= 2)
      statements.push(take(`subgroupShuffleXor(${total}, ${apart}u)`));
    for (let count; (count = Math.min((nearest * size) / apart, RADIX)) > 1; apart *= count) {
      if (!scratch.has(type)) scratch.set(type, shader.share(type, groupSize));
      const totals = scratch.get(type)!;
      const first = `(lane & ~${(count - 1) * apart}u)`;
      statements.push(`${totals}[lane] = ${total};
      workgroupBarrier();
      ${total} = ${totals}[${first}];
      for (var k = 1u; k < ${count}u; k++) ${take(`${totals}[${first} + k * ${apart}u]`)}
      workgroupBarrier();`);
    }
    return statements.join('\n');
  };
}
