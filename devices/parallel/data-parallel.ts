// Training and inference on a batch that is split among the replicas.
import {
  checkOptions,
  checkValue,
  formatSpec,
  invalid,
  isFloat,
  isTensor,
  isVariable,
  option,
  shortName,
  show,
  type Operand,
  type Tensor,
  type ValueType,
  type Variable,
} from '../../sdk/index.js';
import { equal, expandDims, greater, isNaN, logicalAnd, mean, mul, reshape, sum, where } from '../../sdk/ops/index.js';
import { evenLengths } from './boundary.js';
import type { ParallelHandle } from './methods.js';
import { isValue, valuesIn, withValues, type Nested, type Tensors } from './structure.js';

export interface DataParallelOptions<Variables extends Nested<Variable>, Batch extends Tensor[]> {
  /** From a shard of each tensor of the batch, the mean loss of its examples, or the loss of each. */
  readonly loss: (...shards: Batch) => Tensor;
  /** On the parallel device, with equal replicas. */
  readonly variables: Variables;
  /** Gets the whole batch's gradients, in the structure of `variables`; null for one that the loss does not use. */
  readonly optimizer: { apply(gradients: NoInfer<Tensors<Variables, Tensor | null>>): void };
}

/** Takes a whole batch, with the examples along axis 0. */
export type BatchFunction<Batch extends Tensor[], Result> = (...batch: { [K in keyof Batch]: Operand }) => Result;

const MESH = option.rule('the handle that ctx.register gave for a parallel device', (value) =>
  Array.isArray((value as Partial<ParallelHandle> | null)?.replicas),
);
const OPTIMIZER = option.rule(
  'an object with apply(gradients), such as the result of sgd or adam',
  (value) => option.object.accepts(value) && typeof (value as { apply?: unknown }).apply === 'function',
);
const OPTIONS = {
  loss: option.required(option.function),
  variables: option.required(
    option.rule('a variable, or arrays and objects of them', (value) => typeof value === 'object'),
  ),
  optimizer: option.required(OPTIMIZER),
};

/**
 * A training step that shards its batch, differentiates, all-reduces and updates, with the result that one device
 * would get from the whole batch. It returns that batch's mean loss, on the host, and frees all other tensors.
 */
export function dataParallelStep<Variables extends Nested<Variable>, Batch extends Tensor[]>(
  mesh: ParallelHandle,
  options: DataParallelOptions<Variables, Batch>,
): BatchFunction<Batch, Tensor> {
  const name = 'dataParallelStep';
  checkValue(name, 'the device', mesh, MESH);
  checkOptions(name, options, OPTIONS);
  const { loss, variables, optimizer } = options;
  const sources = valuesIn(name, variables).map((variable) => checkReplicated(mesh, variable));
  const ctx = mesh.context;

  return onShards<Batch, Tensor>(name, mesh, (shards, examples) => {
    using tape = ctx.tape();
    tape.watch(sources);
    const shardLoss = tape.record(() => meanLoss(loss(...shards)));
    // Each shard counts by its share of the examples.
    const shares = evenLengths(examples, mesh.replicas.length).map((length) => length / examples);
    const dtype = shardLoss.dtype as ValueType;
    const share = reshape(mesh.shard(ctx.tensor(shares, { dtype, device: 'CPU:0' })), []);
    // The mean of an empty shard is NaN, which a share of zero would not remove.
    const counted = (value: Tensor): Tensor => (shares.includes(0) ? where(greater(share, 0), value, 0) : value);

    const gradients = tape.gradient(shardLoss, sources, { upstream: share });
    const connected = gradients.filter((gradient) => gradient !== null);
    if (connected.length === 0) {
      throw invalid(`${name}: the loss depends on none of the variables. Compute it from them inside the function.`);
    }
    // Only its NaNs go from an empty shard's gradient: the rest came to it through a collective.
    const usable = (gradient: Tensor): Tensor => where(logicalAnd(equal(share, 0), isNaN(gradient)), 0, gradient);
    const totals = mesh.allReduce(shares.includes(0) ? connected.map(usable) : connected);
    const update = gradients.map((gradient) => gradient && totals.shift());
    optimizer.apply(withValues(variables, update) as Tensors<Variables, Tensor | null>);
    const losses = mesh.gather(expandDims(counted(mul(shardLoss, share))));
    return ctx.device(losses.device, () => sum(losses));
  });
}

/** A function that shards its batch, runs `model` on every replica, and gathers each tensor of the result on the host. */
export function shardedInference<Batch extends Tensor[], Result extends Nested<Tensor>>(
  mesh: ParallelHandle,
  model: (...shards: Batch) => Result,
): BatchFunction<Batch, Result> {
  const name = 'shardedInference';
  checkValue(name, 'the device', mesh, MESH);
  checkValue(name, 'the model', model, option.function);
  return onShards<Batch, Result>(name, mesh, (shards) => {
    const result = model(...shards);
    const outputs = result instanceof Promise ? [result] : valuesIn(name, result);
    const gathered = outputs.map((output) => {
      if (isTensor(output) && output.shape.length > 0) return mesh.gather(output);
      throw invalid(
        `${name}: the model returned ${show(output)}. Return tensors with the examples along axis 0, without awaiting.`,
      );
    });
    return withValues(result, gathered) as Result;
  });
}

/** Runs `work` in the scope of the shards, which is a wrapper's if the caller is inside one. */
function onShards<Batch extends Tensor[], Result>(
  name: string,
  mesh: ParallelHandle,
  work: (shards: Batch, examples: number) => Result,
): BatchFunction<Batch, Result> {
  const ctx = mesh.context;
  return (...batch) => {
    const lengths = batch.map((value) =>
      isValue(value) ? value.shape[0] : (value as Partial<ArrayLike<unknown>> | null)?.length,
    );
    const [examples] = lengths;
    if (!examples || lengths.some((length) => length !== examples)) {
      throw invalid(`${name}: the batch is ${show(batch)}. Give tensors with one length, at least 1, along axis 0.`);
    }
    return ctx.tidy(() => {
      const shards = batch.map((value) => mesh.shard(value)) as Batch;
      return ctx.device(shards[0].device, () => work(shards, examples));
    });
  };
}

function checkReplicated(mesh: ParallelHandle, variable: unknown): Variable {
  if (isVariable(variable) && variable.handle.backingDevice === mesh.name && isFloat(variable.dtype)) return variable;
  throw invalid(
    `dataParallelStep: ${show(variable)} is not a float variable on ${shortName(mesh.name)}. ` +
      `Make each with ctx.variable(mesh.replicate(value)).`,
  );
}

function meanLoss(loss: unknown): Tensor {
  if (isTensor(loss) && isFloat(loss.dtype)) return loss.shape.length === 0 ? loss : mean(loss);
  const found = isTensor(loss) ? formatSpec(loss) : show(loss);
  throw invalid(`dataParallelStep: the loss function returned ${found}. Return one float tensor, without awaiting.`);
}
