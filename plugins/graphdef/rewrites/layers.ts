// Convolutions, pooling and normalization in other layouts and versions, and the ops that Grappler fuses.
import {
  isFloat,
  resolveWindow,
  show,
  StatusError,
  widen,
  type Attrs,
  type Operand,
  type Tensor,
  type WindowAxis,
} from '../../../sdk/index.js';
import * as ops from '../../../sdk/ops/index.js';
import { resizeBicubic } from './bicubic.js';
import { alias, count, merged, pick, widened, type Rewrite, type Rewrites, type RewriteTools } from './rewrite.js';

const WINDOW = ['strides', 'padding', 'explicit_paddings', 'dilations'];
const NORM = ['epsilon', 'is_training', 'exponential_avg_factor'];

const wide = (x: Tensor): Tensor => ops.cast(x, widen(x.dtype));
const first = (results: Tensor | Tensor[]): Tensor => [results].flat()[0];

/** Makes a rewrite for channels last take channels first too. Input `image` and the first output are the images. */
function anyLayout(rewrite: Rewrite, image = 0): Rewrite {
  return (inputs, attrs, tools) => {
    if (!/^NC/.test((attrs.data_format as string | undefined) ?? '')) return rewrite(inputs, attrs, tools);
    const rank = inputs[image].shape.length;
    const toLast = [0, ...count(rank - 2, 2), 1];
    const turned: Record<string, Attrs[string]> = { ...attrs, data_format: undefined };
    for (const name of ['strides', 'dilations', 'ksize', 'explicit_paddings']) {
      const values = attrs[name] as number[] | undefined;
      const each = (values?.length ?? 0) / rank;
      turned[name] = values && toLast.flatMap((axis) => values.slice(axis * each, (axis + 1) * each));
    }
    // A backward op has the shape of its result before its images.
    const arranged = inputs.map((x, i) =>
      i === image ? ops.transpose(x, toLast) : i === 0 && x.shape[0] === rank ? ops.gather(x, toLast) : x,
    );
    const [y, ...others] = [rewrite(arranged, turned, tools)].flat();
    return [ops.transpose(y, [0, rank - 1, ...count(rank - 2, 1)]), ...others];
  };
}

/** Conv2D or Conv3D. A filter with fewer channels than the image convolves groups of them apart. */
function grouped(op: string): Rewrite {
  return ([x, filter], attrs, { ctx }) => {
    const once = (op: string, x: Tensor, filter: Tensor): Tensor =>
      ctx.execute(op, [x, filter], pick(attrs, ...WINDOW))[0];
    const [channels, filters] = filter.shape.slice(-2);
    const groups = x.shape.at(-1)! / channels;
    if (!(groups > 1 && Number.isInteger(groups) && filters % groups === 0)) return once(op, x, filter);
    if (op === 'Conv2D' && isFloat(x.dtype)) return once('standard:GroupedConv2D', x, filter);
    const kernels = ops.split(filter, groups, -1);
    return ops.concat(
      ops.split(x, groups, -1).map((part, i) => once(op, part, kernels[i])),
      -1,
    );
  };
}

/** `sizes` is the result's shape. The node may give only its height and width instead, and the rest then follows. */
function convolveBack(
  sizes: Operand,
  [given, filter, y]: readonly Tensor[],
  attrs: Attrs,
  tools: RewriteTools,
): Tensor[] {
  const isPlane = given.shape.length === 1 && given.shape[0] === 2;
  const shape = isPlane
    ? ops.concat([ops.slice(ops.shape(y), [0], [1]), [...tools.ints(0), filter.shape[2]]], 0)
    : sizes;
  return tools.ctx.execute('Conv2DBackpropInput', [shape, filter, y], pick(attrs, ...WINDOW));
}

