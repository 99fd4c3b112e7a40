// The steps of a random program, on square matrices of small whole numbers, so that no order of arithmetic rounds.
import type { Context, Tensor } from 'tensoryard';
import type { ParallelHandle } from 'tensoryard/devices/parallel';
import * as ops from 'tensoryard/ops';

const pick = <T>(list: readonly T[], n: number): T => list[n % list.length];
export const small = (x: Tensor): Tensor => ops.maximum(ops.minimum(x, 9), -9);

/** What each replica does by itself. `n` is a random whole number. */
export const LOCAL: Record<string, (a: Tensor, b: Tensor, n: number, ctx: Context) => Tensor> = {
  unary: (a, _, n) => pick([ops.neg, ops.abs, ops.relu, ops.identity], n)(a),
  binary: (a, b, n) => small(pick([ops.add, ops.sub, ops.mul, ops.squaredDifference], n)(a, b)),
  product: (a, b, n) => ops.sub(ops.mod(ops.matMul(a, b, { transposeB: n % 2 === 1 }), 19), 9),
  reduce: (a, b, n) => small(ops.sub(b, pick([ops.sum, ops.max], n)(a, (n >> 1) % 2, { keepDims: true }))),
  select: (a, b) => ops.where(ops.less(a, b), ops.neg(a), b),
  integers: (a, _, n) => ops.cast(ops.floorDiv(ops.cast(a, pick(['int32', 'int64'] as const, n)), 2), 'float32'),
  rearrange: (a, _, n) => (n % 2 ? ops.transpose(a) : ops.reshape(ops.reverse(ops.reshape(a, [-1])), a.shape)),
  splice: (a) => ops.concat(ops.split(a, [1, a.shape[0] - 1]).reverse()),
  gradient(a, b, _, ctx) {
    const [tape, x] = [ctx.tape(), ops.identity(a)];
    tape.watch(x);
    const loss = tape.record(() => ops.sum(ops.mul(ops.relu(x), ops.add(x, b))));
    return small(tape.gradient(loss, x)!);
  },
};

interface Collective {
  run(mesh: ParallelHandle, x: Tensor, n: number): Tensor;
  /** The same on a plain list of parts. */
  model(parts: readonly Tensor[], n: number): Tensor[];
}

export const COLLECTIVES: Record<string, Collective> = {
  allReduce: {
    run: (mesh, x, n) => small(mesh.allReduce(x, pick(['sum', 'min'], n))),
    model: (parts, n) => parts.map(() => small(parts.reduce((a, b) => pick([ops.add, ops.minimum], n)(a, b)))),
  },
  broadcast: {
    run: (mesh, x, n) => mesh.broadcast(x, n % mesh.replicas.length),
    model: (parts, n) => parts.map(() => ops.identity(pick(parts, n))),
  },
  scatterAndGather: {
    run: (mesh, x, n) => mesh.allGather(mesh.reduceScatter(x, 'max', n % 2), n % 2),
    model: (parts) => parts.map(() => ops.identity(parts.reduce((a, b) => ops.maximum(a, b)))),
  },
};
