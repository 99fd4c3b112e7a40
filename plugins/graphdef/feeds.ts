// A graph's placeholders, and the values that they accept.
import { decodeShape, nameOfType } from '../../formats/tensorflow/index.js';
import {
  formatShape,
  formatSpec,
  invalid,
  isTensor,
  isVariable,
  LIMITS,
  show,
  type Context,
  type Operand,
  type Shape,
  type Tensor,
  type ValueType,
} from '../../sdk/index.js';
import { outputOf, type Node, type Output } from './body.js';
import { prefixed } from './errors.js';
import { fits } from './rewrites/rewrite.js';

/** A placeholder. */
export interface GraphInputInfo {
  /** As in `x:0`. */
  readonly name: string;
  readonly dtype: string;
  /** -1 is any length. Undefined if the rank is unknown too. */
  readonly shape: Shape | undefined;
  /** It has a default, and need not be fed. */
  readonly optional: boolean;
}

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
const DTYPE_ATTRS = ['dtype', 'DstT', 'out_type', 'output_type', 'Tout', 'Tparams', 'T', 'Tidx'];

/** The dtype of a node's numeric output, as far as the node states it. */
function statedDtype({ node: { def }, index }: Output): string | undefined {
  const first = (...names: string[]): string | undefined => {
    const types = names.map((name) => def.attr[name]?.type ?? def.attr[name]?.list?.type?.[index]);
    const type = types.find((each) => each);
    return type === undefined ? undefined : nameOfType(type);
  };
  if (/^(Shape|ShapeN|Size|Rank|Bucketize)$/.test(def.op)) return first('out_type') ?? 'int32';
  if (/^(ArgMax|ArgMin|Where)$/.test(def.op)) return first('output_type') ?? 'int64';
  if (/^(TopK|TopKV2|ListDiff|Merge)$/.test(def.op) && index === 1) return first('index_type', 'out_idx') ?? 'int32';
  return /^Resize(Bilinear|Bicubic)$/.test(def.op) ? 'float32' : first(...DTYPE_ATTRS);
}

function holdsNumbers(value: unknown): boolean {
  for (let depth = 0; Array.isArray(value) && depth <= LIMITS.rank; depth++) value = value[0] ?? 0;
  return typeof value === 'number';
}

/** @param input Undefined if the value replaces what a node would compute. */
export function toFeed(ctx: Context, output: Output, input: GraphInputInfo | undefined, value: Operand): Tensor {
  const { name } = output;
  let tensor: Tensor;
  try {
    const dtype = (input?.dtype ?? (holdsNumbers(value) ? statedDtype(output) : undefined)) as ValueType | undefined;
    tensor = isTensor(value) ? value : isVariable(value) ? value.read() : ctx.tensor(value, { dtype });
  } catch (cause) {
    throw prefixed(`feed ${show(name)}`, cause);
  }
  if (!input) return tensor;
  const { dtype, shape } = input;
  if (tensor.dtype === dtype && (!shape || fits(shapeOf(tensor), isShard(tensor, shape) ? shape.with(0, -1) : shape)))
    return tensor;
  const wanted = dtype + (shape ? formatShape(shape) : '') + (shape?.includes(-1) ? ', where -1 is any length' : '');
  throw invalid(`feed ${show(name)} is ${formatSpec(tensor)}. Give ${wanted}.`);
}

/** With -1 for a length that differs between shards. Read detached, so that the caller need not run once per length. */
const shapeOf = ({ context, shape }: Tensor): Shape => context.detached(() => [...shape]);

/** Whether it is on a parallel device, with less than the whole of a fixed batch in each part. */
function isShard(tensor: Tensor, stated: Shape | undefined): boolean {
  const { context, backingDevice } = tensor;
  if (!stated || !(stated[0] > 0 && shapeOf(tensor)[0] < stated[0])) return false;
  return context.listDevices().some(({ name, kind }) => name === backingDevice && kind === 'custom');
}

/**
 * Many graphs that state a batch size never use it, and can be sharded all the same. One that has it in a reshape
 * fails on a shard, or gives results of the wrong length.
 */
export function guardFixedBatch(
  inputs: readonly (GraphInputInfo | undefined)[],
  feeds: readonly Tensor[],
  run: () => Tensor[],
): Tensor[] {
  const i = feeds.findIndex((feed, i) => isShard(feed, inputs[i]?.shape));
  if (i < 0) return run();
  try {
    const results = run();
    const odd = results.find((result) => shapeOf(result)[0] !== shapeOf(feeds[i])[0]);
    if (!odd) return results;
    throw invalid(`a result is ${formatSpec(odd)}.`);
  } catch (cause) {
    const where = `${show(inputs[i]!.name)} has a fixed batch of ${inputs[i]!.shape![0]}, and on shards of it`;
    throw prefixed(where, cause, ' To shard it, freeze it with None for the batch size.');
  }
}
