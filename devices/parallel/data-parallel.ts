// Training and inference on a batch that is split among the replicas.
import { onRejection, ReplicaCheck } from '../../kit/index.js';
import {
  checkOptions,
  checkValue,
  formatSpec,
  invalid,
  isFloat,
  isTensor,
  isVariable,
  isThenable,
  option,
  shortName,
  show,
  type Tensor,
  type ValueType,
  type Variable,
} from '../../sdk/index.js';
import { add, equal, expandDims, isNaN, logicalAnd, mean, mul, reshape, sum, where } from '../../sdk/ops/index.js';
import type { ParallelHandle } from './methods.js';
import { isSharded } from './sharded-variables.js';
import { gatherPasses, onShards, type BatchFunction, type Pass } from './shards.js';
import { valuesIn, withValues, type Nested, type Tensors } from './structure.js';

export interface DataParallelOptions<Variables extends Nested<Variable>, Batch extends unknown[]> {
  /** From a shard of each tensor of the batch, the mean loss of its examples, or the loss of each. */
  readonly loss: (...shards: Batch) => Tensor;
  /** On the parallel device, with equal replicas. */
  readonly variables: Variables;
  /** Gets the whole batch's gradients, in the structure of `variables`; null for one that the loss does not use. */
  readonly optimizer: { apply(gradients: NoInfer<Tensors<Variables, Tensor | null>>): void };
}

const MESH = option.rule('the handle that ctx.register gave for a parallel device', (value) =>
  Array.isArray((value as Partial<ParallelHandle> | null)?.replicas),
);

function checkHandle(where: string, handle: unknown): void {
  if (typeof (handle as { distribute?: unknown } | null)?.distribute === 'function')
    throw invalid(
      `${where}: the device is a mesh, which needs no ${where}. Split the batch with mesh.distribute, and write the code as for one device.`,
    );
  checkValue(where, 'the device', handle, MESH);
}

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
 * would get from the whole batch. It returns that batch's mean loss, on CPU:0, and frees all other tensors.
 */
export function dataParallelStep<Variables extends Nested<Variable>, Batch extends unknown[] = Tensor[]>(
  mesh: ParallelHandle,
  options: DataParallelOptions<Variables, Batch>,
): BatchFunction<Batch, Tensor> {
  const name = 'dataParallelStep';
  checkHandle(name, mesh);
  checkOptions(name, options, OPTIONS);
  const { loss, variables, optimizer } = options;
  const sources = valuesIn(name, variables).map((variable) => checkReplicated(mesh, variable));
  const ctx = mesh.context;

  const replicas = new ReplicaCheck(name, sources);

  /** Each replica's share of the loss and of its gradients. */
  const contribute = ({ shards, lengths, examples }: Pass<Batch>): (Tensor | null)[] => {
    using tape = ctx.tape();
    tape.watch(sources);
    const shardLoss = tape.record(() => meanLoss(loss(...shards)));
    const shares = lengths.map((length) => length / examples);
    const dtype = shardLoss.dtype as ValueType;
    const share = reshape(mesh.shard(ctx.tensor(shares, { dtype, device: 'CPU:0' })), []);
    const gradients = tape.gradient(shardLoss, sources, { upstream: share });
    if (!shares.includes(0)) return [mul(shardLoss, share), ...gradients];
    // The mean of an empty shard is NaN, and stays so when multiplied by a share of zero. Only the NaNs are cleared:
    // the rest of that shard's gradient came from other replicas through a collective, and still counts.
    const clearNaNs = (value: Tensor): Tensor => where(logicalAnd(equal(share, 0), isNaN(value)), 0, value);
    return [mul(shardLoss, share), ...gradients].map((value) => value && clearNaNs(value));
  };

  const update = (passes: readonly (Tensor | null)[][]): Tensor => {
    const [weighted, ...gradients] = passes.reduce((sums, terms) =>
      sums.map((total, i) => (total && terms[i] ? add(total, terms[i]) : (total ?? terms[i]))),
    );
    const connected = gradients.filter((gradient) => gradient !== null);
    if (connected.length === 0) {
      throw invalid(`${name}: the loss depends on none of the variables. Compute it from them inside the function.`);
    }
    const totals = mesh.allReduce(connected).reverse();
    const whole = gradients.map((gradient) => gradient && totals.pop());
    optimizer.apply(withValues(variables, whole) as Tensors<Variables, Tensor | null>);
    const losses = mesh.gather(expandDims(weighted!));
    return ctx.device(losses.device, () => sum(losses));
  };

  const step = onShards(name, mesh, contribute, update);
  return (...batch) => {
    const sharded = sources.findIndex(isSharded);
    if (sharded < 0) return replicas.guard(() => step(...batch));
    throw invalid(
      `${name}: variable ${sharded}, ${formatSpec(sources[sharded])}, is sharded, so its replicas differ in what they stand for. ` +
        `Make each variable with ctx.variable(parallel.replicate(value)). For sharded variables, write the step with a tape.`,
    );
  };
}

/** A function that shards its batch, runs `model` on every replica, and gathers each tensor of the result on CPU:0. */
export function shardedInference<Batch extends unknown[] = Tensor[], Result extends Nested<Tensor> = Nested<Tensor>>(
  mesh: ParallelHandle,
  model: (...shards: Batch) => Result,
): BatchFunction<Batch, Result> {
  const name = 'shardedInference';
  checkHandle(name, mesh);
  checkValue(name, 'the model', model, option.function);
  const infer = (pass: Pass<Batch>): { result: Result; rows: Tensor[] } => {
    const result = model(...pass.shards);
    const rows = (isThenable(result) ? [result] : valuesIn(name, result)).map((output) => {
      if (isTensor(output) && output.shape.length > 0) return output;
      onRejection(output, () => undefined);
      throw invalid(
        `${name}: the model returned ${show(output)}. Return tensors with the examples along axis 0, without awaiting.`,
      );
    });
    return { result, rows };
  };
  return onShards(name, mesh, infer, (outcomes, passes) => {
    const [{ result, rows }] = outcomes;
    const gathered = rows.map((_, i) =>
      gatherPasses(
        mesh,
        passes,
        outcomes.map(({ rows }) => rows[i]),
      ),
    );
    return withValues(result, gathered) as Result;
  });
}

function checkReplicated(mesh: ParallelHandle, variable: unknown): Variable {
  if (isVariable(variable) && variable.handle.backingDevice === mesh.name && isFloat(variable.dtype)) return variable;
  throw invalid(
    `dataParallelStep: ${show(variable)} is not a float variable on ${shortName(mesh.name)}. ` +
      `Make each with ctx.variable(parallel.replicate(value)).`,
  );
}

function meanLoss(loss: unknown): Tensor {
  if (isTensor(loss) && isFloat(loss.dtype)) return loss.shape.length === 0 ? loss : mean(loss);
  onRejection(loss, () => undefined);
  const found = isTensor(loss) ? formatSpec(loss) : show(loss);
  throw invalid(`dataParallelStep: the loss function returned ${found}. Return one float tensor, without awaiting.`);
}
