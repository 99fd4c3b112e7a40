// Random programs of small whole numbers, and a way to run them traced or op by op.
import fc from 'fast-check';
import { isFloat, sizeOf, type Context, type DType, type Tensor, type Variable } from 'tensoryard';
import type { ParallelHandle } from 'tensoryard/devices/parallel';
import * as ops from 'tensoryard/ops';
import { download } from '../ops/support.js';
import { seededRandom } from '../support/core.js';

interface World {
  readonly ctx: Context;
  readonly variables: readonly Variable[];
  readonly devices: readonly string[];
  readonly mesh: ParallelHandle | undefined;
}

/** Every value broadcasts to `[rows, columns]`. `n` is a random whole number. */
type Move = (a: Tensor, b: Tensor, n: number, world: World) => Tensor;

const DTYPES: DType[] = ['float32', 'float32', 'float64', 'int32', 'int64', 'bool'];
export const pick = <T>(list: readonly T[], n: number): T => list[n % list.length];
const as = (x: Tensor, dtype: DType): Tensor => (x.dtype === dtype ? x : ops.cast(x, dtype));
const numeric = (x: Tensor): Tensor => (x.dtype === 'bool' ? ops.cast(x, 'int32') : x);
const float = (x: Tensor): Tensor => (x.dtype === 'float64' ? x : as(x, 'float32'));
const matrix = (x: Tensor): Tensor => ops.reshape(x, [x.shape.at(-2) ?? 1, x.shape.at(-1) ?? 1]);
/** Values stay small whole numbers, so that no order of arithmetic rounds. */
const small = (x: Tensor): Tensor => ops.maximum(ops.minimum(x, 9), -9);
const paired = (op: (a: Tensor, b: Tensor) => Tensor) => (a: Tensor, b: Tensor) =>
  op(numeric(a), as(b, numeric(a).dtype));

const MOVES: Record<string, Move> = {
  unary: (a, _, n) => pick([ops.neg, ops.abs, ops.sign, ops.identity, ops.zerosLike], n)(numeric(a)),
  activation: (a, _, n) => pick([ops.relu, ops.relu6, ops.floor], n)(float(a)),
  arithmetic: (a, b, n) => small(paired(pick([ops.add, ops.sub, ops.mul, ops.squaredDifference], n))(a, b)),
  extreme: (a, b, n) => paired(pick([ops.maximum, ops.minimum], n))(a, b),
  literal: (a, _, n) => ops.sub((n % 5) - 2, numeric(a)),
  power: (a, _, n) => small(ops.round(ops.pow(float(a), 2 + (n % 2)))),
  divide: (a, _, n) => pick([ops.floorDiv, ops.mod], n)(numeric(a), 3),
  compare: (a, b, n) => paired(pick([ops.less, ops.equal, ops.greaterEqual], n))(a, b),
  logic: (a, b, n) => pick([ops.logicalAnd, ops.logicalOr], n)(as(a, 'bool'), ops.logicalNot(as(b, 'bool'))),
  select: (a, b, n) => ops.where(as(a, 'bool'), numeric(b), n % 3),
  cast: (a, _, n) => ops.cast(a, pick(DTYPES, n)),
  reduce: (a, _, n) =>
    small(pick([ops.sum, ops.max, ops.min], n)(matrix(numeric(a)), (n >> 2) % 2, { keepDims: true })),
  total: (a) => small(ops.sum(numeric(a))),
  reshape: (a) => ops.reshape(ops.neg(ops.reshape(numeric(a), [-1])), a.shape),
  reverse: (a, _, n) => ops.reverse(matrix(a), [n % 2]),
  product(a, b) {
    const x = matrix(float(a));
    const gram = small(ops.matMul(x, x, { transposeA: true }));
    return small(ops.add(ops.matMul(x, gram), as(b, x.dtype)));
  },
  constant: (a, _, n, { ctx }) => ops.add(float(a), ops.neg(ops.fill(ctx, a.shape, n % 3, float(a).dtype))),
  copy: (a, _, n, { devices }) => a.to(pick(devices, n)),
  scope: (a, b, n, { ctx, devices }) => ctx.device(pick(devices, n), () => paired(ops.maximum)(a, b)),
  replica: (a, _, __, { mesh }) => (mesh ? ops.sub(numeric(a), as(mesh.replicaIds(), numeric(a).dtype)) : a),
  collective: (a, _, n, { mesh }) => (mesh ? small(mesh.allReduce(numeric(a), pick(['sum', 'max'], n))) : a),
  read: (_a, _b, n, { variables }) => pick(variables, n).read(),
  write(a, _, n, { variables }) {
    const variable = pick(variables, n);
    const value = ops.broadcastTo(as(a, variable.dtype as DType), variable.shape);
    variable[pick(['assign', 'assignAdd', 'assignSub'] as const, n >> 1)](value);
    if ((n >> 1) % 3 > 0) variable.assign(small(variable.read()));
    return a;
  },
};

