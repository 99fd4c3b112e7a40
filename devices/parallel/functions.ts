// The collectives as functions: for a handle, and for code that has only a tensor or a parallel scope.
import {
  checkValue,
  type Context,
  invalid,
  option,
  show,
  StatusError,
  type Attrs,
  type Operand,
  type Reduction,
  type Tensor,
} from '../../sdk/index.js';
import { isContainer, isValue, type Value } from './structure.js';

type Run = (op: string, inputs: readonly Operand[], attrs?: Attrs) => Tensor[];

/** Each works over the replicas: the components in order, with each nested group replaced by its own replicas. */
export interface Collectives {
  /** Combines the parts element by element (default: sum), and gives every replica the result. A list is one op. */
  readonly allReduce: {
    (value: Value, reduction?: Reduction): Tensor;
    (values: readonly Value[], reduction?: Reduction): Tensor[];
  };
  /** Joins the parts along `axis` (default 0), and gives every replica the result. */
  readonly allGather: (value: Value, axis?: number) => Tensor;
  /** Combines the parts as `allReduce` does, and splits the result as `shard` does. */
  readonly reduceScatter: (value: Value, reduction?: Reduction, axis?: number) => Tensor;
  /** Gives every replica the part of replica `root` (default 0). */
  readonly broadcast: (value: Value, root?: number) => Tensor;
  /** Each replica splits its part along `splitAxis`; replica k joins everyone's piece k along `concatAxis`. */
  readonly allToAll: (value: Value, splitAxis?: number, concatAxis?: number) => Tensor;
}

export function collectivesOf(run: Run): Collectives {
  const allReduce = (value: Value | readonly Value[], reduction?: Reduction): Tensor | Tensor[] => {
    if (!Array.isArray(value)) return run('AllReduce', [value as Value], { reduction })[0];
    if (isContainer(value)) return run('AllReduce', value, { reduction });
    if (value.length === 0) return [];
    throw invalid(`allReduce: the list is ${show(value)}. Give a parallel tensor, or a list of them.`);
  };
  return {
    allReduce: allReduce as Collectives['allReduce'],
    allGather: (value, axis) => run('AllGather', [value], { axis })[0],
    reduceScatter: (value, reduction, axis) => run('ReduceScatter', [value], { reduction, axis })[0],
    broadcast: (value, root) => run('BroadcastPart', [value], { root })[0],
    allToAll: (value, split_axis, concat_axis) => run('AllToAll', [value], { split_axis, concat_axis })[0],
  };
}

export const { allReduce, allGather, reduceScatter, broadcast, allToAll } = collectivesOf((op, inputs, attrs) => {
  const [first] = inputs;
  if (isValue(first)) return runInScope(first.context, op, inputs, attrs);
  throw invalid(`${op}: the value is ${show(first)}. Give a tensor or a variable on a parallel device.`);
});

const CONTEXT = option.rule(
  'the context',
  (value) => typeof (value as Partial<Context> | null)?.execute === 'function',
);

/** An int32 scalar that is k on component k of the parallel device whose scope this is. */
export function replicaIds(ctx: Context): Tensor {
  checkValue('replicaIds', 'the argument', ctx, CONTEXT);
  return runInScope(ctx, 'ReplicaIds', [])[0];
}

function runInScope(ctx: Context, op: string, inputs: readonly Operand[], attrs?: Attrs): Tensor[] {
  try {
    return ctx.execute(op, inputs, attrs);
  } catch (error) {
    // The ops come with the first parallel device, so until then they are not found.
    if (!(error instanceof StatusError) || error.code !== 'NOT_FOUND' || error.device !== undefined) throw error;
    throw invalid(`${op}: the context has no parallel device. Register one, and give this a tensor on it.`);
  }
}
