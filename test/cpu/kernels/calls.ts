// Random valid calls of the ops that have fast kernels, by family.
import {
  isFloat,
  resolvePoolWindow,
  resolveStridedSlice,
  resolveWindow,
  sizeOf,
  STANDARD_OPS,
  type Attrs,
  type DType,
  type Shape,
  type WindowGeometry,
} from 'tensoryard/sdk';
import { ints, scalar, tensorOf, type Call, type Draw } from './draw.js';

type Family = Record<string, (draw: Draw, name: string) => Omit<Call, 'name'>>;

const each = (names: string, make: Family[string]): Family =>
  Object.fromEntries(names.split(' ').map((name) => [name, make]));

const VECTOR_TYPES: DType[] = ['float32', 'float32', 'float64', 'int32', 'uint8', 'bool'];
/** Small enough that long sums of products stay near 1, where the absolute tolerance is meant to apply. */
const FACTORS = { range: [-0.25, 0.25] } as const;

const floatType = (draw: Draw) => draw.oneOf('float32', 'float32', 'float32', 'float64');
const indexType = (draw: Draw) => draw.oneOf('int32', 'int64');
const anyValues = (draw: Draw, shape: Shape, dtype: DType = draw.oneOf(...VECTOR_TYPES, 'int64')) =>
  draw.values(dtype, shape, { special: 0.1 });
/** An axis, counted from either end. */
const spelled = (draw: Draw, axis: number, rank: number) => draw.oneOf(axis, axis - rank);

function mainType(draw: Draw, name: string): DType {
  const allowed = STANDARD_OPS.find((record) => record.name === name)!.attrs.T?.allowed ?? ['bool'];
  return draw.oneOf(...VECTOR_TYPES.filter((dtype) => allowed.includes(dtype)));
}

function elementwise(arity: number, broadcasts = true): Family[string] {
  return (draw, name) => {
    const [dtype, shape] = [mainType(draw, name), draw.shape(0, 4, 600_000)];
    const shapes = Array.from({ length: arity }, (_, i) => (i > 0 && broadcasts ? draw.narrowed(shape) : shape));
    return { inputs: draw.shuffled(shapes).map((own) => anyValues(draw, own, dtype)) };
  };
}

const maps: Family = {
  ...each(
    'Neg Abs Sign Square Sqrt Rsqrt Exp Expm1 Log Log1p Sin Cos Erf Floor Ceil Round Relu Relu6 LeakyRelu Elu ' +
      'Softplus Sigmoid Tanh IsNan IsInf IsFinite LogicalNot ZerosLike OnesLike',
    elementwise(1),
  ),
  ...each(
    'AddV2 Sub Mul DivNoNan Maximum Minimum SquaredDifference Equal NotEqual Less LessEqual Greater GreaterEqual ' +
      'LogicalAnd LogicalOr',
    elementwise(2),
  ),
  ...each('RealDiv Pow', (draw) => {
    const [dtype, shape] = [floatType(draw), draw.shape()];
    return { inputs: [shape, draw.narrowed(shape)].map((own) => anyValues(draw, own, dtype)) };
  }),
  ReluGrad: elementwise(2, false),
  AddN(draw) {
    const [dtype, shape] = [draw.oneOf('float32', 'int32'), draw.shape()];
    return { inputs: Array.from({ length: draw.int(1, 5) }, () => draw.values(dtype, shape)) };
  },
  SelectV2(draw) {
    const [dtype, shape] = [draw.oneOf(...VECTOR_TYPES), draw.shape()];
    const shapes = draw.shuffled([shape, draw.narrowed(shape), draw.narrowed(shape)]);
    return { inputs: shapes.map((own, i) => anyValues(draw, own, i === 0 ? 'bool' : dtype)), exact: true };
  },
  Cast(draw) {
    const [from, DstT] = [draw.oneOf(...VECTOR_TYPES), draw.oneOf(...VECTOR_TYPES)];
    const truncates = isFloat(from) && (DstT === 'int32' || DstT === 'uint8');
    const options = truncates ? { range: [DstT === 'uint8' ? 0 : -255, 255] as const } : { special: 0.2 };
    return { inputs: [draw.values(from, draw.shape(), options)], attrs: { DstT }, exact: true };
  },
  Fill: (draw) => ({ inputs: [ints(draw.shape()), anyValues(draw, [])], exact: true }),
};

