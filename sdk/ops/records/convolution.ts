// Two-dimensional convolution, full and depthwise, with the backward ops of each.
import { FLOAT_TYPES, type DType } from '../../base/dtype.js';
import { formatShape, type Shape } from '../../base/shape.js';
import { invalid, StatusError } from '../../base/status.js';
import { attr, type AttrDefs, type Attrs } from '../../contract/attrs.js';
import { defineOp, type InputDef, type InputSpec, type OpInputs } from '../../contract/op.js';
import type { Operand, Tensor } from '../../contract/tensor.js';
import { call } from '../functions/call.js';
import { resolveWindow, type WindowGeometry } from '../geometry/index.js';
import { accumulate, elementsOf } from './shared/elements.js';
import {
  forEachTap,
  outputShape,
  patchesOf,
  SAMPLE_EXPLICIT_SLIDE,
  SAMPLE_SLIDES,
  sumPatches,
  tapsOf,
  type Taps,
} from './shared/patches.js';
import { ints, sample, values } from './shared/samples.js';
import { checkShapeIs, hostInput, input, shapeFrom } from './shared/signature.js';
import * as ops from '../index.js';

/*
 * A convolution ties together three tensors: an image, a filter and a result. Each of a family's three ops computes
 * one of them from the other two, by the same products, and its gradients are the other two ops. The ops list their
 * inputs in that same order, with a shape standing in for the image or filter that is being computed.
 */
const [IMAGE, FILTER, RESULT] = [0, 1, 2];

interface Family<Name extends string = string, Defs extends AttrDefs = AttrDefs> {
  /** The ops that compute the image, the filter and the result. */
  readonly names: readonly Name[];
  readonly types: readonly (readonly DType[])[];
  readonly attrs: Defs;
  /** Whether each input channel has output channels of its own. */
  readonly depthwise: boolean;
  /** How each tensor follows from the others, with the image as patches: `[pixels, taps, channels]`. */
  readonly contract: (target: number, known: (part: number, shape: Shape) => Tensor, sizes: Sizes) => Tensor;
}

interface Sizes {
  readonly pixels: number;
  readonly taps: number;
  readonly channels: number;
  /** The filter's last axis. */
  readonly filters: number;
}

/** The window, and the shapes of the image, the filter and the result. */
function resolve(
  family: Family,
  image: Shape,
  filter: Shape,
  attrs: Attrs,
): { window: WindowGeometry; shapes: Shape[] } {
  if (filter.length !== 4 || filter[0] * filter[1] === 0) {
    throw invalid(
      `the filter has shape ${formatShape(filter)}. Give [height, width, input channels, ${family.depthwise ? 'multiplier' : 'output channels'}], with at least one tap.`,
    );
  }
  const window = resolveWindow(image, filter, attrs);
  if (window.channels !== filter[2]) {
    const mismatch = `the input has ${window.channels} channels and the filter takes ${filter[2]}`;
    const groups = window.channels / filter[2];
    const grouped = !family.depthwise && Number.isInteger(groups) && filter[3] % groups === 0;
    throw grouped
      ? new StatusError(
          'UNIMPLEMENTED',
          `${mismatch}: grouped convolution is not supported. Split the channels, or use depthwiseConv2d.`,
        )
      : invalid(`${mismatch}. Make them equal.`);
  }
  return { window, shapes: [image, filter, outputShape(window, filter[3] * (family.depthwise ? filter[2] : 1))] };
}

const INPUTS: readonly (readonly InputDef[])[] = [
  [hostInput('input_sizes', 'int32'), input('filter'), input('out_backprop')],
  [input('input'), hostInput('filter_sizes', 'int32'), input('out_backprop')],
  [input('input'), input('filter')],
];

