// Resize. Each axis is resampled in turn, by a table of the positions and weights that make each output element.
import { invalid, isFloat, sizeOf, DTYPES, type Tensor, type ValueType } from '../../../../sdk/index.js';
import * as ops from '../../../../sdk/ops/index.js';
import { checkArray } from '../../../importer/index.js';
import { type AsStored, type Call, type Result, type Rules } from '../call.js';
import { arrange, channelsLast, count, Value } from '../value.js';
import { alongAxis, distinctAxes, takeAlong, widened } from './shared.js';

interface ResizedAxis {
  /** Its place in the stored tensor. */
  readonly axis: number;
  readonly input: number;
  readonly output: number;
  readonly scale: number;
  /** The output's length before it was rounded. */
  readonly exact: number;
  /** The part that `tf_crop_and_resize` takes, from 0 to 1. */
  readonly region: readonly [number, number];
}

/** Scales are float32, so a quotient that should be whole is so only once it is rounded as one. */
const over = (position: number, scale: number): number => Math.fround(position / scale);

/** From an output element to its position in the input. */
const COORDINATES = {
  half_pixel: (i, { scale }) => over(i + 0.5, scale) - 0.5,
  half_pixel_symmetric: (i, { input, output, exact, scale }) =>
    (input / 2) * (1 - output / exact) + over(i + 0.5, scale) - 0.5,
  pytorch_half_pixel: (i, { scale, output }) => (output > 1 ? over(i + 0.5, scale) - 0.5 : 0),
  align_corners: (i, { input, exact }) => (exact === 1 ? 0 : (i * (input - 1)) / (exact - 1)),
  asymmetric: (i, { scale }) => over(i, scale),
  tf_half_pixel_for_nn: (i, { scale }) => over(i + 0.5, scale),
  tf_crop_and_resize: (i, { input, exact, region: [start, end] }) =>
    (start + (end - start) * (exact === 1 ? 0.5 : i / (exact - 1))) * (input - 1),
} satisfies Record<string, (i: number, axis: ResizedAxis) => number>;
type Coordinates = keyof typeof COORDINATES;

const ROUNDINGS = {
  round_prefer_floor: (position: number) => Math.ceil(position - 0.5),
  round_prefer_ceil: (position: number) => Math.floor(position + 0.5),
  floor: Math.floor,
  ceil: Math.ceil,
};

/** The weight of a sample at this distance, which is under 2. */
function cubicWeight(distance: number, a: number): number {
  return distance <= 1
    ? ((a + 2) * distance - (a + 3)) * distance ** 2 + 1
    : distance < 2
      ? a * (((distance - 5) * distance + 8) * distance - 4)
      : 0;
}

function axesOf(node: Call, { x, at }: AsStored, isOld: boolean): ResizedAxis[] {
  const axes = distinctAxes(node.ints('axes') ?? count(x.shape.length), x.shape.length).map(at);
  const given = (input: number): number[] | undefined =>
    node.has(input) && sizeOf(node.value(input).shape) > 0 ? node.numbers(input) : undefined;
  const sizes = isOld ? undefined : given(3);
  const scales = sizes?.map((size, i) => size / x.shape[axes[i]]) ?? (isOld ? node.list(1, 'scales') : given(2)) ?? [];
  if (scales.length !== axes.length || !scales.every((scale, i) => scale > 0 || x.shape[axes[i]] === 0))
    throw invalid(`it needs a positive scale or size for each of ${axes.length} axes.`);
  const policy = sizes ? node.choice('keep_aspect_ratio_policy', 'stretch', 'not_larger', 'not_smaller') : 'stretch';
  const regions =
    !isOld &&
    node.choice('coordinate_transformation_mode', ...(Object.keys(COORDINATES) as Coordinates[])) ===
      'tf_crop_and_resize'
      ? given(1)
      : undefined;
  const resized = axes.map((axis, i): ResizedAxis => {
    const [input, scale] = [
      x.shape[axis],
      policy === 'stretch' ? scales[i] : (policy === 'not_larger' ? Math.min : Math.max)(...scales),
    ];
    // Scales are float32, and their products are meant to be rounded as such.
    const exact = sizes && policy === 'stretch' ? sizes[i] : Math.fround(input * scale);
    const output = policy === 'stretch' ? Math.floor(exact) : Math.round(exact);
    return {
      axis,
      input,
      output,
      scale: Math.fround(scale),
      exact,
      region: [regions?.[i] ?? 0, regions?.[i + axes.length] ?? 1],
    };
  });
  if (node.node.producer !== 'pytorch') return resized;
  // ONNX defines another result than PyTorch means where a scale gives no whole length. ONNX Runtime gives PyTorch's.
  if (resized.every(({ input, output }) => input === output)) return [];
  return resized.map((axis) => ({ ...axis, exact: axis.output }));
}