const reductions: Family = {
  ...each('Sum Mean Prod Max Min All Any', (draw, name) => {
    const shape = draw.shape(0, 5, 800_000);
    const axes = [...shape.keys()].filter(() => draw.bool()).map((axis) => spelled(draw, axis, shape.length));
    const dtype = mainType(draw, name);
    const rare = draw.oneOf(0, 2 / (sizeOf(shape) + 2));
    // Sums do not cancel and products do not overflow, so that the relative tolerance means something.
    const range = name === 'Prod' ? ([0, 1.5] as const) : ([0, 4] as const);
    const extreme = name === 'Max' || name === 'Min';
    const flip = draw.int(1, 2 * sizeOf(shape) + 1);
    const x =
      dtype === 'bool'
        ? tensorOf(dtype, shape, (i) => Number((i % flip === flip - 1) === (name === 'Any')))
        : draw.values(dtype, shape, extreme ? { special: rare } : { range });
    return { inputs: [x, ints(axes)], attrs: { keep_dims: draw.bool() } };
  }),
  ...each('ArgMax ArgMin', (draw) => {
    const shape = draw.shape(1).map((length) => length || 1);
    const axis = spelled(draw, draw.int(0, shape.length - 1), shape.length);
    const x = draw.values(draw.oneOf('float32', 'int32'), shape, { special: draw.oneOf(0, 0.1) });
    return { inputs: [x, scalar(axis)], attrs: { output_type: indexType(draw) } };
  }),
  ...each('Softmax LogSoftmax', (draw) => {
    const spread = draw.oneOf(1, 10, 200);
    const options = { range: [-spread, spread], special: draw.oneOf(0, 0.02) } as const;
    return { inputs: [draw.values('float32', draw.shape(1, 3), options)] };
  }),
  SoftmaxCrossEntropyWithLogits(draw) {
    const shape = draw.shape(2, 2);
    return { inputs: [draw.values('float32', shape), draw.values('float32', shape, { range: [0, 1] })] };
  },
  SparseSoftmaxCrossEntropyWithLogits(draw) {
    const shape = draw.shape(2, 2).map((length) => length || 1);
    const logits = draw.values('float32', shape, { range: [-60, 60], special: draw.oneOf(0, 0.02) });
    return { inputs: [logits, draw.indices(indexType(draw), [shape[0]], 0, shape[1] - 1)] };
  },
};

function product(draw: Draw, batch: Shape, names: [string, string]): Omit<Call, 'name'> {
  const [rows, depth, columns] = draw.shape(3, 3, 5_000_000 / Math.max(1, sizeOf(batch)));
  const [dtype, flips] = [draw.oneOf(floatType(draw), floatType(draw), 'int32'), [draw.bool(), draw.bool()]];
  const batches = draw.shuffled([batch, draw.narrowed(batch)]);
  const matrices = [
    [rows, depth],
    [depth, columns],
  ];
  // One very long sum of mixed signs has a rounding error that no relative tolerance covers.
  const options = depth > 4096 ? { range: [0, 0.25] as const } : FACTORS;
  return {
    inputs: matrices.map((shape, i) =>
      draw.values(dtype, [...batches[i], ...(flips[i] ? shape.toReversed() : shape)], options),
    ),
    attrs: { [names[0]]: flips[0], [names[1]]: flips[1] },
  };
}

const products: Family = {
  MatMul: (draw) => product(draw, [], ['transpose_a', 'transpose_b']),
  BatchMatMulV2: (draw) => product(draw, [draw.int(1, 3), draw.int(1, 4)].slice(draw.int(0, 2)), ['adj_x', 'adj_y']),
};

function withAxis(draw: Draw, size?: number) {
  const shape = draw.shape(1, 4, size);
  const axis = draw.int(0, shape.length - 1);
  return { shape, axis, given: spelled(draw, axis, shape.length), dtype: draw.oneOf(...VECTOR_TYPES, 'int64') };
}

function stridedSlice(draw: Draw) {
  const shape = draw.shape(1);
  const entries = shape.slice(0, draw.int(1, shape.length));
  const [begin, end] = [0, 1].map(() => entries.map((length) => draw.int(-length - 1, length + 1)));
  const strides = entries.map(() => draw.oneOf(1, 1, -1, 2, -3));
  const attrs = { begin_mask: draw.oneOf(15, draw.int(0, 15)), end_mask: draw.oneOf(15, draw.int(0, 15)) };
  const sliced = resolveStridedSlice(shape, begin, end, strides, attrs).shape;
  return { shape, sliced, attrs, entries: [begin, end, strides].map((values) => ints(values)) };
}

