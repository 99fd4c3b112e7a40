// Drops the transposes, splits, slices and joins around a kernel that can read and write through strides.
import { producersOf, usersOf } from '../sdk/graph/uses.js';
import {
  bytesPerElement,
  byteStrides,
  coalesce,
  sizeOf,
  type Graph,
  type GraphInput,
  type GraphNode,
  type OpSpec,
} from '../sdk/index.js';
import { blocksOf, type MovedBlock } from '../sdk/ops/geometry/moves.js';

/** Where an operand of a kernel lies in one of its node's tensors, in bytes. */
export interface View {
  readonly id: number;
  readonly first: number;
  readonly strides: readonly number[];
}

/** The call as its kernel sees it, and a view for each operand that is not one of the node's tensors as it is. */
export interface Viewed {
  readonly op: OpSpec;
  /** By position: the inputs, and then the outputs. An output's `id` is the position of the node's output that holds it. */
  readonly views: readonly (View | undefined)[];
}

const READ = new Set(['Transpose', 'Split', 'SplitV', 'Unpack', 'Slice', 'StridedSlice']);
const WRITTEN = new Set(['Transpose', 'ConcatV2', 'Pack']);

type Block = MovedBlock<GraphInput>;

/** The same elements at the far end of a block that holds the whole of the view's tensor, if strides can reach them. */
function through(view: View, { dtype, shape }: GraphInput, block: Block, isForwards: boolean): View | undefined {
  const [near, far] = isForwards ? [block.from!, block.to] : [block.to, block.from!];
  const size = bytesPerElement(dtype);
  const order = [...block.shape.keys()].sort((a, b) => near.strides[b] - near.strides[a]);
  const sorted = (values: readonly number[], unit = size) => order.map((axis) => values[axis] * unit);
  const axes = coalesce(sorted(block.shape, 1), [sorted(near.strides), sorted(far.strides)]);
  // Each axis of the view must run along one axis of the block, and stay within it.
  const starts = axes.map(({ length, strides }) => Math.floor(view.first / strides[0]) % length);
  const ends = [...starts];
  const strides = view.strides.map((stride, i) => {
    if (stride === 0) return 0;
    const along = axes.findLastIndex(({ strides }) => strides[0] <= stride);
    const steps = along < 0 ? NaN : stride / axes[along].strides[0];
    if (!Number.isInteger(steps)) return NaN;
    return (ends[along] += steps * (shape[i] - 1)) < axes[along].length ? steps * axes[along].strides[1] : NaN;
  });
  const first = starts.reduce((sum, start, i) => sum + start * axes[i].strides[1], far.first * size);
  return strides.every((stride) => stride >= 0) ? { id: far.tensor.id, first, strides } : undefined;
}

const isMove = (names: ReadonlySet<string>, node: GraphNode | undefined): node is GraphNode =>
  node !== undefined && names.has(node.name) && !node.kernel && node.outputs.every(({ shape }) => sizeOf(shape) > 0);

const blocksIn = (node: GraphNode): Block[] => blocksOf<GraphInput>(node);

/** Whether an operand may be a view with these strides. Operands count the inputs, and then the outputs. */
export type TakesStrides = (operand: number, strides: readonly number[]) => boolean;

/**
 * The graph without those moves. A node that has taken some in is given their operands and a `viewed`.
 * @param stridesOf Gives nothing for a node whose kernel takes no views.
 */
export function readInPlace<Node extends GraphNode & { readonly viewed?: Viewed }>(
  graph: Graph & { readonly nodes: readonly Node[] },
  stridesOf: (node: Node) => TakesStrides | undefined,
): Graph & { readonly nodes: readonly Node[] } {
  if (!graph.nodes.some((node) => isMove(READ, node) || isMove(WRITTEN, node))) return graph;
  const [producers, users] = [producersOf(graph), usersOf(graph)];
  const needed = new Set(graph.outputs.map(({ id }) => id));
  const absorbed = new Set<GraphNode>();

  const rewrite = (node: Node): Node => {
    const takesStrides = stridesOf(node);
    if (!takesStrides) return node;
    const operands: readonly GraphInput[] = [...node.inputs, ...node.outputs];
    const own = operands.map((x): View => ({ id: x.id, first: 0, strides: byteStrides(x) }));
    let views = [...own];
    const inputs = node.inputs.map((input, i) => {
      let [view, source]: [View | undefined, GraphInput] = [own[i], input];
      for (let move; view && isMove(READ, (move = producers.get(view.id))) && !absorbed.has(move);) {
        const block = blocksIn(move).find(({ to }) => to.tensor.id === view!.id)!;
        view = through(view, input, block, false);
        if (view && takesStrides(i, view.strides)) [views[i], source] = [view, block.from!.tensor];
      }
      return source;
    });

    let { outputs } = node;
    /** Writes a move's result in place of its operands, if those are outputs that nothing else needs. */
    const absorb = ({ id }: GraphInput): boolean => {
      const move = users.get(id)?.[0];
      if (!isMove(WRITTEN, move)) return false;
      const blocks = blocksIn(move);
      const ids = blocks.map(({ from }) => from!.tensor.id);
      const isPrivate = (id: number, i: number) =>
        outputs.some((x) => x.id === id) && !needed.has(id) && users.get(id)!.length === 1 && ids.indexOf(id) === i;
      if (!ids.every(isPrivate)) return false;
      const moved = views.map((view, i) => {
        if (!ids.includes(view.id)) return view;
        const next = through(view, operands[i], blocks[ids.indexOf(view.id)], true);
        return next && takesStrides(i, next.strides) ? next : undefined;
      });
      if (moved.includes(undefined)) return false;
      [views, outputs] = [moved as View[], [...outputs.filter((x) => !ids.includes(x.id)), ...move.outputs]];
      return Boolean(absorbed.add(move));
    };
    while (outputs.some(absorb));

    if (views.every((view, i) => view === own[i])) return node;
    const placed = views.map((view, i) => {
      if (i >= inputs.length) return { ...view, id: outputs.findIndex(({ id }) => id === view.id) };
      return view === own[i] ? undefined : view;
    });
    const op = { name: node.name, attrs: node.attrs, inputs: node.inputs, outputs: node.outputs };
    return { ...node, inputs, outputs, viewed: { op, views: placed } };
  };

  const given: readonly Node[] = graph.nodes;
  const nodes = given.flatMap((node) => (absorbed.has(node) ? [] : rewrite(node))).reverse();
  const kept = nodes.filter((node) => {
    if (isMove(READ, node) && !node.outputs.some(({ id }) => needed.has(id))) return false;
    for (const { id } of node.inputs) needed.add(id);
    return true;
  });
  return { ...graph, nodes: kept.reverse() };
}
