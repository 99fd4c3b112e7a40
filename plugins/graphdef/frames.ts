// Finds the loops that are spelled out as Enter, Merge, Switch, NextIteration and Exit, and makes one node of each.
import {
  isEnter,
  isExit,
  isMerge,
  isNextIteration,
  isSwitch,
  originOf,
  outputOf,
  reach,
  sourcesOf,
  type Frame,
  type Frames,
  type Joined,
  type Node,
  type Output,
  type Part,
} from './body.js';

/**
 * The form that every loop is brought into. Its inputs are the first values of its variables, and then its captures.
 * - `test` takes the variables and the captures. It gives the predicate, and then the values that are carried on.
 * - `body` takes those values and the captures, and gives the next variables.
 */
export interface Loop<Half> {
  readonly test: Half;
  readonly body: Half;
  /** The positions, among the carried values, of the loop's results. */
  readonly results: readonly number[];
}

export interface LoopNode extends Node {
  readonly loop: Loop<Part>;
  /** Those of its Exits. */
  readonly gives: readonly Output[];
}

/** The loops that a part needs, each with only the variables that it needs. A malformed one is left as it is. */
export function joinLoops(frames: Frames, { feeds, fetches, targets }: Part): Joined<LoopNode> {
  const loops = new Map<Node, LoopNode>();
  if (frames.size === 0) return loops;
  const fed = new Set(feeds.map(({ name }) => name));
  const unfed = (outputs: readonly Output[]): Node[] =>
    outputs.flatMap(({ name, node }) => (fed.has(name) ? [] : node));
  const byFrame = new Map<Frame, Node[]>();
  for (const node of reach([...targets, ...unfed(fetches)], (node) => [...node.controls, ...unfed(node.inputs)])) {
    const frame = frames.get(isExit(node) ? node.inputs[0]?.node : node);
    if (frame) (byFrame.get(frame) ?? byFrame.set(frame, []).get(frame)!).push(node);
  }
  for (const [frame, nodes] of [...byFrame].sort(([a], [b]) => b.depth - a.depth)) {
    const isInside = (node: Node): boolean => frames.get((node as LoopNode).gives?.[0].node ?? node) === frame;
    const loop = loopOf(nodes, loops, isInside);
    for (const { node } of loop?.gives ?? []) loops.set(node, loop!);
  }
  return loops;
}

/** @param nodes Those of one frame, with its Exits. The loops inside it are in `loops` already. */
function loopOf(
  nodes: readonly Node[],
  loops: Joined<LoopNode>,
  isInside: (node: Node) => boolean,
): LoopNode | undefined {
  const whole = (node: Node): Node => loops.get(node) ?? node;
  const sourceOf = (node: Node, is: (node: Node) => boolean): Node | undefined =>
    node.inputs.map((input) => originOf(input).node).find((each) => is(each) && each.inputs.length === 1);

  const conditions = nodes.filter(({ def }) => def.op === 'LoopCond');
  const [condition] = conditions;
  const switches = nodes.filter(
    (node) => isSwitch(node) && node.inputs[1] && originOf(node.inputs[1]).node === condition,
  );
  const merges = nodes.filter((node) => isMerge(node) && sourceOf(node, isNextIteration));
  const [starts, ends] = [isEnter, isNextIteration].map((is) => merges.flatMap((merge) => sourceOf(merge, is) ?? []));
  const enters = nodes.filter((node) => isEnter(node) && node.inputs.length === 1);
  const isVariable = new Set(starts);
  const captures = enters.filter((node) => !isVariable.has(node) || node.def.attr.is_constant?.b);
  const exits = nodes.filter(isExit);
  const positions = new Map(switches.map((node, i) => [outputOf(node).name, i]));
  const results = exits.map(({ inputs }) => positions.get(originOf(inputs[0]).name) ?? -1);
  if (conditions.length !== 1 || starts.length < merges.length || exits.length === 0 || results.includes(-1))
    return undefined;

  const given = new Set([...enters, ...merges, ...switches]);
  const needed = (roots: Node[], isDone: (node: Node) => boolean): Set<Node> => {
    const open = (sources: Node[]): Node[] => sources.map(whole).filter((node) => !given.has(node) && !isDone(node));
    return reach(open(roots), (node) => (isInside(node) ? open(sourcesOf(node)) : []));
  };
  const testNodes = needed([condition, ...switches.flatMap(sourcesOf)], () => false);
  const bodyNodes = needed(ends.flatMap(sourcesOf), (node) => testNodes.has(node));
  if (![...testNodes, ...bodyNodes].every(isInside)) return undefined;

  // The body may use what the test has computed, without a Switch.
  const next = ends.map(({ inputs }) => inputs[0]);
  const tested = new Set([...merges, ...testNodes]);
  const taken = [...next, ...[...bodyNodes].flatMap(({ inputs }) => inputs)];
  const shared = [...new Map(taken.filter(({ node }) => tested.has(whole(node))).map((x) => [x.name, x])).values()];
  const captured = captures.map((node) => outputOf(node));
  const test: Part = {
    feeds: [...merges.map((node) => outputOf(node)), ...captured],
    fetches: [outputOf(condition), ...switches.map(({ inputs }) => inputs[0]), ...shared],
    targets: switches.flatMap(({ controls }) => controls),
    members: testNodes,
  };
  const body: Part = {
    feeds: [...switches.map((node) => outputOf(node, 1)), ...shared, ...captured],
    fetches: next,
    targets: ends.flatMap(({ controls }) => controls),
    members: bodyNodes,
  };
  return {
    name: condition.name,
    def: { name: condition.name, op: 'While', input: [], attr: {} },
    inputs: [...starts, ...captures].map(({ inputs }) => inputs[0]),
    controls: enters.flatMap(({ controls }) => controls),
    loop: { test, body, results },
    gives: exits.map((node) => outputOf(node)),
  };
}