const movements: Family = {
  Transpose(draw) {
    const shape = draw.shape(0, 5);
    return { inputs: [anyValues(draw, shape), ints(draw.shuffled([...shape.keys()]))] };
  },
  BroadcastTo(draw) {
    const shape = draw.shape();
    return { inputs: [anyValues(draw, draw.narrowed(shape)), ints(shape)] };
  },
  Tile(draw) {
    const shape = draw.shape(0, 3, 80_000);
    return { inputs: [anyValues(draw, shape), ints(shape.map(() => draw.int(1, 3)))] };
  },
  ReverseV2(draw) {
    const shape = draw.shape();
    return { inputs: [anyValues(draw, shape), ints([...shape.keys()].filter(() => draw.bool()))] };
  },
  Slice(draw) {
    const shape = draw.shape();
    const begin = shape.map((length) => draw.int(0, length >> 2));
    const size = shape.map((length, axis) => draw.oneOf(-1, draw.int(length >> 1, length - begin[axis])));
    return { inputs: [anyValues(draw, shape), ints(begin), ints(size)] };
  },
  StridedSlice(draw) {
    const { shape, entries, attrs } = stridedSlice(draw);
    return { inputs: [anyValues(draw, shape), ...entries], attrs };
  },
  StridedSliceGrad(draw) {
    const { shape, sliced, entries, attrs } = stridedSlice(draw);
    return { inputs: [ints(shape), ...entries, anyValues(draw, sliced)], attrs };
  },
  ...each('Pad PadV2', (draw, name) => {
    const x = anyValues(draw, draw.shape(0, 4, 200_000));
    const amounts = [...x.shape, ...x.shape].map(() => draw.oneOf(0, 0, 1, 2));
    const value = name === 'Pad' ? [] : [anyValues(draw, [], x.dtype)];
    return { inputs: [x, ints(amounts, [x.shape.length, 2]), ...value] };
  }),
  ConcatV2(draw) {
    const { shape, axis, given, dtype } = withAxis(draw);
    const lengths = draw.shuffled([shape[axis], draw.int(0, 1), draw.int(0, shape[axis])]);
    return { inputs: [...lengths.map((length) => anyValues(draw, shape.with(axis, length), dtype)), scalar(given)] };
  },
  Pack(draw) {
    const { shape, axis, given, dtype } = withAxis(draw);
    const inputs = Array.from({ length: draw.int(1, 4) }, () => anyValues(draw, shape.toSpliced(axis, 1), dtype));
    return { inputs, attrs: { axis: given } };
  },
  Unpack(draw) {
    const { shape, axis, given } = withAxis(draw);
    const num = draw.int(1, 4);
    return { inputs: [anyValues(draw, shape.with(axis, num))], attrs: { axis: given, num } };
  },
  Split(draw) {
    const { shape, axis, given } = withAxis(draw, 200_000);
    const count = draw.int(1, 3);
    const x = anyValues(draw, shape.with(axis, shape[axis] * count));
    return { inputs: [scalar(given), x], attrs: { num_split: count } };
  },
  SplitV(draw) {
    const { shape, axis, given } = withAxis(draw);
    const sizes = draw.shuffled([draw.int(0, shape[axis]), -1, 0]);
    return { inputs: [anyValues(draw, shape), ints(sizes), scalar(given)], attrs: { num_split: 3 } };
  },
  GatherV2(draw) {
    const { shape, axis, given } = withAxis(draw);
    const [batchDims, length] = [draw.int(0, axis), shape[axis] || 1];
    const picks = [...shape.slice(0, batchDims), ...draw.oneOf([], [draw.int(0, length)], [2, length])];
    const indices = draw.indices(indexType(draw), picks, 0, length - 1);
    return {
      inputs: [anyValues(draw, shape.with(axis, length)), indices, scalar(given)],
      attrs: { batch_dims: batchDims },
    };
  },
  OneHot(draw) {
    const { shape, axis, dtype } = withAxis(draw);
    const indices = draw.indices(draw.oneOf('int32', 'int64', 'uint8'), shape.toSpliced(axis, 1), -1, shape[axis]);
    const inputs = [indices, scalar(shape[axis]), anyValues(draw, [], dtype), anyValues(draw, [], dtype)];
    return { inputs, attrs: { axis: axis === shape.length - 1 ? -1 : axis } };
  },
};