/** Moves that a CPU device reads in place, or takes whole. Each gives whole numbers too. */
const LAYER_MOVES: Record<string, Move> = {
  transposed(a, _, n) {
    const x = matrix(float(a));
    return small(
      ops.matMul(small(ops.matMul(x, ops.transpose(x))), ops.transpose(ops.transpose(x), n % 2 ? [1, 0] : [-1, 0])),
    );
  },
  halves(a, b) {
    const x = matrix(ops.add(float(a), as(b, float(a).dtype)));
    const [left, right] = ops.split(ops.concat([x, ops.neg(x)], 1), 2, 1);
    return small(ops.matMul(left, small(ops.matMul(left, right, { transposeA: true }))));
  },
  // Each query sees its own key alone.
  attention(a, b, n, { ctx }) {
    const x = matrix(small(ops.add(float(a), as(b, float(a).dtype))));
    const [rows, columns] = x.shape;
    const heads = ops.transpose(ops.reshape(ops.concat([x, ops.neg(x)], 1), [1, rows, 2, columns]), [0, 2, 1, 3]);
    const own = ctx.tensor(
      Uint8Array.from({ length: rows * rows }, (_, i) => Number(i % (rows + 1) === 0)),
      { dtype: 'bool', shape: [rows, rows] },
    );
    const mixed = ops.attention(heads, heads, heads, { mask: own, causal: n % 2 === 0 });
    return ops.max(ops.reshape(ops.transpose(mixed, [0, 2, 1, 3]), [rows, 2, columns]), 1);
  },
};

/** Operands count back from the newest value, mostly not far, so that there are chains to fuse. */
const back = fc.oneof({ arbitrary: fc.nat(1), weight: 3 }, { arbitrary: fc.nat(20), weight: 1 });
const stepOf = (moves: string[]) =>
  fc.record({ move: fc.constantFrom(...moves), a: back, b: back, n: fc.nat(59), repeats: fc.boolean() });

export interface Size {
  readonly min: number;
  readonly max: number;
  /** Whether `LAYER_MOVES` are among the moves. */
  readonly layers?: boolean;
}

export const programs = (size: Size) =>
  fc.record({
    rows: fc.integer(size),
    columns: fc.integer(size),
    dtypes: fc.array(fc.constantFrom(...DTYPES), { minLength: 4, maxLength: 4 }),
    steps: fc.array(stepOf(Object.keys({ ...MOVES, ...(size.layers && LAYER_MOVES) })), {
      minLength: 1,
      maxLength: 20,
      size: 'max',
    }),
    taped: fc.boolean(),
    results: fc.array(back, { maxLength: 3 }),
  });
export type Program = ReturnType<typeof programs> extends fc.Arbitrary<infer Value> ? Value : never;

export function randomIntegers(ctx: Context, shape: number[], dtype: DType, random: () => number): Tensor {
  return as(
    ctx.tensor(
      Float32Array.from({ length: sizeOf(shape) }, () => Math.floor(random() * 7) - 3),
      { shape },
    ),
    dtype,
  );
}

/** The results of some calls, with their gradients if taped, and the variables afterwards, and where each is. */
export function run(
  ctx: Context,
  devices: string[],
  { rows, columns, dtypes, steps, taped, results }: Program,
  traces: boolean,
  mesh?: ParallelHandle,
  calls = 2,
) {
  return ctx.tidy(() => {
    const random = seededRandom(rows * columns);
    const make = (shape: number[], dtype: DType) => randomIntegers(ctx, shape, dtype, random);
    using first = ctx.variable(make([rows, columns], 'float32'));
    using second = ctx.variable(make([rows, columns], 'float64'), { device: devices.at(-1) });
    const [world, captured] = [{ ctx, devices, mesh, variables: [first, second] }, make([1, columns], 'float32')];
    const body = (...args: Tensor[]) => {
      const values = [captured, ...args];
      const at = (distance: number) => values.at(-1 - (distance % values.length))!;
      for (const { move, a, b, n, repeats } of steps) {
        const operands = [at(a), at(b)] as const;
        for (let i = 0; i <= Number(repeats); i++)
          values.push((MOVES[move] ?? LAYER_MOVES[move])(...operands, n, world));
      }
      return [0, ...results].map(at);
    };
    using traced = ctx.fn(body);
    const shapes = [[], [rows, 1], [columns], [rows, columns]];
    const call = (): Tensor[] => {
      const args = shapes.map((shape, i) => make(shape, dtypes[i]));
      const f = () => (traces ? traced : body)(...args);
      if (!taped) return f();
      const [tape, sources] = [ctx.tape(), [captured, ...args].filter(({ dtype }) => isFloat(dtype))];
      for (const source of sources) tape.watch(source);
      const outputs = tape.record(f);
      const targets = [captured, ...outputs.filter(({ dtype }) => isFloat(dtype))];
      const gradients = tape.gradient(targets, [...sources, first, second]);
      return [...outputs, ...gradients.map((gradient) => gradient ?? ctx.tensor('none'))];
    };
    return [...Array.from({ length: calls }, call).flat(), first.read(), second.read()]
      .flatMap((tensor) => mesh?.unpack(tensor) ?? tensor)
      .map((tensor) => ({
        ...download(tensor),
        device: tensor.device,
      }));
  });
}

/** Gradients are not whole numbers: a tie in a maximum is shared out. */
export const toleranceFor = ({ taped }: Program) => (taped ? { rtol: 1e-4, atol: 1e-3 } : { rtol: 0, atol: 0 });