/** Splits a 3-D window's attributes into those of its depth, as a window over rows, and those of each plane. */
function splitWindow(attrs: Attrs): [depth: Attrs, plane: Attrs] {
  const part = (choose: (values: number[]) => number[]): Attrs => ({
    padding: attrs.padding,
    ...Object.fromEntries(
      ['ksize', 'strides', 'dilations'].flatMap((name) =>
        attrs[name] ? [[name, choose(attrs[name] as number[])]] : [],
      ),
    ),
  });
  return [part((values) => [values[0], values[1], 1, values[4]]), part((values) => values.toSpliced(1, 1))];
}

/** Applies a 2-D op to each plane of a volume. */
function byPlane(x: Tensor, apply: (planes: Tensor) => Tensor): Tensor {
  const y = apply(ops.reshape(x, [merged(x.shape.slice(0, 2)), ...x.shape.slice(2)]));
  return ops.reshape(y, [...x.shape.slice(0, 2), ...y.shape.slice(1)]);
}

function withZeroAtEnd(x: Tensor, axis: number): Tensor {
  return ops.pad(
    x,
    x.shape.map((_, i) => [0, i === axis ? 1 : 0]),
  );
}

/** Replaces `axis` by two: the positions of a window along it, and the taps of each. Those outside it are zero. */
function gatherTaps(x: Tensor, axis: number, { input, output, size, stride, dilation, before }: WindowAxis): Tensor {
  const places = Int32Array.from({ length: output * size }, (_, i) => {
    const place = Math.floor(i / size) * stride + (i % size) * dilation - before;
    return place >= 0 && place < input ? place : input;
  });
  return ops.reshape(ops.gather(withZeroAtEnd(x, axis), places, axis), x.shape.toSpliced(axis, 1, output, size));
}

/** The transpose of Conv3D: each plane is spread by each slice of the filter, and added where that tap lies. */
const conv3dBackprop: Rewrite = ([sizes, filter, y], attrs, { ctx, valuesOf }) => {
  const [depth, plane] = splitWindow(attrs);
  const [length, ...image] = valuesOf(ops.slice(sizes, [1], [4]));
  const { rows } = resolveWindow([1, length, 1, 1], [filter.shape[0], 1], depth);
  const spread = (kernel: Tensor, tap: number): Tensor => {
    const x = byPlane(wide(y), (planes) => {
      const shape = ops.concat([ops.slice(ops.shape(planes), [0], [1]), image], 0);
      return ctx.execute('Conv2DBackpropInput', [shape, kernel, planes], plane)[0];
    });
    const places = count(rows.output).map((i) => i * rows.stride + tap * rows.dilation - rows.before);
    const sources = Int32Array.from(count(length), (place) =>
      places.includes(place) ? places.indexOf(place) : rows.output,
    );
    return ops.gather(withZeroAtEnd(x, 1), sources, 1);
  };
  return ops.cast(ops.addN(ops.unstack(wide(filter)).map(spread)), y.dtype);
};

const batchNorm = anyLayout(([x, ...vectors], attrs, { ctx }) => {
  if (x.shape.length !== 5) return ctx.execute('FusedBatchNormV3', [x, ...vectors], pick(attrs, ...NORM));
  const planes = ops.reshape(x, [merged(x.shape.slice(0, 2)), ...x.shape.slice(2)]);
  const [y, ...statistics] = ctx.execute('FusedBatchNormV3', [planes, ...vectors], pick(attrs, ...NORM));
  return [ops.reshape(y, x.shape), ...statistics];
});

const extractPatches: Rewrite = ([x], { ksizes, strides, rates, padding }) => {
  const window = resolveWindow(x.shape, (ksizes as number[]).slice(1), { strides, dilations: rates, padding });
  const { batch, rows, columns, channels } = window;
  const taps = ops.transpose(gatherTaps(gatherTaps(x, 2, columns), 1, rows), [0, 1, 3, 2, 4, 5]);
  return ops.reshape(taps, [batch, rows.output, columns.output, rows.size * columns.size * channels]);
};

