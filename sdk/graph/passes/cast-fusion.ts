// Lets a matrix product read narrow operands where they lie, in place of their widened copies.
import { bytesPerElement, isNarrow, widen, type DType } from '../../base/dtype.js';
import { sameShape } from '../../base/shape.js';
import type { Attrs } from '../../contract/attrs.js';
import { expr } from '../../contract/expr.js';
import type { Graph, GraphInput, GraphNode } from '../../contract/graph.js';
import { intsOf, type OpSpec } from '../../contract/op.js';
import { producersOf } from '../uses.js';
import { removeDeadCode } from './dead-code.js';
import { swapsLastAxes, TRANSPOSES } from './transposes.js';

export interface CastFusionRules {
  /** Whether its device fuses casts at all. */
  mayFuse(node: GraphNode): boolean;
  accepts(fused: GraphNode): boolean;
  /** For a value that was not traced. */
  newId(): number;
}

/** An operand as the product can read it. */
interface Source {
  readonly input: GraphInput;
  readonly transposed: boolean;
  /** A factor for each column, in a shape that broadcasts to the product's result. */
  readonly scale?: GraphInput;
  /** The ops that it skips, in order. */
  readonly ops: readonly string[];
}

/** It runs before constants are folded, which would widen captured weights for good. */
export function fuseCasts(graph: Graph, rules: CastFusionRules): Graph {
  const isCandidate = (node: GraphNode): boolean => TRANSPOSES.has(node.name) && isPure(node) && rules.mayFuse(node);
  if (!graph.nodes.some(({ name }) => name === 'Cast') || !graph.nodes.some(isCandidate)) return graph;
  const producers = producersOf(graph);
  const nodes = graph.nodes.flatMap((node) => {
    if (!isCandidate(node)) return [node];
    const [left, right] = [0, 1].map((operand) => sourcesOf(node, operand, producers));
    for (const b of right) {
      for (const a of left) {
        const fused = a.ops.length + b.ops.length > 0 ? rewrite(node, a, b, () => rules.newId()) : undefined;
        if (fused?.every((each) => rules.accepts(each))) return fused;
      }
    }
    return [node];
  });
  return removeDeadCode({ ...graph, nodes });
}

function isPure({ kind, hasEffects }: GraphNode): boolean {
  return kind === 'kernel' && !hasEffects;
}

/** Whether a cast widens a narrow dtype or uint8 to a float that holds all of its values. */
function widens(from: DType, to: DType): boolean {
  return (isNarrow(from) || from === 'uint8') && widen(to) === 'float32' && bytesPerElement(from) < bytesPerElement(to);
}

/** The ways to read an operand: from before each cast that made it, the narrowest first, and last as it is. */
function sourcesOf(product: GraphNode, operand: number, producers: ReadonlyMap<number, GraphNode>): Source[] {
  const search = (source: Source): Source[] => {
    const { input, transposed } = source;
    const node = producers.get(input.id);
    if (!node || !isPure(node) || node.kernel || node.device !== product.device) return [];
    const [first, second] = node.inputs;
    const skipped = { ...source, ops: [node.name, ...source.ops] };
    if (node.name === 'Cast' && widens(first.dtype, input.dtype)) {
      const narrow = { ...skipped, input: { ...first, shape: input.shape } };
      return [...search(narrow), narrow];
    }
    if (!sameShape(node.outputs[0].shape, input.shape)) return [];
    if (node.name === 'Transpose' && swapsLastAxes(intsOf(second)))
      return search({ ...skipped, input: first, transposed: !transposed });
    if (node.name !== 'Mul' || operand !== 1 || source.scale) return [];
    return node.inputs.flatMap((weights, i) => {
      const scale = asColumnScale(node.inputs[1 - i], transposed);
      return scale && sameShape(weights.shape, input.shape) ? search({ ...source, input: weights, scale }) : [];
    });
  };
  const transposed = product.attrs[TRANSPOSES.get(product.name)![operand]] === true;
  const plain = { input: product.inputs[operand], transposed, ops: [] };
  return [...search(plain), plain];
}

/** Undefined if the factor changes along the sum. */
function asColumnScale(factor: GraphInput, transposed: boolean): GraphInput | undefined {
  const [lines, length] = [factor.shape.at(-2) ?? 1, factor.shape.at(-1) ?? 1];
  if ((transposed ? length : lines) !== 1) return undefined;
  return { ...factor, shape: [...factor.shape.slice(0, -2), 1, lines * length] };
}

/** The fused product, and then the nodes that scale its result. Those work in float32, where the unscaled sums fit. */
function rewrite(product: GraphNode, a: Source, b: Source, newId: () => number): GraphNode[] {
  const { name, outputs } = product;
  const [result] = outputs;
  const dtype = b.scale ? widen(result.dtype) : result.dtype;
  const [transposeA, transposeB] = TRANSPOSES.get(name)!;
  const attrs = Object.freeze({ ...product.attrs, T: dtype, [transposeA]: a.transposed, [transposeB]: b.transposed });
  const inputs = [a.input, b.input];
  const core: OpSpec = {
    name,
    attrs,
    inputs: inputs.map(({ shape }) => ({ dtype, shape })),
    outputs: [{ dtype, shape: result.shape }],
  };
  const fusion = { kind: 'tail', expr: expr.input(2, dtype), core, ops: [...a.ops, ...b.ops, name] } as const;
  if (!b.scale) return [{ ...product, attrs, inputs, fusion }];

  const sums = { ...result, dtype, id: newId() };
  const nodes: GraphNode[] = [{ ...product, attrs, inputs, outputs: [sums], fusion }];
  const add = (op: string, given: Attrs, operands: GraphInput[], output: typeof result): GraphInput => {
    nodes.push({ ...product, name: op, attrs: given, inputs: operands, outputs: [output], kernel: undefined });
    return output;
  };
  const cast = (x: GraphInput, output: typeof result): GraphInput =>
    add('Cast', { SrcT: x.dtype, DstT: output.dtype, Truncate: false }, [x], output);
  const scale = b.scale.dtype === dtype ? b.scale : cast(b.scale, { ...sums, shape: b.scale.shape, id: newId() });
  const scaled = add('Mul', { T: dtype }, [sums, scale], dtype === result.dtype ? result : { ...sums, id: newId() });
  if (scaled !== result) cast(scaled, result);
  return nodes;
}
