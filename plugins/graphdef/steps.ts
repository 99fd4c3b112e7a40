// What a plan is made of, and the error for one that has unsupported steps.
import type { Attrs } from '../../sdk/index.js';
import { Unsupported, type Constant } from '../importer/index.js';
import { originOf, reach, type Node, type Output } from './body.js';
import type { Loop } from './frames.js';
import type { ListOp } from './lists/ops.js';
import type { Rewrite } from './rewrites/index.js';

export interface BranchAction {
  readonly kind: 'branch';
  /** For a bool, the one for false comes first. */
  readonly branches: readonly Plan[];
  readonly byIndex: boolean;
}

export interface LoopAction extends Loop<Plan> {
  readonly kind: 'loop';
  /** For each carried value, whether it is the same in every iteration. */
  readonly isInvariant: readonly boolean[];
}

export type Action =
  | { readonly kind: 'constant'; readonly constant: Constant }
  | { readonly kind: 'op'; readonly attrs: Attrs; readonly outputsAreUnnamed: boolean }
  | { readonly kind: 'rewrite'; readonly attrs: Attrs; readonly rewrite: Rewrite }
  | { readonly kind: 'list'; readonly attrs: Attrs; readonly apply: ListOp }
  | { readonly kind: 'call'; readonly plan: Plan }
  | BranchAction
  | LoopAction
  | { readonly kind: 'switch'; readonly sides: number; readonly byIndex: boolean }
  | { readonly kind: 'merge' }
  | { readonly kind: 'forward' }
  | { readonly kind: 'refused'; readonly why: string };

/** One step of a plan. */
export interface PlannedNode {
  readonly node: Node;
  readonly device: string | undefined;
  readonly action: Action;
  readonly inputs: readonly Output[];
  /** What its results are, unless they are the node's outputs in order. */
  readonly gives?: readonly Output[];
  /** False if it is after a Switch, and may be skipped. */
  readonly isCertain: boolean;
}

export interface Plan {
  readonly feeds: readonly Output[];
  readonly steps: readonly PlannedNode[];
  readonly fetches: readonly Output[];
  /** By an output's name, the last step that takes it. A fetch is taken by one past the end. */
  readonly lastUses: ReadonlyMap<string, number>;
  /** Its steps, and those of the functions, branches and loops in it. */
  readonly size: number;
  /** It needs a new seed for each run. */
  readonly isRandom: boolean;
  /** Every run of it would come to an unsupported node. */
  readonly isRefused: boolean;
}

export function calleesOf(action: Action): readonly Plan[] {
  if (action.kind === 'loop') return [action.test, action.body];
  return action.kind === 'call' ? [action.plan] : action.kind === 'branch' ? action.branches : [];
}

export function isRefused({ action, isCertain }: PlannedNode): boolean {
  const callee = action.kind === 'call' ? action.plan : action.kind === 'loop' ? action.test : undefined;
  return isCertain && (action.kind === 'refused' || callee?.isRefused === true);
}

/** Throws one error for the unsupported nodes among the steps, and in their calls and loops. It looks into no branch. */
export function refuse(heading: string, steps: readonly PlannedNode[]): never {
  const unsupported = new Unsupported();
  const seen = new Set<Plan>();
  const inside = ({ action }: PlannedNode): PlannedNode[] => {
    const plans = action.kind === 'branch' ? [] : calleesOf(action).filter((plan) => !seen.has(plan) && seen.add(plan));
    return plans.flatMap(certainSteps);
  };
  for (const { node, action } of reach(steps, inside))
    if (action.kind === 'refused') unsupported.add(node.def.op, node.name, action.why);
  return unsupported.throwIfAny(heading) as never;
}

export const certainSteps = ({ steps }: Plan): PlannedNode[] => steps.filter(({ isCertain }) => isCertain);

export function loopAction(loop: Loop<Plan>): LoopAction {
  /** For each fetch, the position of the feed that it is a copy of. */
  const originsIn = ({ feeds, fetches }: Plan): (number | undefined)[] => {
    const positions = new Map(feeds.map(({ name }, i) => [name, i]));
    return fetches.map((fetch) => positions.get(originOf(fetch, positions).name));
  };
  const [[, ...carried], next] = [originsIn(loop.test), originsIn(loop.body)];
  const isInvariant = carried.map(
    (feed) => feed !== undefined && (feed >= next.length || carried[next[feed]!] === feed),
  );
  return { ...loop, kind: 'loop', isInvariant };
}
