// A model's inputs, and the values that they accept.
import { isMap } from 'node:util/types';
import {
  formatShape,
  formatSpec,
  invalid,
  isTensor,
  isVariable,
  option,
  show,
  type Context,
  type Operand,
  type OptionRule,
  type Shape,
  type Tensor,
  type ValueType,
} from '../../sdk/index.js';
import { prefixed } from './errors.js';

/** An input that a model declares. */
export interface GraphInputInfo {
  /** In a GraphDef, as in `x:0`. */
  readonly name: string;
  readonly dtype: string;
  /** -1 is any length. Undefined if the rank is unknown too. */
  readonly shape: Shape | undefined;
  /** It has a default, and need not be fed. */
  readonly optional: boolean;
}

export const feedsRule = (example: string): OptionRule =>
  option.rule(
    `an object such as { ${example}: tensor }`,
    (value) => option.object.accepts(value) && !isTensor(value) && !isVariable(value) && !isMap(value),
  );

/**
 * @param input Undefined if the value replaces what a node would compute.
 * @param literalType The dtype that JavaScript values get.
 */
export function toFeed(
  ctx: Context,
  name: string,
  value: Operand,
  input: GraphInputInfo | undefined,
  literalType = input?.dtype,
): Tensor {
  let tensor: Tensor;
  try {
    tensor = isTensor(value)
      ? value
      : isVariable(value)
        ? value.read()
        : ctx.tensor(value, { dtype: literalType as ValueType });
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
  remedy: string,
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
    throw prefixed(where, cause, ` To shard it, ${remedy}.`);
  }
}

/** Whether two shapes agree wherever both have a length. */
export function fits(shape: Shape, wanted: Shape): boolean {
  return shape.length === wanted.length && wanted.every((length, i) => length < 0 || [-1, length].includes(shape[i]));
}
