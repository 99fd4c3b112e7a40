// Our ops as calls of TF.js's kernels. What is left out or declined is decomposed by the SDK, or runs on the host.
import {
  invalid,
  normalizeAxis,
  resolvePoolWindow,
  resolveWindow,
  sameShape,
  sizeOf,
  type OpSpec,
  type Support,
  type ValueType,
  type WindowAxis,
  type WindowGeometry,
} from '../../../sdk/index.js';
import type { Info } from '../library.js';
import type { Steps, Translation, Translations } from './translation.js';

const FLOAT = ['float32'] as const;
const NUMBERS = ['float32', 'int32'] as const;
const BOOL = ['bool'] as const;
const ALL = ['float32', 'int32', 'bool'] as const;

/** An op that is one kernel, whose inputs have these names, in order. A list has none. */
function direct(
  kernel: string,
  dtypes: readonly ValueType[],
  names: string | undefined,
  attrs: (steps: Steps) => object = () => ({}),
  supports?: Translation['supports'],
): Translation {
  const keys = names?.split(' ');
  const inputsOf = ({ x, op }: Steps): object => {
    const placed = x.filter((_, i) => !op.inputs[i].value);
    return keys ? Object.fromEntries(keys.map((key, i) => [key, placed[i]])) : placed;
  };
  return { needs: [kernel], dtypes, supports, make: (steps) => steps.runAll(kernel, inputsOf(steps), attrs(steps)) };
}

/** `ops` are written `Name`, or `Ours:Theirs` where the names differ. */
function family(ops: string, make: (kernel: string) => Translation): Translations {
  return Object.fromEntries(ops.split(' ').map((op) => [op.split(':')[0], make(op.split(':').at(-1)!)]));
}

const axisOf = ({ op, ints }: Steps, index: number, of = 0): number =>
  normalizeAxis(ints(index)[0], op.inputs[of].shape.length);

const axesOf = ({ x, ints }: Steps): number[] =>
  [...new Set(ints(1).map((at) => normalizeAxis(at, x[0].shape.length)))].sort((a, b) => a - b);

function reduction(kernel: string, dtypes: readonly ValueType[]): Translation {
  return direct(kernel, dtypes, 'x', (steps) => {
    const axis = axesOf(steps);
    return { axis, reductionIndices: axis, keepDims: false };
  });
}

const SUM_BLOCK = 1024;

/** The wasm kernels keep one float32 total, which is 1.5% off after two million terms. So long sums go by blocks. */
function summation(kernel: 'Sum' | 'Mean', dtypes: readonly ValueType[]): Translation {
  const plain = reduction(kernel, dtypes);
  const make: Translation['make'] = (steps) => {
    const { op, backend, run, constant } = steps;
    const [x] = steps.x;
    const lines = sizeOf(op.outputs[0].shape);
    const terms = sizeOf(x.shape) / lines;
    if (backend !== 'wasm' || x.dtype !== 'float32' || terms <= SUM_BLOCK) return plain.make(steps);
    const axes = axesOf(steps);
    const perm = [...[...x.shape.keys()].filter((axis) => !axes.includes(axis)), ...axes];
    const rows = run('Reshape', { x: run('Transpose', { x }, { perm }) }, { shape: [lines, terms] });
    const spare = (SUM_BLOCK - (terms % SUM_BLOCK)) % SUM_BLOCK;
    const padded =
      spare > 0 ? run('PadV2', { x: rows }, { paddings: pairs([0, 0, 0, spare]), constantValue: 0 }) : rows;
    const blocks = run('Reshape', { x: padded }, { shape: [lines, -1, SUM_BLOCK] });
    const sums = run('Sum', { x: run('Sum', { x: blocks }, { axis: 2 }) }, { axis: 1 });
    return kernel === 'Sum' ? sums : run('RealDiv', { a: sums, b: constant('float32', [], [terms]) });
  };
  return { ...plain, make };
}

/** By data id, which a tensor shares with its reshapes. */
const packedShapes = new WeakMap<object, readonly number[]>();

