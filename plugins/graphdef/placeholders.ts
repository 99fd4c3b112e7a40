// What a graph says of the values that may be fed to it.
import { decodeShape, nameOfType } from '../../formats/tensorflow/index.js';
import { LIMITS } from '../../sdk/index.js';
import type { GraphInputInfo } from '../importer/index.js';
import { outputOf, type Node, type Output } from './body.js';

/** Until this version of GraphDef, a placeholder's empty shape meant any shape. */
const LAST_WITHOUT_SCALAR_PLACEHOLDERS = 21;

export function describePlaceholder(node: Node, producer: number): GraphInputInfo {
  const { dtype, shape: stated } = node.def.attr;
  const shape = stated?.shape ? decodeShape(stated.shape) : undefined;
  const isAny = shape?.length === 0 && producer <= LAST_WITHOUT_SCALAR_PLACEHOLDERS;
  return Object.freeze({
    name: outputOf(node).name,
    dtype: nameOfType(dtype?.type),
    shape: isAny ? undefined : shape && Object.freeze(shape),
    optional: node.def.op === 'PlaceholderWithDefault',
  });
}

/** The attributes that may give an output's dtype, the surest first. */
const DTYPE_ATTRS = ['dtype', 'element_dtype', 'DstT', 'out_type', 'output_type', 'Tout', 'Tparams', 'T', 'Tidx'];

/** The dtype of a node's numeric output, as far as the node states it. */
function statedDtype({ node: { def }, index }: Output): string | undefined {
  const first = (...names: string[]): string | undefined => {
    const types = names.map((name) => def.attr[name]?.type ?? def.attr[name]?.list?.type?.[index]);
    const type = types.find((each) => each);
    return type === undefined ? undefined : nameOfType(type);
  };
  if (/^(Shape|ShapeN|Size|Rank|Bucketize|Tensor(ListLength|ArraySizeV\d))$/.test(def.op))
    return first('out_type') ?? 'int32';
  if (/^(ArgMax|ArgMin|Where)$/.test(def.op)) return first('output_type') ?? 'int64';
  if (/^(TopK|TopKV2|ListDiff|Merge)$/.test(def.op) && index === 1) return first('index_type', 'out_idx') ?? 'int32';
  return /^Resize(Bilinear|Bicubic)$/.test(def.op) ? 'float32' : first(...DTYPE_ATTRS);
}

function holdsNumbers(value: unknown): boolean {
  for (let depth = 0; Array.isArray(value) && depth <= LIMITS.rank; depth++) value = value[0] ?? 0;
  return typeof value === 'number';
}

/** The dtype of JavaScript values that replace what a node would compute. */
export function dtypeOfFeed(output: Output, value: unknown): string | undefined {
  return holdsNumbers(value) ? statedDtype(output) : undefined;
}
