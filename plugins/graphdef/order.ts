// The order of a plan's steps.
import { inOrder } from '../importer/index.js';
import { isNextIteration, outputOf, type Joined, type Node, type Output, type Part } from './body.js';
import { Conds } from './conds.js';

/** A part's nodes in an order in which they can run, with one node for each loop and each cond. */
export function orderOf(part: Part, loops: Joined<Node>): { order: Node[]; conds: Conds } {
  const { feeds, fetches, targets, members } = part;
  const fed = new Set(feeds.map(({ name }) => name));
  const whole = (node: Node): Node => loops.get(node) ?? node;
  const sources = (outputs: readonly Output[]): Node[] =>
    outputs.filter(({ name }) => !fed.has(name)).map(({ node }) => whole(node));
  // As in TensorFlow, a control dependency on a placeholder that is fed is satisfied.
  const isAwaited = (node: Node): boolean =>
    members?.has(node) !== false && !(node.def.op.startsWith('Placeholder') && fed.has(outputOf(node).name));
  const needs = (controls: readonly Node[], inputs: readonly Output[]): Node[] => [
    ...controls.map(whole).filter(isAwaited),
    ...sources(inputs),
  ];
  const orderWith = (conds?: Joined<Node>): Node[] => {
    const joined = (nodes: Node[]): Node[] => (conds ? nodes.map((node) => conds.get(node) ?? node) : nodes);
    return inOrder(joined(needs(targets, fetches)), (node) =>
      isNextIteration(node) ? [] : joined(needs(node.controls, node.inputs)),
    );
  };
  const order = orderWith();
  const conds = new Conds(order, part, loops);
  try {
    return { order: conds.joined.size > 0 ? orderWith(conds.joined) : order, conds };
  } catch {
    // Two conds share a node, and one needs the result of the other. They run as Switch and Merge.
    return { order, conds };
  }
}