/** What may follow the core of a fused op. Each takes the arguments that it needs off the front. */
const EPILOGUES = new Map<string, (x: Tensor, args: Tensor[], attrs: Attrs) => Tensor>([
  ['BiasAdd', (x, args) => ops.biasAdd(x, args.shift()!)],
  ['Add', (x, args) => ops.add(x, args.shift()!)],
  [
    'FusedBatchNorm',
    (x, args, { epsilon }) =>
      x.context.execute('FusedBatchNormV3', [x, ...args.splice(0, 4)], { epsilon, is_training: false })[0],
  ],
  ['LeakyRelu', (x, _, { leakyrelu_alpha }) => x.context.execute('LeakyRelu', [x], { alpha: leakyrelu_alpha })[0]],
  ['GeluExact', (x) => ops.gelu(x)],
  ['GeluApproximate', (x) => ops.gelu(x, { approximate: true })],
  ...['Relu', 'Relu6', 'Elu', 'Tanh', 'Sigmoid'].map(
    (op) => [op, (x: Tensor) => x.context.execute(op, [x])[0]] as const,
  ),
]);

/** Tracing fuses the pieces again, for devices that can. */
function fused(core: Rewrite): Rewrite {
  return widened(([x, weights, ...args], attrs, tools) =>
    ((attrs.fused_ops ?? []) as string[]).reduce(
      (y, name) => {
        const epilogue = EPILOGUES.get(name);
        if (epilogue) return epilogue(y, args, attrs);
        throw new StatusError(
          'UNIMPLEMENTED',
          `fused op ${show(name)} is not supported. Freeze without Grappler's remapper.`,
        );
      },
      first(core([x, weights], attrs, tools)),
    ),
  );
}

const conv2d = grouped('Conv2D');
const depthwise = alias('DepthwiseConv2dNative', ...WINDOW);

/** Standard ops, for when their `data_format` is not NHWC. */
export const OTHER_LAYOUTS: Rewrites = {
  DepthwiseConv2dNative: anyLayout(depthwise),
  Conv2DBackpropInput: anyLayout((inputs, attrs, tools) => convolveBack(inputs[0], inputs, attrs, tools), 2),
  MaxPool: anyLayout(alias('MaxPool', 'ksize', 'strides', 'padding', 'explicit_paddings')),
  AvgPool: anyLayout(alias('AvgPool', 'ksize', 'strides', 'padding')),
  MaxPool3D: anyLayout(alias('MaxPool3D', 'ksize', 'strides', 'padding')),
  AvgPool3D: anyLayout(alias('AvgPool3D', 'ksize', 'strides', 'padding')),
  DepthToSpace: anyLayout(alias('DepthToSpace', 'block_size')),
  SpaceToDepth: anyLayout(alias('SpaceToDepth', 'block_size')),
  FusedBatchNormV3: batchNorm,
};

export const LAYERS: Rewrites = {
  Conv2D: anyLayout(conv2d),
  Conv2DBackpropInput: (inputs, attrs, tools) => convolveBack(tools.operand(0), inputs, attrs, tools),
  Conv3D: anyLayout(grouped('Conv3D')),
  Conv3DBackpropInputV2: anyLayout(conv3dBackprop, 2),
  MaxPoolV2: ([x], attrs, tools) =>
    OTHER_LAYOUTS.MaxPool([x], { ...attrs, ksize: tools.ints(1), strides: tools.ints(2) }, tools),
  FusedBatchNorm: batchNorm,
  FusedBatchNormV2: batchNorm,
  BatchNormWithGlobalNormalization: widened(([x, mean, variance, offset, scale], attrs) => {
    const gain = ops.rsqrt(ops.add(variance, attrs.variance_epsilon as number));
    return ops.add(ops.mul(ops.sub(x, mean), attrs.scale_after_normalization ? ops.mul(gain, scale) : gain), offset);
  }),
  ResizeBicubic: resizeBicubic,
  ExtractImagePatches: extractPatches,
  _FusedMatMul: fused(alias('MatMul', 'transpose_a', 'transpose_b')),
  _FusedConv2D: anyLayout(fused(conv2d)),
  _FusedDepthwiseConv2dNative: anyLayout(fused(depthwise)),
};
