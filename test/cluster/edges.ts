// Valid calls at the edges of what TensorFlow's kernels take: many axes, dilation, uneven strides and empty tensors.
import type { Context, Tensor } from 'tensoryard';
import * as ops from 'tensoryard/ops';
import { sizeOf } from 'tensoryard/sdk';

type Edge = (make: (...shape: number[]) => Tensor, ctx: Context) => Tensor | Tensor[];

export function maker(ctx: Context): (...shape: number[]) => Tensor {
  return (...shape) =>
    ctx.tensor(
      Float32Array.from({ length: sizeOf(shape) }, (_, i) => Math.sin(7 * i + shape.length)),
      { shape },
    );
}

/** The result, and its gradients. */
function differentiated(ctx: Context, op: string, inputs: Tensor[], attrs: object): Tensor[] {
  const tape = ctx.tape();
  tape.watch(inputs);
  const y = tape.record(() => ops.square(ctx.execute(op, inputs, { ...attrs })[0]));
  return [y, ...(tape.gradient([y], inputs) as Tensor[])];
}

export const EDGES = new Map<string, Edge>();

for (const rank of [5, 6, 7, 8, 9]) {
  const list = <T>(item: (axis: number) => T): T[] => Array.from({ length: rank }, (_, axis) => item(axis));
  const [full, odd, even] = [list(() => 2), list((axis) => 1 + (axis % 2)), list((axis) => 2 - (axis % 2))];
  const byRank: Record<string, Edge> = {
    AddV2: (make) => ops.add(make(...odd), make(...even)),
    Less: (make) => ops.less(make(...odd), make(...full)),
    SelectV2: (make) => ops.where(ops.less(make(...odd), 0), make(...even), make(...full)),
    BroadcastTo: (make) => ops.broadcastTo(make(...odd), full),
    BatchMatMulV2: (make) => ops.matMul(make(...odd, 2, 2), make(...even, 2, 2)),
    ArgMax: (make) => [ops.argMax(make(...full), 2), ops.argMin(make(...full), 2)],
    Sum: (make) => ops.sum(make(...full), [0, 2, 4]),
    Transpose: (make) =>
      ops.transpose(
        make(...full),
        list((axis) => rank - 1 - axis),
      ),
    Tile: (make) => ops.tile(make(...odd), even),
    Pad: (make, ctx) => ctx.execute('Pad', [make(...odd), list(() => [0, 1])]),
    PadV2: (make, ctx) => ctx.execute('PadV2', [make(...odd), list(() => [0, 1]), 3]),
    Slice: (make, ctx) => ctx.execute('Slice', [make(...full), list(() => 0), odd]),
    StridedSlice: (make, ctx) => {
      const [tape, x] = [ctx.tape(), make(...full)];
      tape.watch(x);
      const [y] = tape.record(() => ctx.execute('StridedSlice', [x, list(() => 0), full, odd]));
      return [y, tape.gradient([y], [x])[0]!];
    },
    ReverseV2: (make, ctx) => ctx.execute('ReverseV2', [make(...full), [0, 2, 4]]),
    Where: (make) => ops.argWhere(ops.less(make(...odd), 0)),
    Softmax: (make) => [ops.softmax(make(...full)), ops.biasAdd(make(...full), make(2)), ops.cumsum(make(...full))],
  };
  for (const [op, edge] of Object.entries(byRank)) EDGES.set(`${op} with ${rank} axes`, edge);
}

const WINDOWS = {
  dilated: { image: [1, 7, 7, 2], strides: [1, 1, 1, 1], dilations: [1, 2, 2, 1] },
  'dilated and strided': { image: [1, 7, 7, 2], strides: [1, 2, 2, 1], dilations: [1, 2, 2, 1] },
  'uneven strides': { image: [1, 7, 7, 2], strides: [1, 2, 1, 1] },
  'an empty batch': { image: [0, 4, 4, 2], strides: [1, 1, 1, 1] },
  'no result': { image: [1, 1, 1, 2], strides: [1, 1, 1, 1] },
  'explicit padding': {
    image: [1, 4, 4, 2],
    strides: [1, 1, 1, 1],
    padding: 'EXPLICIT',
    explicit_paddings: [0, 0, 1, 0, 1, 1, 0, 0],
  },
};
for (const [name, { image, ...rest }] of Object.entries(WINDOWS)) {
  const attrs = { padding: 'VALID', ...rest };
  for (const op of ['Conv2D', 'DepthwiseConv2dNative'])
    EDGES.set(`${op}, ${name}`, (make, ctx) => differentiated(ctx, op, [make(...image), make(2, 2, 2, 3)], attrs));
  for (const op of 'dilations' in attrs ? [] : 'explicit_paddings' in attrs ? ['MaxPool'] : ['MaxPool', 'AvgPool'])
    EDGES.set(`${op}, ${name}`, (make, ctx) =>
      differentiated(ctx, op, [make(...image)], { ...attrs, ksize: [1, 2, 2, 1] }),
    );
}

const OTHERS: Record<string, Edge> = {
  'integer Round': (_, ctx) => ops.round(ctx.tensor(Int32Array.from({ length: 100 }, (_, i) => i - 50))),
  'integer RealDiv': (_, ctx) => ops.div(ctx.tensor(Int32Array.from({ length: 100 }, (_, i) => i - 50)), 7),
  'the least integer over -1': (_, ctx) => {
    const least = ctx.tensor(Int32Array.of(-(2 ** 31), 5));
    return [ops.floorDiv(least, -1), ops.mod(least, -1)];
  },
  'Where of a scalar': (_, ctx) => ops.argWhere(ctx.tensor(true)),
  'ClipByValue with bounds of its own shape': (make) => ops.clipByValue(make(2, 3), ops.sub(make(2, 3), 1), 0.5),
  'empty reductions': (make) => [ops.sum(make(0, 3), 0), ops.max(make(0, 3), 0), ops.mean(make(0, 3), 0)],
  'empty products': (make) => [ops.matMul(make(2, 0), make(0, 3)), ops.softmax(make(2, 0))],
  'empty resizing': (make, ctx) => ctx.execute('ResizeBilinear', [make(0, 2, 2, 1), [3, 3]]),
};
for (const [name, edge] of Object.entries(OTHERS)) EDGES.set(name, edge);
