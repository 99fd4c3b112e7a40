// Our ops as calls of TF.js's kernels. What is left out or declined is decomposed by the SDK, or runs on the host.
import {
  intsOf,
  normalizeAxis,
  resolvePoolWindow,
  resolveWindow,
  sameShape,
  sizeOf,
  type DeviceOp,
  type Kernel,
  type OpSpec,
  type Support,
  type ValueType,
  type WindowGeometry,
} from '../../../sdk/index.js';
import { valuesAs, type Info } from '../library.js';
import type { Instance, Payload } from './instance.js';

/** One op's run. All that it makes is freed afterwards, except its results. */
interface Steps {
  readonly op: DeviceOp<Payload>;
  /** The op's inputs. */
  readonly x: readonly Info[];
  /** The values of a host input. */
  readonly ints: (index: number) => number[];
  readonly run: (kernel: string, inputs: object, attrs?: object) => Info;
  readonly runAll: (kernel: string, inputs: object, attrs?: object) => Info[];
  readonly scalar: (value: number, like: Info) => Info;
}

interface Translation {
  /** The kernels that the backend must have. */
  readonly needs: readonly string[];
  readonly dtypes: readonly ValueType[];
  readonly make: (steps: Steps) => Info | Info[];
  readonly supports?: (op: OpSpec, backend: string) => Support;
}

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
function family(ops: string, make: (kernel: string) => Translation): Record<string, Translation> {
  return Object.fromEntries(ops.split(' ').map((op) => [op.split(':')[0], make(op.split(':').at(-1)!)]));
}

const axisOf = ({ op, ints }: Steps, index: number, of = 0): number =>
  normalizeAxis(ints(index)[0], op.inputs[of].shape.length);

function reduction(kernel: string, dtypes: readonly ValueType[]): Translation {
  return direct(kernel, dtypes, 'x', ({ x, ints }) => {
    const axis = [...new Set(ints(1).map((at) => normalizeAxis(at, x[0].shape.length)))].sort((a, b) => a - b);
    return { axis, reductionIndices: axis, keepDims: false };
  });
}

function windowAttrs({ rows, columns }: WindowGeometry, { attrs }: OpSpec): object {
  const amounts = attrs.explicit_paddings as number[];
  const explicit = (): number[][] => [0, 2, 4, 6].map((at) => amounts.slice(at, at + 2));
  return {
    pad: attrs.padding === 'EXPLICIT' ? explicit() : (attrs.padding as string).toLowerCase(),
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
    return { ...windowAttrs(resolveWindow(inputShape, filterShape, op.attrs), op), inputShape, filterShape };
  };
  return direct(kernel, FLOAT, names, attrs, supports);
}

const undilated = ({ attrs }: OpSpec): Support =>
  (attrs.dilations as number[]).every((dilation) => dilation === 1) || "TF.js's gradients take no dilations";

const poolAttrs = ({ op }: Steps): object => windowAttrs(resolvePoolWindow(op.inputs[0].shape, op.attrs), op);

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

