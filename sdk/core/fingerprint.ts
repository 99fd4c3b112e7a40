// A graph's identity across processes, for a compiler's own cache.
import { createHash } from 'node:crypto';
import type { Expr } from '../contract/expr.js';
import type { Graph, GraphInput } from '../contract/graph.js';
import type { InputSpec, OpSpec } from '../contract/op.js';

/** What JSON would lose or refuse, as text. */
function exactly(_key: string, value: unknown): unknown {
  if (typeof value === 'bigint') return `${value}n`;
  if (typeof value === 'number' && (!Number.isFinite(value) || Object.is(value, -0))) return [String(value)];
  return ArrayBuffer.isView(value) ? Array.from(value as Uint8Array) : value;
}

const describeValue = ({ dtype, shape, value }: InputSpec): unknown => [dtype, shape, value];
const describeOp = ({ name, attrs, inputs, outputs }: OpSpec): unknown => [
  name,
  attrs,
  inputs.map(describeValue),
  outputs.map(describeValue),
];

/** Equal for calls with equal attributes, dtypes, shapes and host inputs. */
export function keyOfOp(op: OpSpec): string {
  return JSON.stringify(describeOp(op), exactly);
}

/** Each distinct node once, since a tree of shared nodes can be exponentially large. */
function describeExpr(root: Expr): unknown[] {
  const [lines, places] = [[] as unknown[], new Map<Expr, number>()];
  const visit = (node: Expr): number => {
    if (!places.has(node))
      places.set(node, lines.push('args' in node ? [node.op, node.dtype, node.args.map(visit)] : node));
    return places.get(node)!;
  };
  visit(root);
  return lines;
}

/** Values are numbered in order of appearance, and devices are left out. */
export function fingerprintOf({ inputs, nodes, outputs }: Graph): string {
  const numbers = new Map([...inputs, ...nodes.flatMap((node) => node.outputs)].map(({ id }, i) => [id, i]));
  const numberOf = ({ id }: GraphInput): number | undefined => numbers.get(id);
  const hash = createHash('sha256');
  const add = (...parts: unknown[]): unknown => hash.update(JSON.stringify(parts, exactly));
  add(
    inputs.map(({ dtype, shape }) => [dtype, shape]),
    outputs.map(describeValue),
    outputs.map(numberOf),
  );
  for (const node of nodes) {
    const { fusion } = node;
    add(describeOp(node), node.inputs.map(numberOf));
    if (fusion) add(fusion.kind, describeExpr(fusion.expr), fusion.core && describeOp(fusion.core));
  }
  return hash.digest('hex');
}