/** The wasm kernel keeps a packed copy of `b` under its data id, and aborts or errs if that comes in another shape. */
function product(transposeA: string, transposeB: string, supports?: Translation['supports']): Translation {
  const make: Translation['make'] = ({ op: { attrs }, x: [a, b], run }) => {
    const packed = packedShapes.get(b.dataId) ?? b.shape;
    packedShapes.set(b.dataId, packed);
    const inputs = { a, b: sameShape(packed, b.shape) ? b : run('Identity', { x: b }) };
    return run('BatchMatMul', inputs, { transposeA: attrs[transposeA], transposeB: attrs[transposeB] });
  };
  return { needs: ['BatchMatMul', 'Identity'], dtypes: FLOAT, supports, make };
}

/** Padding is always given in numbers: the wasm kernels compute nothing for 'same' with a stride beyond the window. */
function windowAttrs({ rows, columns }: WindowGeometry): object {
  const amounts = ({ input, output, size, stride, dilation, before }: WindowAxis): number[] => [
    before,
    Math.max(0, (output - 1) * stride + (size - 1) * dilation + 1 - before - input),
  ];
  return {
    pad: [[0, 0], amounts(rows), amounts(columns), [0, 0]],
    strides: [rows.stride, columns.stride],
    dilations: [rows.dilation, columns.dilation],
    filterSize: [rows.size, columns.size],
    dataFormat: 'NHWC',
  };
}

/** `images` and `filter` are places among the op's inputs, followed by its output. */
function convolution(
  kernel: string,
  names: string,
  images: number,
  filter: number,
  supports?: Translation['supports'],
): Translation {
  const attrs = ({ op }: Steps): object => {
    const shapes = [...op.inputs, ...op.outputs].map(({ shape }) => [...shape]);
    const [inputShape, filterShape] = [shapes[images], shapes[filter]];
    return { ...windowAttrs(resolveWindow(inputShape, filterShape, op.attrs)), inputShape, filterShape };
  };
  return direct(kernel, FLOAT, names, attrs, supports);
}

const areOnes = (amounts: unknown): boolean => (amounts as number[]).every((amount) => amount === 1);
const undilated = ({ attrs }: OpSpec): Support => areOnes(attrs.dilations) || "TF.js's gradients take no dilations";
const notBoth = ({ attrs }: OpSpec): Support =>
  areOnes(attrs.dilations) || areOnes(attrs.strides) || 'TF.js takes strides or dilations, not both';

const poolAttrs = ({ op }: Steps): object => windowAttrs(resolvePoolWindow(op.inputs[0].shape, op.attrs));

const resizeAttrs = ({ op: { attrs }, ints }: Steps): object => ({
  size: ints(1),
  alignCorners: attrs.align_corners,
  halfPixelCenters: attrs.half_pixel_centers,
});

const pairs = (flat: number[]): number[][] => flat.flatMap((_, i) => (i % 2 === 0 ? [flat.slice(i, i + 2)] : []));

/** TF.js's ops broadcast before some kernels, and so must we. */
function stretched({ op, run }: Steps, x: Info): Info {
  const { shape } = op.outputs[0];
  if (sameShape(x.shape, shape)) return x;
  const aligned = shape.map((_, axis) => x.shape.at(axis - shape.length) ?? 1);
  const reps = aligned.map((length, axis) => shape[axis] / length);
  return run('Tile', { x: run('Reshape', { x }, { shape: aligned }) }, { reps });
}

const SELECTING = ['Select', 'Tile', 'Reshape', 'Cast'];

/** The wasm kernel takes every element for four bytes, so bools go as integers. */
function select(steps: Steps, operands: readonly Info[]): Info {
  const [condition, t, e] = operands.map((x) => stretched(steps, x));
  if (t.dtype !== 'bool') return steps.run('Select', { condition, t, e });
  const cast = (x: Info, dtype: string): Info => steps.run('Cast', { x }, { dtype });
  return cast(steps.run('Select', { condition, t: cast(t, 'int32'), e: cast(e, 'int32') }), 'bool');
}

/** TF.js's kernels do not all check indices, and the wasm ones would write outside their result. */
function checkIndices(name: string, indices: Int32Array, low: number, limit: number): Int32Array {
  const at = indices.findIndex((index) => index < low || index >= limit);
  if (at >= 0) throw invalid(`${name}[${at}] = ${indices[at]} is not in [0, ${limit}). Give one that is.`);
  return indices;
}

/** Declines the float calls of a kernel that is at fault on one backend. */
function notOn(faulty: string, fault: string): Translation['supports'] {
  return ({ outputs }, backend) =>
    backend !== faulty || outputs[0].dtype !== 'float32' || `TF.js's ${backend} kernel ${fault}`;
}

