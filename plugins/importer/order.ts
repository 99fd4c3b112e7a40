// Puts a graph's nodes in an order in which they can run.
import { invalid, show, type StatusError } from '../../sdk/index.js';

interface Named {
  readonly name: string;
}

/** The roots and all that they need, each after what it needs. It keeps its own stack, since a graph may be very deep. */
export function inOrder<Node extends Named>(roots: Iterable<Node>, needsOf: (node: Node) => Node[]): Node[] {
  const done = new Set<Node>();
  const path: { readonly node: Node; readonly waiting: Node[] }[] = [];
  const onPath = new Set<Node>();
  const enter = (node: Node): void => {
    if (done.has(node)) return;
    if (onPath.has(node)) throw cycleError([...onPath].slice(path.findIndex((step) => step.node === node)));
    onPath.add(node);
    path.push({ node, waiting: needsOf(node).reverse() });
  };
  for (const root of roots) {
    enter(root);
    while (path.length > 0) {
      const { node, waiting } = path.at(-1)!;
      if (waiting.length > 0) enter(waiting.pop()!);
      else {
        path.pop();
        onPath.delete(node);
        done.add(node);
      }
    }
  }
  return [...done];
}

function cycleError(cycle: readonly Named[]): StatusError {
  const names = cycle.slice(0, 8).map(({ name }) => show(name));
  const chain = [...names, ...(cycle.length > 8 ? ['...'] : []), names[0]].join(' needs ');
  return invalid(`the graph has a cycle: ${chain}. Remove one of those inputs.`);
}
