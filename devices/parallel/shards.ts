// Runs a program's function on the shards of a batch, which may be uneven, and never shows it a wrong length.
import { watchLengths } from '../../kit/index.js';
import { invalid, show, type Operand, type OpRecord, type Tensor } from '../../sdk/index.js';
import { concat, gather, split } from '../../sdk/ops/index.js';
import { evenLengths } from './boundary.js';
import type { ParallelHandle } from './methods.js';
import { isValue, zipValues, type Nested } from './structure.js';

/** What a function of a batch is called with, for an argument that it gets as `T`. */
type Given<T> = T extends Tensor ? Operand : Nested<Operand | undefined>;

/** Takes a whole batch, in arrays and objects or not, with the examples along axis 0. Scalars go to every replica. */
export type BatchFunction<Batch extends unknown[], Result> = (
  ...batch: { [K in keyof Batch]: Given<Batch[K]> }
) => Result;

/** One run of the function on all replicas. */
export interface Pass<Batch extends unknown[] = unknown[]> {
  /** The function's arguments. */
  readonly shards: Batch;
  /** The tensors in them that were split. */
  readonly split: readonly Tensor[];
  /** How many examples of its own each replica has in this pass. */
  readonly lengths: readonly number[];
  /** How many examples the whole batch has. */
  readonly examples: number;
  /** Replicas without examples run on a copy of another's. */
  readonly isPadded: boolean;
}

/** Of axis 0. Undefined for a scalar. */
function lengthOf(value: unknown): number | undefined {
  if (isValue(value)) return value.shape.at(0);
  return Array.isArray(value) || ArrayBuffer.isView(value) ? (value as ArrayLike<unknown>).length : undefined;
}

/** The group ops that send no data between replicas. */
const LOCAL_GROUP_OPS = new Set(['Replicate', 'ReplicaIds', 'Shard', 'PackParts']);

/** Whether the op is wrong in a padded pass, as a collective or an assignment is. */
function needsOnePass({ name, role }: OpRecord): boolean {
  return role === 'group' ? !LOCAL_GROUP_OPS.has(name) : role === 'variable' && name.startsWith('Assign');
}

/**
 * Runs `work` on the shards of a batch, and `finish` on its outcomes. One pass is enough, unless the shards are uneven
 * and `work` reads their length: then there is a padded pass for each length. Both functions run in the device scope
 * of the shards, which is a wrapper's if the caller is inside one.
 */
export function onShards<Batch extends unknown[], Outcome, Result>(
  name: string,
  mesh: ParallelHandle,
  work: (pass: Pass<Batch>) => Outcome,
  finish: (outcomes: Outcome[], passes: readonly Pass[]) => Result,
): BatchFunction<Batch, Result> {
  const ctx = mesh.context;
  const count = mesh.replicas.length;

  const run = (batch: readonly unknown[], whole: Pass<Batch>): Result => {
    const { lengths, examples } = whole;
    if (examples % count === 0) return finish([work(whole)], [whole]);
    const refusal = (why: string): Error =>
      invalid(
        `${name}: the batch of ${examples} is uneven among ${count} replicas, and the function reads a length that differs between them${why}. ` +
          `Give a multiple of ${count} examples, or do without the length: use mean, -1 in a reshape, or sum(onesLike(x)).`,
      );
    const refuseOp = (op: string): Error => refusal(`, which cannot be combined with ${op}`);
    let onePassOp: string | undefined;
    const first = watchLengths(whole.split, () => ctx.tidy(() => work(whole), { spareDevices: true }), {
      beforeOp: (record) => void (onePassOp ??= needsOnePass(record) ? record.name : undefined),
    });
    if (first) return finish([first.result], [whole]);
    if (onePassOp) throw refuseOp(onePassOp);

    const passes = [...new Set(lengths)].flatMap((length) => (length > 0 ? paddedPass(batch, whole, length) : []));
    const outcomes = passes.map((pass) => {
      const outcome = watchLengths(pass.split, () => ctx.tidy(() => work(pass), { spareDevices: true }), {
        beforeOp(record) {
          if (needsOnePass(record)) throw refuseOp(record.name);
        },
      });
      if (outcome) return outcome.result;
      throw refusal(' even when their shards are equal');
    });
    return finish(outcomes, passes);
  };

  const distribute = (
    batch: readonly unknown[],
    shard: (value: Operand) => Tensor,
  ): Pick<Pass<Batch>, 'shards' | 'split'> => {
    const split: Tensor[] = [];
    const place = (value: unknown): unknown => {
      if (lengthOf(value) !== undefined) return split[split.push(shard(value as Operand)) - 1];
      return isValue(value) ? mesh.replicate(value) : value;
    };
    return { shards: batch.map((arg) => zipValues(name, [arg], ([value]) => place(value))) as Batch, split };
  };

  /** The pass of the replicas whose shards have `length` examples. */
  const paddedPass = (batch: readonly unknown[], { lengths: all, examples }: Pass, length: number): Pass<Batch> => {
    let next = 0;
    const starts = all.map((each) => (next += each) - each);
    const rows = Int32Array.from({ length: count * length }, (_, i) => {
      const k = Math.floor(i / length);
      return starts[all[k] === length ? k : all.indexOf(length)] + (i % length);
    });
    const shards = distribute(batch, (given) => {
      const value = isValue(given) ? given : ctx.tensor(given, { device: 'CPU:0' });
      return mesh.shard(ctx.device(value.device, () => gather(value, rows)));
    });
    return { ...shards, lengths: all.map((each) => (each === length ? length : 0)), examples, isPadded: true };
  };

  return (...batch) => {
    const lengths: number[] = [];
    for (const arg of batch) zipValues(name, [arg], ([value]) => lengths.push(...[lengthOf(value) ?? []].flat()));
    const [examples] = lengths;
    if (!examples || lengths.some((length) => length !== examples)) {
      throw invalid(`${name}: the batch is ${show(batch)}. Give tensors with one length, at least 1, along axis 0.`);
    }
    return ctx.tidy(
      () => {
        const whole = {
          ...distribute(batch, (value) => mesh.shard(value)),
          lengths: evenLengths(examples, count),
          examples,
          isPadded: false,
        };
        return ctx.device(whole.split[0].device, () => run(batch, whole));
      },
      { spareDevices: true },
    );
  };
}

/** On CPU:0, the rows that each replica has computed from its own examples. `outputs` has one tensor for each pass. */
export function gatherPasses(mesh: ParallelHandle, passes: readonly Pass[], outputs: readonly Tensor[]): Tensor {
  if (!passes[0].isPadded) return mesh.gather(outputs[0]);
  const gathered = outputs.map((output) => mesh.gather(output));
  const count = mesh.replicas.length;
  return mesh.context.device(gathered[0].device, () => {
    const own = passes.flatMap(({ lengths }, i) => {
      if (outputs[i].shape[0] >= 0) return split(gathered[i], count).filter((_, k) => lengths[k] > 0);
      throw invalid(
        `shardedInference: the model reads the length of an uneven shard, and returns lengths that depend on its values. Give a multiple of ${count} examples.`,
      );
    });
    return concat(own);
  });
}
