// Convolution and pooling of `[batch, depth, height, width, channels]` tensors, by two-dimensional ops on their planes.
import { FLOAT_TYPES } from '../../base/dtype.js';
import { formatShape, sizeOf, type Shape } from '../../base/shape.js';
import { invalid } from '../../base/status.js';
import { attr, type Attrs } from '../../contract/attrs.js';
import { defineOp } from '../../contract/op.js';
import { call } from '../functions/call.js';
import { resolveWindow } from '../geometry/index.js';
import * as ops from '../index.js';
import { indexTable } from './shared/elements.js';
import { sample, values } from './shared/samples.js';
import { checkRank, checkShapeIs, input } from './shared/signature.js';

const SLIDE = {
  T: attr.type(FLOAT_TYPES),
  strides: attr.ints(),
  padding: attr.oneOf(['SAME', 'VALID']),
  data_format: attr.oneOf(['NDHWC'], 'NDHWC', ['NCDHW']),
};
const SAMPLE_SLIDES = [
  { strides: [1, 2, 1, 2, 1], padding: 'SAME' },
  { strides: [1, 1, 1, 1, 1], padding: 'VALID' },
];

/** A window of `size` as two: one down the depth, as over the rows of an image, and one over each plane. */
function splitWindow(volume: Shape, size: Shape, attrs: Attrs) {
  const [down, across]: Record<string, Attrs[string]>[] = [{ padding: attrs.padding }, { padding: attrs.padding }];
  for (const name of ['ksize', 'strides', 'dilations']) {
    const steps = attrs[name] as readonly number[] | undefined;
    if (!steps) continue;
    if (steps.length !== 5 || steps[0] !== 1 || steps[4] !== 1 || steps.some((step) => step < 1))
      throw invalid(
        `attribute ${name} is ${formatShape(steps)}. Give five positive numbers: [1, depth, height, width, 1].`,
      );
    [down[name], across[name]] = [[1, steps[1], 1, 1], steps.toSpliced(1, 1)];
  }
  const { rows: depth } = resolveWindow([1, volume[1], 1, 1], [size[0], 1], down);
  const { rows, columns } = resolveWindow(volume.slice(1), size.slice(1), across);
  return { down, across, depth, places: [volume[0], depth.output, rows.output, columns.output] };
}

const planesShape = ([batch, depth, ...plane]: Shape) => [batch * depth, ...plane];

const conv3d = defineOp({
  name: 'Conv3D',
  sharding: 'b___c,___cf->b___f',
  inputs: [input('input'), input('filter')],
  attrs: { ...SLIDE, dilations: attr.ints([1, 1, 1, 1, 1]) },
  composite: true,
  infer({ inputs: [x, filter], attrs }) {
    checkRank(x, 5, 'input');
    checkRank(filter, 5, 'filter');
    // A filter has a tap at least, and takes the input's channels.
    checkShapeIs(filter, [...filter.shape.slice(0, 3).map((taps) => taps || 1), x.shape[4], filter.shape[4]], 'filter');
    return [{ dtype: x.dtype, shape: [...splitWindow(x.shape, filter.shape, attrs).places, filter.shape[4]] }];
  },
  // A sum over the filter's planes. A tap outside the volume reads a plane of zeros that is put at its end.
  decompose({ inputs: [x, filter], attrs, outputs: [{ shape }] }) {
    const { across, depth } = splitWindow(x.shape, filter.shape, attrs);
    const { input: length, output, stride, dilation, before } = depth;
    const source =
      attrs.padding === 'SAME'
        ? ops.pad(
            x,
            [0, 1, 0, 0, 0].map((after) => [0, after]),
          )
        : x;
    const products = ops.unstack(filter).map((kernel, tap) => {
      const places = indexTable(output, (i) => i * stride + tap * dilation - before);
      const planes = ops.gather(
        source,
        places.map((place) => (place >= 0 && place < length ? place : length)),
        1,
      );
      return call('Conv2D', [ops.reshape(planes, planesShape(planes.shape)), kernel], across);
    });
    return [ops.reshape(ops.addN(products), shape)];
  },
  samples: (dtype) =>
    [...SAMPLE_SLIDES, { ...SAMPLE_SLIDES[1], padding: 'SAME', dilations: [1, 2, 1, 2, 1] }].map((slide) =>
      sample([values(dtype, [1, 3, 4, 3, 2]), values(dtype, [2, 3, 2, 2, 3], 1)], slide),
    ),
});

/** A maximum or a mean over a box is one over planes, and then one over their depth. */
function poolOp<Name extends string>(name: Name, flat: string) {
  return defineOp({
    name,
    inputs: [input('input')],
    attrs: { ...SLIDE, ksize: attr.ints() },
    composite: true,
    infer({ inputs: [x], attrs }) {
      checkRank(x, 5, 'input');
      return [{ dtype: x.dtype, shape: [...splitWindow(x.shape, attrs.ksize.slice(1), attrs).places, x.shape[4]] }];
    },
    decompose({ inputs: [x], attrs, outputs: [{ shape }] }) {
      const { down, across } = splitWindow(x.shape, attrs.ksize.slice(1), attrs);
      const planes = call(flat, [ops.reshape(x, planesShape(x.shape))], across);
      const lines = ops.reshape(planes, [...x.shape.slice(0, 2), 1, sizeOf(shape.slice(2))]);
      return [ops.reshape(call(flat, [lines], down), shape)];
    },
    samples: (dtype) =>
      SAMPLE_SLIDES.map((slide) => sample([values(dtype, [1, 3, 4, 3, 2])], { ...slide, ksize: [1, 2, 3, 2, 1] })),
  });
}

export const VOLUME_OPS = [conv3d, poolOp('MaxPool3D', 'MaxPool'), poolOp('AvgPool3D', 'AvgPool')];
