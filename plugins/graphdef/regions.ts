// Conds and loops on values that a trace does not know, as the SDK's own `cond` and `whileLoop`.
import { cond, whileLoop, type Context, type Shape, type Tensor } from '../../sdk/index.js';
import { add, cast, equal, logicalAnd, logicalNot } from '../../sdk/ops/index.js';
import type { Checks } from './checks.js';
import { isFull, TensorArray, TensorList, type ListType } from './lists/list.js';
import { forAnyData, tensorOf, type Value } from './values.js';

/** What a run keeps beside its values. */
export interface RunState {
  readonly ctx: Context;
  readonly checks: Checks;
  /** Two int32, for a plan that draws random numbers. */
  seed: Tensor | undefined;
}

/** A list as its stacked items, which it lacks while nothing has told their shape. */
interface PackedList {
  readonly rows: Tensor | null;
  readonly type: ListType;
  readonly length: number;
}

/** Values, and the rest of what a region may change, in the structure that the SDK takes. */
interface Packed {
  readonly values: readonly (Tensor | PackedList | TensorArray)[];
  readonly seed: Tensor | undefined;
}

const isPackedList = (value: Packed['values'][number]): value is PackedList => 'rows' in value;
const truthOf = (x: Tensor): Tensor => (x.dtype === 'bool' ? x : cast(x, 'bool'));

/** Carries values across the edges of one cond or loop. The `tidy` around the trace frees what it makes. */
class Crossing {
  /** Those that the regions can reach. Their lists go with the values. */
  readonly #arrays: readonly TensorArray[];
  readonly #lists: readonly TensorList[];
  readonly #seed: Tensor | undefined;
  /** The shape of each list's items by its position, or null if a list there has gone without. */
  readonly #shapes = new Map<number, Shape | null>();
  #hasLearnt = false;

  constructor(
    readonly run: RunState,
    reachable: readonly Value[],
  ) {
    this.#arrays = [...new Set(reachable.filter((value) => value instanceof TensorArray))];
    this.#lists = this.#arrays.map(({ list }) => list.retain());
    this.#seed = run.seed;
  }

  /** Undoes what a region has changed. */
  reset(): void {
    this.#arrays.forEach((array, i) => (array.list = this.#lists[i].retain()));
    this.run.seed = this.#seed;
  }

  /** A list often gets its first item inside a region. Then the trace starts again, with zeros of that shape. */
  trace<T>(regions: () => T): T {
    const { checks } = this.run;
    const { count } = checks;
    for (;;) {
      this.#hasLearnt = false;
      try {
        return forAnyData(regions);
      } catch (error) {
        this.reset();
        checks.dropSince(count);
        if (!this.#hasLearnt) throw error;
      }
    }
  }

  pack(values: readonly Value[]): Packed {
    const { ctx, seed } = this.run;
    const packed = [...values, ...this.#arrays.map(({ list }) => list)].map((value, i) => {
      if (!(value instanceof TensorList)) return value instanceof TensorArray ? value : tensorOf(ctx, value);
      const [own, learnt] = [value.itemShape(), this.#shapes.get(i)];
      const shape = isFull(own) ? own : (learnt ?? null);
      this.#hasLearnt ||= learnt === null && shape !== null;
      if (!learnt) this.#shapes.set(i, shape);
      return { rows: shape && value.stack(shape), type: value.type, length: value.length };
    });
    return { values: packed, seed };
  }

  /** Hands over the values, and puts the rest in its place. */
  unpack({ values, seed }: Packed): Value[] {
    const unpacked = values.map((value): Value => {
      if (!isPackedList(value)) return value instanceof TensorArray ? value.retain() : value;
      const { rows, type, length } = value;
      return rows ? TensorList.of(type, rows) : new TensorList(this.run.ctx, type, length);
    });
    for (const array of this.#arrays.toReversed()) array.list = unpacked.pop() as TensorList;
    this.run.seed = seed;
    return unpacked;
  }
}

/** @param branches For a bool, the one for false comes first. Otherwise the last is for any other index. */
export function traceBranches(
  run: RunState,
  selector: Tensor,
  byIndex: boolean,
  branches: readonly (() => Value[])[],
  inputs: readonly Value[],
): Value[] {
  const { ctx, checks } = run;
  const crossing = new Crossing(run, inputs);
  let hasChecks = false;
  const region = (k: number) => (): Packed & { passed: Tensor } => {
    const { count } = checks;
    crossing.reset();
    const results = crossing.pack(branches[k]());
    const passed = checks.takeSince(count);
    hasChecks ||= passed !== undefined;
    return { ...results, passed: passed ?? ctx.tensor(true) };
  };
  const from = (k: number): ReturnType<typeof region> =>
    k === branches.length - 1 ? region(k) : () => cond(equal(selector, k), region(k), from(k + 1));
  const results = crossing.trace(byIndex ? from(0) : () => cond(truthOf(selector), region(1), region(0)));
  if (hasChecks) checks.add(results.passed);
  return crossing.unpack(results);
}

/**
 * @param first The predicate, and then the carried values. Borrowed.
 * @param advance Runs the body and the test. It borrows such values, and hands over the next.
 * @returns Such values after the last iteration, with a gap for each that is invariant.
 */
export function traceLoop(
  run: RunState,
  first: readonly Value[],
  isInvariant: readonly boolean[],
  captures: readonly Value[],
  advance: (carried: readonly Value[], captures: readonly Value[]) => Value[],
): (Value | undefined)[] {
  const { ctx, checks } = run;
  const changes = [true, ...isInvariant.map((is) => !is)];
  const changing = (values: readonly Value[]): Value[] => values.filter((_, i) => changes[i]);
  const spread = (values: Value[]): (Value | undefined)[] => changes.map((does) => (does ? values.shift() : undefined));
  const crossing = new Crossing(run, [...first, ...captures]);
  const fixed = first.map((value, i) => (changes[i] ? value : stacked(value)));
  const captured = captures.map(stacked);
  let hasChecks = false;
  const body = (state: Packed): Packed => {
    const { count } = checks;
    const carried = spread(crossing.unpack(state)).map((value, i) => value ?? fixed[i]);
    const [predicate, ...next] = changing(advance(carried.slice(1), captured));
    const [goesOn, passed] = [truthOf(tensorOf(ctx, predicate)), checks.takeSince(count)];
    hasChecks ||= passed !== undefined;
    // Each iteration draws other numbers.
    run.seed &&= add(run.seed, [1, 0]);
    // A check that fails takes the predicate with it, and that ends the loop.
    return crossing.pack([passed ? logicalAnd(goesOn, passed) : goesOn, ...next]);
  };
  const last = crossing.trace(() => {
    const [predicate, ...carried] = changing(first);
    const start = crossing.pack([truthOf(tensorOf(ctx, predicate)), ...carried]);
    return whileLoop(({ values }) => values[0] as Tensor, body, start);
  });
  if (hasChecks) checks.add(logicalNot(last.values[0] as Tensor));
  return spread(crossing.unpack(last));
}

/** A list that a loop only reads is stacked once, before it. */
function stacked(value: Value): Value {
  if (!(value instanceof TensorList)) return value;
  try {
    return TensorList.of(value.type, value.stack());
  } catch {
    // Its items differ in shape, and can still be read by an index that is known.
    return value;
  }
}