function interpolate(
  node: Call,
  x: Tensor,
  { axis, input, scale }: ResizedAxis,
  positions: number[],
  isCubic: boolean,
): Tensor {
  const stretch = node.flag('antialias') ? Math.min(1, scale) : 1;
  const [a, excludes] = [node.attr('cubic_coeff_a', -0.75), node.flag('exclude_outside')];
  const reach = (isCubic ? 2 : 1) / stretch;
  const taps = Math.ceil(2 * reach);
  checkArray('the samples of an axis', positions.length * taps);
  const sources = positions.map((position) => count(taps, Math.floor(position - reach) + 1));
  const weights = sources.flatMap((row, i) => {
    const each = row.map((source) => {
      const distance = Math.abs(source - positions[i]) * stretch;
      return excludes && (source < 0 || source >= input)
        ? 0
        : isCubic
          ? cubicWeight(distance, a)
          : Math.max(0, 1 - distance);
    });
    const total = each.reduce((sum, weight) => sum + weight);
    return each.map((weight) => weight / total);
  });
  const samples = takeAlong(
    x,
    axis,
    sources.flat().map((source) => Math.min(Math.max(source, 0), input - 1)),
    [positions.length, taps],
  );
  const shape = [positions.length, taps, ...x.shape.slice(axis + 1).map(() => 1)];
  return ops.sum(ops.mul(samples, node.ctx.tensor(weights, { dtype: x.dtype as ValueType, shape })), axis + 1);
}

/** Whether our own bilinear op, which works out its scales from the lengths, gives the same. */
function isBilinear(
  node: Call,
  { x, order }: AsStored,
  axes: readonly ResizedAxis[],
  coordinates: Coordinates,
): boolean {
  const isPlain =
    ['half_pixel', 'pytorch_half_pixel', 'align_corners', 'asymmetric'].includes(coordinates) &&
    !node.flag('antialias');
  const isImage = x.dtype === 'float32' && order.length === 4 && axes.every(({ axis }) => order[axis] >= 2);
  return (
    isPlain &&
    isImage &&
    axes.every(
      ({ input, output, scale, exact }) => output > 1 && exact === output && scale === Math.fround(output / input),
    )
  );
}

function resize(node: Call): Result {
  const isOld = node.opset < 11;
  const stored = node.asStored(0);
  const mode = node.choice('mode', 'nearest', 'linear', 'bilinear', 'cubic');
  const coordinates = isOld
    ? 'asymmetric'
    : node.choice('coordinate_transformation_mode', ...(Object.keys(COORDINATES) as Coordinates[]));
  const axes = axesOf(node, stored, isOld).filter(
    ({ input, scale, region }) => input > 0 && (scale !== 1 || region[0] !== 0 || region[1] !== 1),
  );
  if (axes.length === 0) return node.value(0);
  if (mode.endsWith('linear') && isBilinear(node, stored, axes, coordinates)) {
    const size = [2, 3].map(
      (axis) => axes.find((each) => each.axis === stored.at(axis))?.output ?? node.value(0).shape[axis],
    );
    const options = {
      alignCorners: coordinates === 'align_corners',
      halfPixelCenters: coordinates.endsWith('half_pixel'),
    };
    return new Value(
      ops.resizeBilinear(arrange(stored.x, stored.order, channelsLast(4)), size, options),
      channelsLast(4),
    );
  }
  const isRounded = mode !== 'nearest' && !isFloat(stored.x.dtype);
  let y = isRounded ? ops.cast(stored.x, 'float32') : stored.x;
  const outside: Tensor[] = [];
  for (const each of axes) {
    const positions = count(each.output).map((i) => COORDINATES[coordinates](i, each));
    const rounding = isOld
      ? each.scale < 1
        ? 'ceil'
        : 'floor'
      : node.choice('nearest_mode', ...(Object.keys(ROUNDINGS) as (keyof typeof ROUNDINGS)[]));
    const nearest = (position: number): number =>
      Math.min(Math.max(ROUNDINGS[rounding](Math.fround(position)), 0), each.input - 1);
    y =
      mode === 'nearest'
        ? takeAlong(y, each.axis, positions.map(nearest))
        : interpolate(node, y, each, positions, mode === 'cubic');
    if (coordinates === 'tf_crop_and_resize')
      outside.push(
        alongAxis(
          node.ctx.tensor(
            positions.map((position) => position < 0 || position > each.input - 1),
            { dtype: 'bool' },
          ),
          each.axis,
          y.shape.length,
        ),
      );
  }
  for (const isOutside of outside) y = ops.where(isOutside, node.attr('extrapolation_value', 0), y);
  const [least, most] = DTYPES[stored.x.dtype as ValueType].range ?? [];
  return stored.wrap(
    isRounded ? ops.cast(ops.clipByValue(ops.round(y), Number(least), Number(most)), stored.x.dtype) : y,
  );
}

export const RESIZE: Rules = { Resize: widened(resize), Upsample: widened(resize) };