const keepsNaN = notOn('wasm', 'may lose a NaN');

/** The wasm kernel gets batches wrong, so each batch's indices are turned into rows of the whole tensor. */
function gather(steps: Steps): Info {
  const {
    op,
    x: [x, indices],
    run,
    read,
    constant,
  } = steps;
  const axis = axisOf(steps, 2);
  const picks = checkIndices('indices', read(indices), 0, x.shape[axis]);
  const batchDims = op.attrs.batch_dims as number;
  if (batchDims === 0) return run('GatherV2', { x, indices }, { axis, batchDims });
  const [batches, lines] = [sizeOf(indices.shape.slice(0, batchDims)), sizeOf(x.shape.slice(0, axis))];
  const each = picks.length / batches;
  const rows = new Int32Array(lines * each).map((_, at) => {
    const line = Math.floor(at / each);
    return line * x.shape[axis] + picks[Math.floor(line / (lines / batches)) * each + (at % each)];
  });
  const table = run('Reshape', { x }, { shape: [lines * x.shape[axis], -1] });
  return run('GatherV2', { x: table, indices: constant('int32', [rows.length], rows) }, { axis: 0, batchDims: 0 });
}

export const TRANSLATIONS: Translations = {
  ...family(
    'Abs Neg Square Sqrt Rsqrt Reciprocal Exp Expm1 Log Floor Ceil Round Relu Elu Softplus Sigmoid Tanh IsNan IsInf IsFinite',
    (kernel) => direct(kernel, FLOAT, 'x'),
  ),
  ...family('AddV2:Add Sub Less LessEqual Greater GreaterEqual', (kernel) => direct(kernel, NUMBERS, 'a b')),
  ...family('Mul:Multiply RealDiv SquaredDifference', (kernel) => direct(kernel, FLOAT, 'a b')),
  ...family('Maximum Minimum', (kernel) => direct(kernel, NUMBERS, 'a b', undefined, keepsNaN)),
  Relu6: direct('Relu6', FLOAT, 'x', undefined, keepsNaN),
  // JavaScript has NaN for 1 to the power of NaN or an infinity, and for -1 to an infinity. C has 1.
  Pow: {
    needs: ['Pow', 'Equal', 'Abs', 'IsInf', 'LogicalAnd', 'LogicalOr', ...SELECTING],
    dtypes: FLOAT,
    make(steps) {
      const {
        x: [a, b],
        run,
        constant,
      } = steps;
      const one = constant('float32', [], [1]);
      const isUnit = run('Equal', { a: run('Abs', { x: a }), b: one });
      const isLimit = run('LogicalAnd', { a: isUnit, b: run('IsInf', { x: b }) });
      const isOne = run('LogicalOr', { a: run('Equal', { a, b: one }), b: isLimit });
      return select(steps, [isOne, one, run('Pow', { a, b })]);
    },
  },
  ...family('Equal NotEqual', (kernel) =>
    direct(kernel, ALL, 'a b', undefined, ({ attrs }) => attrs.incompatible_shape_error === true),
  ),
  ...family('LogicalAnd LogicalOr', (kernel) => direct(kernel, BOOL, 'a b')),
  ...family('ZerosLike OnesLike', (kernel) => direct(kernel, ALL, 'x')),
  ...family('Log1p Sin Cos', (kernel) => direct(kernel, FLOAT, 'x', undefined, notOn('wasm', 'is inexact'))),
  Erf: direct('Erf', FLOAT, 'x', undefined, notOn('cpu', 'is inexact')),
  LogicalNot: direct('LogicalNot', BOOL, 'x'),
  LeakyRelu: direct('LeakyRelu', FLOAT, 'x', ({ op }) => ({ alpha: op.attrs.alpha })),
  AddN: direct('AddN', FLOAT, undefined),
  SelectV2: { needs: SELECTING, dtypes: ALL, make: (steps) => select(steps, steps.x) },
  Cast: {
    needs: ['Cast', 'NotEqual'],
    dtypes: ALL,
    make: ({ op, x: [x], run, constant }) =>
      op.attrs.DstT === 'bool'
        ? run('NotEqual', { a: x, b: constant(x.dtype, [], [0]) })
        : run('Cast', { x }, { dtype: op.attrs.DstT }),
  },

  Sum: summation('Sum', NUMBERS),
  Mean: summation('Mean', FLOAT),
  Prod: reduction('Prod', FLOAT),
  ...family('Max Min', (kernel) => reduction(kernel, NUMBERS)),
  ...family('All Any', (kernel) => reduction(kernel, BOOL)),
  ...family('ArgMax ArgMin', (kernel) => direct(kernel, NUMBERS, 'x', (steps) => ({ axis: axisOf(steps, 1) }))),
  Cumsum: direct('Cumsum', FLOAT, 'x', (steps) => ({ ...steps.op.attrs, axis: axisOf(steps, 1) })),
  Softmax: direct('Softmax', FLOAT, 'logits', ({ x }) => ({ dim: x[0].shape.length - 1 })),

  BroadcastTo: {
    needs: ['Tile', 'Reshape', 'Identity'],
    dtypes: ALL,
    make: (steps) => steps.run('Identity', { x: stretched(steps, steps.x[0]) }),
  },
  Transpose: direct('Transpose', ALL, 'x', ({ x, ints }) => ({
    perm: ints(1).map((axis) => normalizeAxis(axis, x[0].shape.length)),
  })),
  Tile: direct('Tile', ALL, 'x', ({ ints }) => ({ reps: ints(1) })),
  ReverseV2: direct('Reverse', FLOAT, 'x', ({ ints }) => ({ dims: ints(1) })),
  Slice: direct(
    'Slice',
    ALL,
    'x',
    ({ op, ints }) => ({ begin: ints(1), size: [...op.outputs[0].shape] }),
    ({ outputs }) => outputs[0].shape.length > 0 || 'TF.js slices no scalar',
  ),
  Pad: direct('PadV2', ALL, 'x', ({ ints }) => ({ paddings: pairs(ints(1)), constantValue: 0 })),
  ConcatV2: direct('Concat', ALL, undefined, (steps) => ({ axis: axisOf(steps, steps.x.length - 1) })),
  GatherV2: { needs: ['GatherV2', 'Reshape'], dtypes: ALL, make: gather },
  // Slices with a negative id go to a spare row.
  UnsortedSegmentSum: {
    needs: ['ScatterNd', 'Reshape', 'Slice'],
    dtypes: NUMBERS,
    make({ x: [data, segments], ints, run, constant, read }) {
      const [count] = ints(2);
      const ids = checkIndices('segment_ids', read(segments), -Infinity, count).map((id) => (id < 0 ? count : id));
      const updates = run('Reshape', { x: data }, { shape: [ids.length, -1] });
      const [, width] = updates.shape;
      const indices = constant('int32', [ids.length, 1], ids);
      const sums = run('ScatterNd', { indices, updates }, { shape: [count + 1, width] });
      return run('Slice', { x: sums }, { begin: [0, 0], size: [count, width] });
    },
  },

  MatMul: product('transpose_a', 'transpose_b'),
  BatchMatMulV2: product(
    'adj_x',
    'adj_y',
    ({ inputs: [a, b] }) => sameShape(a.shape.slice(0, -2), b.shape.slice(0, -2)) || 'the batches differ',
  ),
  Conv2D: convolution('Conv2D', 'x filter', 0, 1, notBoth),
  Conv2DBackpropInput: convolution('Conv2DBackpropInput', 'filter dy', 3, 1, undilated),
  Conv2DBackpropFilter: convolution('Conv2DBackpropFilter', 'x dy', 0, 3, undilated),
  DepthwiseConv2dNative: convolution('DepthwiseConv2dNative', 'x filter', 0, 1, notBoth),
  DepthwiseConv2dNativeBackpropInput: convolution('DepthwiseConv2dNativeBackpropInput', 'filter dy', 3, 1, undilated),
  DepthwiseConv2dNativeBackpropFilter: convolution('DepthwiseConv2dNativeBackpropFilter', 'x dy', 0, 3, undilated),
  ...family('MaxPool AvgPool', (kernel) => direct(kernel, FLOAT, 'x', poolAttrs)),
  MaxPoolGrad: direct('MaxPoolGrad', FLOAT, 'input output dy', poolAttrs, notOn('wasm', 'drops gradients')),
  ResizeBilinear: direct('ResizeBilinear', FLOAT, 'images', resizeAttrs),
};
