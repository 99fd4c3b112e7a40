// Runs conds and loops: by their values where those are known, and otherwise as regions of the trace.
import { isTaping, isTracing, loopDeadline } from '../../kit/index.js';
import { invalid, isTensor, statusOf } from '../../sdk/index.js';
import { checkHeap, Constant, TRACE_BYTES } from '../importer/index.js';
import { traceBranches, traceLoop, type RunState } from './regions.js';
import type { BranchAction, LoopAction, Plan } from './steps.js';
import { forward, knownNumbersOf, release, tensorOf, untraceable, type Value } from './values.js';

/**
 * While a loop's predicate is known, a trace unrolls this many of its iterations, and this many steps of all its loops.
 * The rest becomes a `whileLoop`, which is quicker to compile but asks for the predicate in each iteration.
 */
const UNROLLED = { iterations: 32, steps: 4096 };
/** The steps that a trace may repeat where it has no such choice. With more, the graph runs op by op. */
const MAX_REPEATED_STEPS = 16_384;

/** The branch that a selector chooses. An index that is out of range chooses the last. */
export function sideOf(selector: number, sides: number, byIndex: boolean): number {
  return !byIndex ? Number(selector !== 0) : selector >= 0 && selector < sides ? selector : sides - 1;
}

export function checkSelector(selector: Value | undefined): Value {
  const spec = selector instanceof Constant ? selector.spec : isTensor(selector) ? selector : undefined;
  if (spec && spec.dtype !== 'string' && spec.shape.length === 0) return selector!;
  throw invalid('its condition is not a scalar. Give it one bool.');
}

export class Control {
  /** The steps of the loops and branches that have been traced, each as often as it was. */
  #traced = 0;
  /** That of the outermost loop that is running. */
  #deadline: (() => void) | undefined;

  /**
   * @param size That of the whole plan.
   * @param runPlan Borrows the feeds, and hands over the results.
   */
  constructor(
    readonly run: RunState,
    readonly size: number,
    readonly runPlan: (plan: Plan, feeds: readonly Value[]) => Value[],
  ) {}

  branch({ branches, byIndex }: BranchAction, [selector, ...inputs]: readonly Value[]): Value[] {
    const known = knownNumbersOf(checkSelector(selector));
    if (known) return this.runPlan(branches[sideOf(known[0], branches.length, byIndex)], inputs);
    const regions = branches.map((plan) => () => (this.#count(plan), this.runPlan(plan, inputs)));
    return traceBranches(this.run, tensorOf(this.run.ctx, selector), byIndex, regions, inputs);
  }

  loop(loop: LoopAction, inputs: readonly Value[]): Value[] {
    const outer = this.#deadline;
    try {
      const state = this.#iterate(loop, inputs);
      const results = loop.results.map((i) => forward(state[i + 1]));
      state.forEach(release);
      return results;
    } finally {
      this.#deadline = outer;
    }
  }

  /** Gives the last predicate and carried values. */
  #iterate({ test, body, isInvariant }: LoopAction, inputs: readonly Value[]): Value[] {
    const { ctx, checks } = this.run;
    const captures = inputs.slice(body.fetches.length);
    const earlierChecks = checks.count;
    let state = this.runPlan(test, inputs);
    const first = tensorOf(ctx, checkSelector(state[0]));
    const [inTrace, inTape] = [isTracing(first), isTaping(first)];
    const checkTime = (this.#deadline ??= loopDeadline(first));
    const advance = (carried: readonly Value[], captured: readonly Value[]): Value[] => {
      if (inTrace) this.#count(test, body);
      const next = this.runPlan(body, [...carried, ...captured]);
      const tested = this.runPlan(test, [...next, ...captured]);
      next.forEach(release);
      checkSelector(tested[0]);
      return tested;
    };
    const traceRest = (): Value[] => {
      if (inTape) throw untraceable('its length depends on data, and a traced loop has no gradient.');
      return traceLoop(this.run, state, isInvariant, captures, advance).map((value, i) => value ?? state[i]);
    };

    let mayStopUnrolling = inTrace && !inTape;
    for (let iteration = 0; ; iteration++) {
      const known = knownNumbersOf(state[0]);
      if (!known) return traceRest();
      if (known[0] === 0) return state;
      if (mayStopUnrolling && (iteration >= UNROLLED.iterations || this.#traced >= UNROLLED.steps)) {
        try {
          return traceRest();
        } catch (error) {
          // Its shapes may change, or follow from its counter. Unrolled, it can still be traced.
          if (statusOf(error).code !== 'FAILED_PRECONDITION') throw error;
          mayStopUnrolling = false;
        }
      }
      checkTime();
      const next = advance(state.slice(1), captures);
      state.forEach(release);
      state = next;
      checks.joinSince(earlierChecks, !inTrace);
    }
  }

  #count(...plans: Plan[]): void {
    for (const { size } of plans) this.#traced += size + 1;
    if (this.#traced > 3 * this.size + MAX_REPEATED_STEPS) throw untraceable('its loops are too long to unroll.');
    checkHeap('its trace', this.#traced * TRACE_BYTES);
  }
}