const TRANSLATIONS: Record<string, Translation> = {
  ...family(
    'Abs Neg Square Sqrt Rsqrt Reciprocal Exp Expm1 Log Log1p Sin Cos Erf Floor Ceil Round Relu Relu6 Elu Softplus Sigmoid Tanh IsNan IsInf IsFinite',
    (kernel) => direct(kernel, FLOAT, 'x'),
  ),
  ...family('AddV2:Add Sub Maximum Minimum Less LessEqual Greater GreaterEqual', (kernel) =>
    direct(kernel, NUMBERS, 'a b'),
  ),
  ...family('Mul:Multiply RealDiv Pow SquaredDifference', (kernel) => direct(kernel, FLOAT, 'a b')),
  ...family('Equal NotEqual', (kernel) =>
    direct(kernel, ALL, 'a b', undefined, ({ attrs }) => attrs.incompatible_shape_error === true),
  ),
  ...family('LogicalAnd LogicalOr', (kernel) => direct(kernel, BOOL, 'a b')),
  ...family('ZerosLike OnesLike', (kernel) => direct(kernel, ALL, 'x')),
  LogicalNot: direct('LogicalNot', BOOL, 'x'),
  LeakyRelu: direct('LeakyRelu', FLOAT, 'x', ({ op }) => ({ alpha: op.attrs.alpha })),
  AddN: direct('AddN', FLOAT, undefined),
  SelectV2: {
    needs: ['Select', 'Tile', 'Reshape'],
    dtypes: ALL,
    make(steps) {
      const [condition, t, e] = steps.x.map((x) => stretched(steps, x));
      return steps.run('Select', { condition, t, e });
    },
  },
  Cast: {
    needs: ['Cast', 'NotEqual'],
    dtypes: ALL,
    make: ({ op, x: [x], run, scalar }) =>
      op.attrs.DstT === 'bool'
        ? run('NotEqual', { a: x, b: scalar(0, x) })
        : run('Cast', { x }, { dtype: op.attrs.DstT }),
  },

  ...family('Sum Mean Prod', (kernel) => reduction(kernel, FLOAT)),
  ...family('Max Min', (kernel) => reduction(kernel, FLOAT)),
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
  Slice: direct('Slice', ALL, 'x', ({ op, ints }) => ({ begin: ints(1), size: [...op.outputs[0].shape] })),
  Pad: direct('PadV2', ALL, 'x', ({ ints }) => ({ paddings: pairs(ints(1)), constantValue: 0 })),
  ConcatV2: direct('Concat', ALL, undefined, (steps) => ({ axis: axisOf(steps, steps.x.length - 1) })),
  GatherV2: direct('GatherV2', ALL, 'x indices', (steps) => {
    const batchDims = steps.op.attrs.batch_dims as number;
    return { axis: axisOf(steps, 2), batchDims: batchDims < 0 ? batchDims + steps.x[1].shape.length : batchDims };
  }),

  MatMul: direct('BatchMatMul', FLOAT, 'a b', ({ op: { attrs } }) => ({
    transposeA: attrs.transpose_a,
    transposeB: attrs.transpose_b,
  })),
  BatchMatMulV2: direct(
    'BatchMatMul',
    FLOAT,
    'a b',
    ({ op: { attrs } }) => ({ transposeA: attrs.adj_x, transposeB: attrs.adj_y }),
    ({ inputs: [a, b] }) => sameShape(a.shape.slice(0, -2), b.shape.slice(0, -2)) || 'the batches differ',
  ),
  Conv2D: convolution('Conv2D', 'x filter', 0, 1),
  Conv2DBackpropInput: convolution('Conv2DBackpropInput', 'filter dy', 3, 1, undilated),
  Conv2DBackpropFilter: convolution('Conv2DBackpropFilter', 'x dy', 0, 3, undilated),
  DepthwiseConv2dNative: convolution('DepthwiseConv2dNative', 'x filter', 0, 1),
  DepthwiseConv2dNativeBackpropInput: convolution('DepthwiseConv2dNativeBackpropInput', 'filter dy', 3, 1, undilated),
  DepthwiseConv2dNativeBackpropFilter: convolution('DepthwiseConv2dNativeBackpropFilter', 'x dy', 0, 3, undilated),
  ...family('MaxPool AvgPool', (kernel) => direct(kernel, FLOAT, 'x', poolAttrs)),
  MaxPoolGrad: direct('MaxPoolGrad', FLOAT, 'input output dy', poolAttrs),
  ResizeBilinear: direct('ResizeBilinear', FLOAT, 'images', resizeAttrs),
};

/** The kernels of a device, for those ops that the backend has all the kernels for. */
export function kernelsFor(instance: Instance): Record<string, Kernel<Payload>> {
  const available = Object.entries(TRANSLATIONS).filter(([, { needs }]) => needs.every((name) => instance.has(name)));
  return Object.fromEntries(
    available.map(([name, { dtypes, supports, make }]): [string, Kernel<Payload>] => [
      name,
      {
        dtypes,
        supports: (op) => refusalOf(op) ?? supports?.(op, instance.name),
        run: (op) => runSteps(instance, op, make),
      },
    ]),
  );
}

function refusalOf({ inputs, outputs }: OpSpec): string | undefined {
  const tensors = [...inputs.filter(({ value }) => !value), ...outputs];
  if (tensors.some(({ shape }) => sizeOf(shape) === 0)) return "TF.js's kernels differ on empty tensors";
  return tensors.some(({ shape }) => shape.length > 6) ? 'TF.js takes at most 6 axes' : undefined;
}

function runSteps(instance: Instance, op: DeviceOp<Payload>, make: Translation['make']): Payload[] {
  const made = new Set<Info>();
  const runAll: Steps['runAll'] = (kernel, inputs, attrs = {}) =>
    instance.run(kernel, inputs, attrs).map(({ dataId, dtype, shape }) => keep({ dataId, dtype, shape }));
  const keep = (info: Info): Info => (made.add(info), info);
  try {
    const results = make({
      op,
      x: op.inputs.map(({ payload, dtype, shape }) => ({ dataId: payload?.dataId, dtype, shape: [...shape] }) as Info),
      ints: (index) => intsOf(op.inputs[index]),
      run: (kernel, inputs, attrs) => runAll(kernel, inputs, attrs)[0],
      runAll,
      scalar(value, { dtype }) {
        const data = valuesAs(dtype, [value]) as Float32Array;
        return keep({ ...instance.write({ dtype: dtype as ValueType, shape: [], data }), dtype, shape: [] });
      },
    });
    return [results].flat().map((result) => (made.delete(result), { dataId: result.dataId }));
  } finally {
    for (const info of made) instance.release(info);
  }
}