function convolutionOp<Name extends string, Defs extends AttrDefs>(family: Family<Name, Defs>, target: number) {
  const resolveCall = (inputs: readonly InputSpec[], attrs: Attrs) => {
    const [image, filter] = [IMAGE, FILTER].map((part) =>
      part === target ? shapeFrom(inputs[part], INPUTS[part][part].name) : inputs[part].shape,
    );
    return resolve(family, image, filter, attrs);
  };
  return defineOp({
    name: family.names[target],
    inputs: INPUTS[target],
    attrs: {
      T: attr.type(family.types[target]),
      strides: attr.ints(),
      padding: attr.oneOf(['SAME', 'VALID', 'EXPLICIT']),
      explicit_paddings: attr.ints([]),
      dilations: attr.ints([1, 1, 1, 1]),
      data_format: attr.oneOf(['NHWC'], 'NHWC', ['NCHW']),
      ...family.attrs,
    },
    infer({ inputs, attrs }: OpInputs) {
      const { shapes } = resolveCall(inputs, attrs);
      if (target !== RESULT) checkShapeIs(inputs[RESULT], shapes[RESULT], 'out_backprop');
      return [{ dtype: attrs.T as DType, shape: shapes[target] }];
    },
    reference({ inputs, attrs, outputs }) {
      const { window, shapes } = resolveCall(inputs, attrs);
      const [filters, resultChannels] = [shapes[FILTER][3], shapes[RESULT][3]];
      return [
        accumulate(outputs[0], (sums, { add, mul }) => {
          const [x, w, y] = [IMAGE, FILTER, RESULT].map((part) => (part === target ? sums : elementsOf(inputs[part])));
          forEachTap(tapsOf(window), (i, pixel, tap, channel) => {
            let j = (tap * window.channels + channel) * filters;
            let k = pixel * resultChannels + (family.depthwise ? channel * filters : 0);
            for (const end = j + filters; j < end; j++, k++) {
              if (target === RESULT) y[k] = add(y[k], mul(x[i], w[j]));
              else if (target === FILTER) w[j] = add(w[j], mul(x[i], y[k]));
              else x[i] = add(x[i], mul(w[j], y[k]));
            }
          });
        }),
      ];
    },
    decompose({ inputs, specs, attrs }) {
      const { window, shapes } = resolveCall(specs, attrs);
      const taps: Taps = tapsOf(window);
      const sizes = {
        pixels: window.batch * taps.positions,
        taps: taps.size,
        channels: window.channels,
        filters: shapes[FILTER][3],
      };
      const known = (part: number, shape: Shape) =>
        ops.reshape(part === IMAGE ? patchesOf(inputs[part], taps) : inputs[part], shape);
      const computed = family.contract(target, known, sizes);
      return [target === IMAGE ? sumPatches(computed, taps) : ops.reshape(computed, shapes[target])];
    },
    gradient({ inputs, attrs }, [upstream]) {
      const parts = [IMAGE, FILTER, RESULT].map((part) => (part === target ? upstream : inputs[part]));
      const operandsFor = (part: number): Operand[] =>
        part === RESULT ? parts.slice(0, RESULT) : (parts as Operand[]).with(part, parts[part].shape);
      return inputs.map((_, part) =>
        part === target ? null : () => call(family.names[part], operandsFor(part), attrs),
      );
    },
    samples: (dtype) =>
      [...SAMPLE_SLIDES, SAMPLE_EXPLICIT_SLIDE, { ...SAMPLE_SLIDES[0], dilations: [1, 2, 2, 1] }].map((attrs) => {
        const { shapes } = resolve(family, [2, 4, 5, 2], [2, 3, 2, 3], attrs);
        return sample(
          INPUTS[target].map((_, part) =>
            part === target ? ints(...shapes[part]) : values(dtype, shapes[part], part),
          ),
          attrs,
        );
      }),
  });
}

const FULL = {
  names: ['Conv2DBackpropInput', 'Conv2DBackpropFilter', 'Conv2D'] as const,
  types: [[...FLOAT_TYPES, 'int32'], FLOAT_TYPES, [...FLOAT_TYPES, 'int32']],
  // A hint for TensorFlow's GPU kernels, which changes no result.
  attrs: { use_cudnn_on_gpu: attr.bool(true) },
  depthwise: false,
  contract(target, known, { pixels, taps, channels, filters }) {
    const matrix = (part: number) =>
      known(
        part,
        [
          [pixels, taps * channels],
          [taps * channels, filters],
          [pixels, filters],
        ][part],
      );
    if (target === IMAGE) return ops.matMul(matrix(RESULT), matrix(FILTER), { transposeB: true });
    if (target === FILTER) return ops.matMul(matrix(IMAGE), matrix(RESULT), { transposeA: true });
    return ops.matMul(matrix(IMAGE), matrix(FILTER));
  },
} satisfies Family;

const DEPTHWISE = {
  names: [
    'DepthwiseConv2dNativeBackpropInput',
    'DepthwiseConv2dNativeBackpropFilter',
    'DepthwiseConv2dNative',
  ] as const,
  types: [FLOAT_TYPES, FLOAT_TYPES, FLOAT_TYPES],
  attrs: {},
  depthwise: true,
  // Each tensor lacks one of the four axes, and is the product of the other two summed over that axis.
  contract(target, known, { pixels, taps, channels, filters }) {
    const lacking = [3, 0, 1];
    const [a, b] = [IMAGE, FILTER, RESULT]
      .filter((part) => part !== target)
      .map((part) => known(part, [pixels, taps, channels, filters].with(lacking[part], 1)));
    return ops.sum(ops.mul(a, b), lacking[target]);
  },
} satisfies Family;

export const CONVOLUTION_OPS = [
  ...[RESULT, IMAGE, FILTER].map((target) => convolutionOp(FULL, target)),
  ...[RESULT, IMAGE, FILTER].map((target) => convolutionOp(DEPTHWISE, target)),
];
