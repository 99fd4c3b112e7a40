// Seeded chains of ops, with transposes and convolutions among them, give what ONNX Runtime gives. Each op then meets
// its inputs in many orders, and as weights as well as tensors.
import { seededRandom } from '../support/core.js';
import { SEED, SOAK } from '../support/soak.js';
import { createContext, type Context } from 'tensoryard';
import { afterAll, beforeAll, test } from 'vitest';
import { float, floats, ints, node, scalar, values, type ModelParts, type Values } from './models.js';
import { expectAsOrt } from './ort.js';

let ctx: Context;
beforeAll(async () => void (ctx = await createContext({ threads: 1 })));
afterAll(() => ctx.close());

interface Named {
  readonly name: string;
  readonly shape: number[];
}

function randomChain(seed: number): { parts: ModelParts; feeds: Record<string, Values> } {
  const random = seededRandom(seed);
  const below = (limit: number) => Math.floor(random() * limit);
  const pick = <T>(options: readonly T[]): T => options[below(options.length)];
  const [nodes, weights] = [[] as object[], {} as Record<string, Values>];
  const weight = (each: Values) => ((weights[`w${Object.keys(weights).length}`] = each), Object.keys(weights).at(-1)!);
  const numbers = (shape: number[]) => weight(floats(shape, below(99), 0.5));
  const emit = (shape: number[], op: string, inputs: string[], attributes = {}): Named => {
    const name = `v${nodes.length}`;
    nodes.push(node(`${name} = ${op}(${inputs.join()})`, attributes));
    return { name, shape };
  };
  const sizeOf = (shape: number[]) => shape.reduce((a, b) => a * b, 1);
  const made: Named[] = [{ name: 'x', shape: Array.from({ length: 3 + below(3) }, () => 1 + below(5)) }];

  const steps: ((x: Named, axis: number, length: number) => Named | undefined)[] = [
    ...[0, 1, 2].map(() => ({ name, shape }: Named) => {
      const perm = shape
        .map((_, axis) => [random(), axis])
        .sort((a, b) => a[0] - b[0])
        .map(([, axis]) => axis);
      return emit(
        perm.map((axis) => shape[axis]),
        'Transpose',
        [name],
        { perm },
      );
    }),
    ({ name, shape }, axis) => {
      const after = axis + 1 < shape.length ? shape.toSpliced(axis, 2, shape[axis] * shape[axis + 1]) : shape;
      const factor = pick([1, 2, 3]);
      const at = after.findIndex((length) => length % factor === 0);
      const split = at >= 0 && below(2) ? after.toSpliced(at, 1, factor, after[at] / factor) : after;
      return emit(split, 'Reshape', [name, weight(ints(...split.with(below(split.length), -1)))]);
    },
    ({ name, shape }, axis) =>
      shape.length < 5 ? emit(shape.toSpliced(axis, 0, 1), 'Unsqueeze', [name, weight(ints(axis))]) : undefined,
    ({ name, shape }, axis) =>
      emit(shape, pick(['Add', 'Mul', 'Sub', 'Max', 'PRelu']), [
        name,
        numbers(shape.slice(axis).map((length) => pick([1, length]))),
      ]),
    (x) =>
      emit(x.shape, pick(['Add', 'Min']), [
        x.name,
        pick(made.filter(({ shape }) => shape.join() === x.shape.join())).name,
      ]),
    ({ name, shape }) => emit(shape, pick(['Tanh', 'HardSwish', 'Softsign', 'Elu']), [name]),
    ({ name, shape }, axis) => emit(shape, pick(['Softmax', 'LogSoftmax']), [name], { axis }),
    ({ name, shape }, axis) => {
      const keepdims = shape.length < 3 ? 1 : below(2);
      return emit(
        keepdims ? shape.with(axis, 1) : shape.toSpliced(axis, 1),
        pick(['ReduceMean', 'ReduceMax', 'ReduceL2']),
        [name, weight(ints(axis - shape.length))],
        { keepdims },
      );
    },
    ({ name, shape }, axis, length) => {
      const step = pick([1, 2, -1, -2]);
      const [start, end] = step > 0 ? [below(length), 99] : [below(length), -99];
      const kept = Math.ceil((step > 0 ? length - start : start + 1) / Math.abs(step));
      return emit(shape.with(axis, kept), 'Slice', [
        name,
        ...[start, end, axis, step].map((each) => weight(ints(each))),
      ]);
    },
    ({ name, shape }, axis, length) =>
      emit(shape.with(axis, 2 * length + 1), 'Concat', [name, numbers(shape.with(axis, 1)), name], { axis }),
    ({ name, shape }, axis, length) => {
      const pads = [below(length), below(length)];
      return emit(
        shape.with(axis, length + pads[0] + pads[1]),
        'Pad',
        [name, weight(ints(...pads)), '', weight(ints(axis))],
        { mode: pick(['constant', 'edge', 'reflect', 'wrap']) },
      );
    },
    ({ name, shape }, axis, length) => {
      const indices = below(2) && shape.length > 2 ? scalar(-1 - below(length), 'int64') : ints(below(length), -1);
      return emit(shape.toSpliced(axis, 1, ...indices.shape), 'Gather', [name, weight(indices)], { axis });
    },
    ({ name, shape }, axis) => emit(shape, 'CumSum', [name, weight(scalar(axis, 'int64'))], { reverse: below(2) }),
    ({ name, shape }) => emit(shape.with(-1, 3), 'MatMul', [name, numbers([shape.at(-1)!, 3])]),
    ({ name, shape }, axis) =>
      sizeOf(shape.slice(axis)) < 8
        ? undefined
        : emit(shape, 'LayerNormalization', [name, numbers(shape.slice(axis))], { axis, epsilon: float(0.1) }),
    ({ name, shape }) => {
      if (shape.length < 3) return undefined;
      const [op, more] = pick([
        ['InstanceNormalization', []],
        ['BatchNormalization', [numbers([shape[1]]), weight(values('float32', [shape[1]], (i) => 1 + i))]],
      ] as const);
      return emit(shape, op, [name, numbers([shape[1]]), numbers([shape[1]]), ...more], { epsilon: float(0.1) });
    },
    ...['Conv', 'Conv', 'ConvTranspose', 'MaxPool', 'AveragePool'].map(
      (op) =>
        ({ name, shape: [batch, channels, ...space] }: Named) => {
          if (space.length < 1 || space.length > 3) return undefined;
          const [sizes, strides] = [
            space.map((length) => 1 + below(Math.min(3, length))),
            space.map(() => 1 + below(2)),
          ];
          const dilations = space.map((length, i) => (2 * sizes[i] - 1 <= length ? 1 + below(2) : 1));
          const pads = [...sizes, ...sizes].map(below);
          const reach = (i: number) => (sizes[i] - 1) * dilations[i] + 1 - pads[i] - pads[i + space.length];
          const window = { kernel_shape: sizes, strides, dilations, pads };
          const lengths = space.map((length, i) =>
            op === 'ConvTranspose'
              ? (length - 1) * strides[i] + reach(i)
              : Math.floor((length - reach(i)) / strides[i]) + 1,
          );
          if (lengths.some((length) => length < 1)) return undefined;
          if (op.endsWith('Pool'))
            return emit(
              [batch, channels, ...lengths],
              op,
              [name],
              op === 'MaxPool' ? window : { ...window, count_include_pad: below(2) },
            );
          const group = pick([1, 2, channels].filter((each) => channels % each === 0));
          const filters = group * (1 + below(2));
          const filter = numbers([
            ...(op === 'Conv' ? [filters, channels / group] : [channels, filters / group]),
            ...sizes,
          ]);
          return emit([batch, filters, ...lengths], op, [name, filter, ...(below(2) ? [numbers([filters])] : [])], {
            ...window,
            group,
          });
        },
    ),
    ({ name, shape }) => {
      if (shape.length !== 4) return undefined;
      const sizes = shape.map((length, axis) => (axis < 2 ? length : 2 + below(7)));
      const coordinate_transformation_mode = pick(['half_pixel', 'asymmetric', 'align_corners', 'pytorch_half_pixel']);
      const mode = pick(['linear', 'cubic']);
      return emit(sizes, 'Resize', [name, '', '', weight(ints(...sizes))], { mode, coordinate_transformation_mode });
    },
  ];

  while (nodes.length < 12) {
    const x = made.at(-1)!;
    const axis = below(x.shape.length);
    const before = nodes.length;
    const next = pick(steps)(x, axis, x.shape[axis]);
    if (next && sizeOf(next.shape) <= 3000) made.push(next);
    else nodes.length = before;
  }
  const outputs = Object.fromEntries([made[4], made[8], made[12]].map(({ name }) => [name, 'float32']));
  const x = floats(made[0].shape, seed);
  // One chain in five is arithmetic on weights alone.
  return seed % 5 === 0
    ? { parts: { nodes, weights: { ...weights, x }, outputs }, feeds: {} }
    : { parts: { nodes, weights, outputs }, feeds: { x } };
}

test.each(Array.from({ length: 100 * SOAK }, (_, i) => i + SEED))('chain %d', async (seed) => {
  const { parts, feeds } = randomChain(seed);
  await expectAsOrt(ctx, parts, feeds, 1e-4);
});