const segments: Family = {
  UnsortedSegmentSum(draw, name) {
    const shape = draw.shape(1, 3);
    const idShape = shape.slice(0, draw.int(1, shape.length));
    const count = draw.int(1, 5) + (sizeOf(idShape) >> 3);
    const data = draw.values(mainType(draw, name), shape, { range: [0, 4] });
    return { inputs: [data, draw.indices(indexType(draw), idShape, -1, count - 1), scalar(count)] };
  },
};

const outputShape = ({ batch, rows, columns }: WindowGeometry, channels: number) => [
  batch,
  rows.output,
  columns.output,
  channels,
];

/** Images of at least `span` pixels each way, and if large, of about `size` elements. */
function imageShape(draw: Draw, span: readonly number[], size: number): number[] {
  const [batch, channels] = [draw.int(1, 3), draw.oneOf(1, 3, draw.int(2, 20), draw.int(16, 70))];
  const side = draw.large ? Math.ceil(Math.sqrt(size / batch / channels)) : 4;
  return [batch, ...span.map((least) => least + draw.int(side - 4, side + 4)), channels];
}

function slide(draw: Draw, size: readonly number[], paddings: string[]): Attrs {
  const padding = draw.oneOf(...paddings);
  const amounts = size.flatMap((length) => [draw.int(0, length - 1), draw.int(0, length - 1)]);
  const explicit = padding === 'EXPLICIT' ? { explicit_paddings: [0, 0, ...amounts, 0, 0] } : {};
  return { strides: [1, draw.oneOf(1, 1, 2, 3), draw.oneOf(1, 1, 2, 3), 1], padding, ...explicit };
}

function convolution(draw: Draw, name: string): Omit<Call, 'name'> {
  const depthwise = name.startsWith('Depthwise');
  const dtype = depthwise ? 'float32' : floatType(draw);
  const size = draw.oneOf([3, 3], [1, 1], [draw.int(1, 4), draw.int(1, 4)]);
  const dilations = size.map(() => draw.oneOf(1, 1, 2));
  const span = size.map((length, axis) => (length - 1) * dilations[axis] + 1);
  const drawn = imageShape(draw, span, depthwise ? 60_000 : 30_000);
  // Machine code takes whole vectors of channels.
  const image = depthwise && drawn[3] > 16 ? drawn.with(3, drawn[3] - (drawn[3] % 8)) : drawn;
  const filter = [...size, image[3], depthwise ? draw.oneOf(1, 1, 2, 3) : draw.int(1, 20)];
  const attrs = { ...slide(draw, span, ['SAME', 'VALID', 'EXPLICIT']), dilations: [1, ...dilations, 1] };
  const result = outputShape(resolveWindow(image, filter, attrs), filter[3] * (depthwise ? image[3] : 1));
  const values = (shape: Shape) => draw.values(dtype, shape, FACTORS);
  if (name.endsWith('Input')) return { inputs: [ints(image), values(filter), values(result)], attrs };
  if (name.endsWith('Filter')) return { inputs: [values(image), ints(filter), values(result)], attrs };
  return { inputs: [values(image), values(filter)], attrs };
}

const windows: Family = {
  ...each('Conv2D Conv2DBackpropInput Conv2DBackpropFilter', convolution),
  ...each('DepthwiseConv2dNative DepthwiseConv2dNativeBackpropInput DepthwiseConv2dNativeBackpropFilter', convolution),
  ...each('MaxPool MaxPoolGrad AvgPool AvgPoolGrad', (draw, name) => {
    const size = [draw.int(1, 4), draw.int(1, 4)];
    const image = imageShape(draw, size, 150_000);
    const isMax = name.startsWith('Max');
    const attrs = { ...slide(draw, size, ['SAME', 'VALID', ...(isMax ? ['EXPLICIT'] : [])]), ksize: [1, ...size, 1] };
    const x = draw.values('float32', image, { special: isMax ? draw.oneOf(0, 0.5) : 0 });
    if (!name.endsWith('Grad')) return { inputs: [x], attrs };
    const dy = draw.values('float32', outputShape(resolvePoolWindow(image, attrs), image[3]));
    return { inputs: isMax ? [x, dy, dy] : [ints(image), dy], attrs };
  }),
  ...each('ResizeBilinear ResizeBilinearGrad ResizeNearestNeighbor ResizeNearestNeighborGrad', (draw, name) => {
    const image = imageShape(draw, [1, 1], 100_000);
    const size = image.slice(1, 3).map((length) => draw.int(Math.ceil(length / 3), 2 * length));
    const other = name === 'ResizeBilinearGrad' ? draw.values('float32', image.toSpliced(1, 2, ...size)) : ints(size);
    const exact = name === 'ResizeNearestNeighbor';
    const attrs = draw.oneOf({}, { align_corners: true }, { half_pixel_centers: true });
    const dtype = name === 'ResizeBilinear' ? draw.oneOf('float32', 'float32', 'uint8', 'int32') : 'float32';
    return { inputs: [draw.values(dtype, image, { special: exact ? 0.2 : 0 }), other], attrs, exact };
  }),
  FusedBatchNormV3(draw) {
    const image = imageShape(draw, [2, 2], 300_000);
    const vectors = [0, 1, 2, 3].map(() => draw.values('float32', [image[3]], { range: [0.5, 1.5] }));
    const attrs = { is_training: draw.bool(), exponential_avg_factor: draw.oneOf(1, 0.25), epsilon: 0.001 };
    return { inputs: [draw.values('float32', image), ...vectors], attrs };
  },
};

