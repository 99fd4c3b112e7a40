// The steps of a random program, on square matrices of small whole numbers, so that no order of arithmetic rounds.
import { cond, whileLoop, type Context, type DType, type Tensor } from 'tensoryard';
import type { LayoutSpec, MeshHandle } from 'tensoryard/devices/mesh';
import type { ParallelHandle } from 'tensoryard/devices/parallel';
import * as ops from 'tensoryard/ops';

export const pick = <T>(list: readonly T[], n: number): T => list[n % list.length];
export const small = (x: Tensor): Tensor => ops.maximum(ops.minimum(x, 9), -9);
/** From `-reach` to `reach`. */
const within = (x: Tensor, reach: number): Tensor => ops.sub(ops.mod(x, 2 * reach + 1), reach);
const inDType = (dtype: DType, f: (...operands: Tensor[]) => Tensor, ...operands: Tensor[]): Tensor =>
  // By way of float32, since ONNX has no exact cast from wide integers to bfloat16.
  ops.cast(ops.cast(f(...operands.map((x) => ops.cast(x, dtype))), 'float32'), operands[0].dtype as DType);

/** What each replica does by itself. `n` is a random whole number. */
export const LOCAL: Record<string, (a: Tensor, b: Tensor, n: number, ctx: Context) => Tensor> = {
  unary: (a, _, n) => pick([ops.neg, ops.abs, ops.relu, ops.identity], n)(a),
  binary: (a, b, n) => small(pick([ops.add, ops.sub, ops.mul, ops.squaredDifference], n)(a, b)),
  // Its sums stay under 256, so bfloat16 holds them.
  product: (a, b, n) => within(ops.matMul(within(a, 1), within(b, 3), { transposeB: n % 2 === 1 }), 9),
  reduce: (a, b, n) => small(ops.sub(b, pick([ops.sum, ops.max], n)(a, (n >> 1) % 2, { keepDims: true }))),
  select: (a, b) => ops.where(ops.less(a, b), ops.neg(a), b),
  integers: (a, _, n) => inDType(pick(['int32', 'int64', 'int8'], n), (x) => ops.floorDiv(x, 2), a),
  narrow: (a, b, n) => small(inDType(pick(['float16', 'bfloat16', 'int8'], n), pick([ops.add, ops.mul], n), a, b)),
  overwrite: (a, b, n) => ops.dynamicUpdateSlice(a, ops.slice(b, [0, 0], [1, -1]), Int32Array.of(n % a.shape[0], 0)),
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
  run(group: ParallelHandle, x: Tensor, n: number): Tensor;
  /** The same on a plain list of parts. */
  model(parts: readonly Tensor[], n: number): Tensor[];
}

export const COLLECTIVES: Record<string, Collective> = {
  allReduce: {
    run: (group, x, n) => small(group.allReduce(x, pick(['sum', 'min'], n))),
    model: (parts, n) => parts.map(() => small(parts.reduce((a, b) => pick([ops.add, ops.minimum], n)(a, b)))),
  },
  broadcast: {
    run: (group, x, n) => group.broadcast(x, n % group.replicas.length),
    model: (parts, n) => parts.map(() => ops.identity(pick(parts, n))),
  },
  scatterAndGather: {
    run: (group, x, n) => group.allGather(group.reduceScatter(x, 'max', n % 2), n % 2),
    model: (parts) => parts.map(() => ops.identity(parts.reduce((a, b) => ops.maximum(a, b)))),
  },
};

export const LAYOUTS: LayoutSpec[] = [[], ['x'], [null, 'x'], ['x', 'y'], ['y', 'x'], [['y', 'x']], [null, ['x', 'y']]];

/** Each gives `x` again, by way of other layouts. */
export const RELAYOUTS: Record<string, (mesh: MeshHandle, x: Tensor, n: number) => Tensor> = {
  distribute: (mesh, x, n) => mesh.distribute(x, pick(LAYOUTS, n)),
  byHand: (mesh, x) => mesh.local((part) => mesh.axis('x').allGather(part), { inputs: [['x']], outputs: [[]] })(x),
};

/** Zero on every replica, though nothing can know that before it runs. */
const zeroOf = (x: Tensor): Tensor => ops.cast(ops.minimum(ops.max(ops.abs(x)), 0), 'int32');

interface Control {
  run(f: (x: Tensor) => Tensor, x: Tensor, times: number): Tensor;
  /** The most times that it can apply `f`. */
  readonly most: number;
}

/** Each applies `f` so many times. */
export const CONTROLS: Record<string, Control> = {
  cond: {
    run: (f, x, times) =>
      cond(
        ops.less(zeroOf(x), times),
        () => f(x),
        () => ops.identity(x),
      ),
    most: 1,
  },
  whileLoop: {
    run: (f, x, times) =>
      whileLoop(
        ({ i }) => ops.less(i, times),
        ({ i, y }) => ({ i: ops.add(i, 1), y: f(y) }),
        { i: zeroOf(x), y: x },
      ).y,
    most: 3,
  },
};