const randoms = each('StatelessRandomUniform StatelessRandomNormal', (draw, name) => ({
  inputs: [ints(draw.shape(0, 3, 200_000)), draw.indices(indexType(draw), [2], -(2 ** 40), 2 ** 40)],
  exact: name === 'StatelessRandomUniform',
}));

const exactly = (family: Family): Family =>
  Object.fromEntries(
    Object.entries(family).map(([key, make]) => [key, (draw, name) => ({ ...make(draw, name), exact: true })]),
  );

export const CALLS: Family = {
  ...maps,
  ...reductions,
  ...products,
  ...exactly(movements),
  ...segments,
  ...windows,
  ...randoms,
};

function block(draw: Draw) {
  const shape = draw.shape();
  const sizes = shape.map((length) => draw.oneOf(length, Math.min(length, 1), draw.int(0, length)));
  return { x: anyValues(draw, shape), sizes, starts: ints(shape.map((length) => draw.int(-1, length))) };
}

/** Composite ops that a CPU device takes whole. */
export const COMPOSITE_CALLS: Family = {
  Gelu: (draw) => ({ inputs: [draw.values(floatType(draw), draw.shape())], attrs: { approximate: draw.bool() } }),
  Silu: (draw) => ({ inputs: [draw.values(floatType(draw), draw.shape())] }),
  HardSwish: (draw) => ({ inputs: [draw.values(floatType(draw), draw.shape(), { range: [-5, 5] })] }),
  DynamicSlice(draw) {
    const { x, sizes, starts } = block(draw);
    return { inputs: [x, starts, ints(sizes)], exact: true };
  },
  DynamicUpdateSlice(draw) {
    const { x, sizes, starts } = block(draw);
    return { inputs: [x, anyValues(draw, sizes, x.dtype), starts], exact: true };
  },
  Bitcast: (draw) => ({
    inputs: [anyValues(draw, [...draw.shape(), 4], 'uint8')],
    attrs: { type: draw.oneOf('int32', 'float32', 'int8') },
    exact: true,
  }),
  ...each('BitwiseAnd BitwiseOr BitwiseXor LeftShift RightShift', (draw, name) => {
    const [dtype, shape] = [draw.oneOf('int32', 'int32', 'uint8', 'int8', 'int64'), draw.shape()];
    const words = (own: Shape) => draw.indices(dtype, own, -(2 ** 31), 2 ** 31 - 1);
    const other = draw.narrowed(shape);
    return { inputs: [words(shape), name.endsWith('Shift') ? draw.indices(dtype, other, -2, 34) : words(other)] };
  }),
  StatelessRandomSlice(draw) {
    const [shape, distribution] = [draw.shape(0, 3, 200_000), draw.oneOf('uniform', 'normal')];
    const size = shape.map((length) => draw.oneOf(length, draw.int(length >> 1, length)));
    const begin = shape.map((length, axis) => draw.int(0, length - size[axis]));
    const attrs = { distribution, shape, begin, size };
    return { inputs: [draw.indices(indexType(draw), [2], -1000, 1000)], attrs, exact: distribution === 'uniform' };
  },
};

/** All maps are split in the same way, so a few stand for the rest. Reference kernels take most of the tests' time. */
export const LARGE_CALLS = [
  ...['Sub', 'Less', 'Tanh', 'Sin', 'SelectV2'],
  ...Object.keys(CALLS).filter((name) => !(name in maps)),
];
