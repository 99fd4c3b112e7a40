// Two-dimensional convolution, full, depthwise and grouped, with the backward ops of each.
import { FLOAT_TYPES, type DType } from '../../base/dtype.js';
import { formatShape, type Shape } from '../../base/shape.js';
import { invalid, StatusError } from '../../base/status.js';
import { attr, type AttrDefs, type Attrs } from '../../contract/attrs.js';
import { defineOp, type InputDef, type InputSpec, type OpInputs } from '../../contract/op.js';
import type { Operand, Tensor } from '../../contract/tensor.js';
import { call, STANDARD_PREFIX } from '../functions/call.js';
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
  /** Whether the channels come in groups, each with filters of its own. Such ops are composite. */
  readonly grouped?: boolean;
  /** How each tensor follows from the others, with the image as patches: `[pixels, taps, channels]`. */
  readonly contract?: (target: number, known: (part: number, shape: Shape) => Tensor, sizes: Sizes) => Tensor;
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
  const groups = window.channels / filter[2];
  const divides = !family.depthwise && Number.isInteger(groups) && filter[3] % groups === 0;
  if (family.grouped ? !divides : window.channels !== filter[2]) {
    const mismatch = `the input has ${window.channels} channels and the filter takes ${filter[2]}`;
    if (divides)
      throw new StatusError('UNIMPLEMENTED', `${mismatch}. For a grouped convolution, use conv2d or GroupedConv2D.`);
    const orGrouped = `, or give a number of groups that divides both the input's channels and the ${filter[3]} filters`;
    throw invalid(`${mismatch}. Make them equal${family.depthwise ? '' : orGrouped}.`);
  }
  return { window, shapes: [image, filter, outputShape(window, filter[3] * (family.depthwise ? filter[2] : 1))] };
}

const INPUTS: readonly (readonly InputDef[])[] = [
  [hostInput('input_sizes', 'int32'), input('filter'), input('out_backprop')],
  [input('input'), hostInput('filter_sizes', 'int32'), input('out_backprop')],
  [input('input'), input('filter')],
];

/** The inputs of the op that computes `target`, which has `shape`, from the other two `parts`. */
function operandsFor(target: number, parts: readonly Operand[], shape: Shape): Operand[] {
  return target === RESULT ? parts.slice(0, RESULT) : parts.with(target, shape);
}

/** Groups lie along the last axis of all three tensors. With one channel in each, the convolution is depthwise. */
function byGroups(target: number, inputs: readonly Tensor[], shapes: readonly Shape[], attrs: Attrs): Tensor {
  const [height, width, depth, filters] = shapes[FILTER];
  const groups = shapes[IMAGE][3] / depth;
  if (depth === 1) {
    const filter = [height, width, groups, filters / groups];
    const parts = target === FILTER ? inputs : inputs.with(FILTER, ops.reshape(inputs[FILTER], filter));
    const operands = operandsFor(target, parts, target === FILTER ? filter : shapes[target]);
    return ops.reshape(call(DEPTHWISE.names[target], operands, attrs), shapes[target]);
  }
  const pieces = inputs.map((x, part) => (part === target ? [] : ops.split(x, groups, 3)));
  const shape = shapes[target].with(3, shapes[target][3] / groups);
  const ofGroup = (_: unknown, i: number) =>
    call(
      FULL.names[target],
      operandsFor(
        target,
        pieces.map((each) => each[i]),
        shape,
      ),
      attrs,
    );
  return ops.concat(Array.from({ length: groups }, ofGroup), 3);
}

function convolutionOp<Name extends string, Defs extends AttrDefs>(family: Family<Name, Defs>, target: number) {
  const resolveCall = (inputs: readonly InputSpec[], attrs: Attrs) => {
    const [image, filter] = [IMAGE, FILTER].map((part) =>
      part === target ? shapeFrom(inputs[part], INPUTS[part][part].name) : inputs[part].shape,
    );
    return resolve(family, image, filter, attrs);
  };
  return defineOp({
    name: family.names[target],
    ...(family.grouped && { composite: true }),
    inputs: INPUTS[target],
    sharding({ inputs, attrs }: OpInputs) {
      // Groups must stay together, and a lone channel would be taken to broadcast.
      const isTied = family.grouped || (family.depthwise && resolveCall(inputs, attrs).window.channels === 1);
      const terms = isTied
        ? ['b___', '____', 'b___']
        : family.depthwise
          ? ['b__c', '__c_', 'b__c']
          : ['b__c', '__cf', 'b__f'];
      return {
        axes: `${terms.toSpliced(target, 1).join()}->${terms[target]}`,
        shapeInput: target === RESULT ? undefined : target,
      };
    },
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
      const [depth, filters, resultChannels] = [shapes[FILTER][2], shapes[FILTER][3], shapes[RESULT][3]];
      // How many of the result's channels each of the image's feeds.
      const fed = family.grouped ? (filters * depth) / window.channels : filters;
      return [
        accumulate(outputs[0], (sums, { add, mul }) => {
          const [x, w, y] = [IMAGE, FILTER, RESULT].map((part) => (part === target ? sums : elementsOf(inputs[part])));
          forEachTap(tapsOf(window), (i, pixel, tap, channel) => {
            const first = family.depthwise ? channel * fed : Math.floor(channel / depth) * fed;
            let j = (tap * depth + (channel % depth)) * filters + (family.depthwise ? 0 : first);
            let k = pixel * resultChannels + first;
            for (const end = j + fed; j < end; j++, k++) {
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
      if (family.grouped) return [byGroups(target, inputs, shapes, attrs)];
      const taps: Taps = tapsOf(window);
      const sizes = {
        pixels: window.batch * taps.positions,
        taps: taps.size,
        channels: window.channels,
        filters: shapes[FILTER][3],
      };
      const known = (part: number, shape: Shape) =>
        ops.reshape(part === IMAGE ? patchesOf(inputs[part], taps) : inputs[part], shape);
      const computed = family.contract!(target, known, sizes);
      return [target === IMAGE ? sumPatches(computed, taps) : ops.reshape(computed, shapes[target])];
    },
    gradient({ inputs, attrs }, [upstream]) {
      const parts = [IMAGE, FILTER, RESULT].map((part) => (part === target ? upstream : inputs[part]));
      const prefix = family.grouped ? STANDARD_PREFIX : '';
      return inputs.map((_, part) =>
        part === target
          ? null
          : () => call(prefix + family.names[part], operandsFor(part, parts, parts[part].shape), attrs),
      );
    },
    samples: (dtype) =>
      [...SAMPLE_SLIDES, SAMPLE_EXPLICIT_SLIDE, { ...SAMPLE_SLIDES[0], dilations: [1, 2, 2, 1] }].map((attrs, i) => {
        const [image, filter] = family.grouped
          ? [
              [2, 4, 5, 4],
              [2, 3, 1 + (i % 2), 4],
            ]
          : [
              [2, 4, 5, 2],
              [2, 3, 2, 3],
            ];
        const { shapes } = resolve(family, image, filter, attrs);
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

const GROUPED = {
  names: ['GroupedConv2DBackpropInput', 'GroupedConv2DBackpropFilter', 'GroupedConv2D'] as const,
  types: DEPTHWISE.types,
  attrs: {},
  depthwise: false,
  grouped: true,
} satisfies Family;

export const CONVOLUTION_OPS = [
  ...[RESULT, IMAGE, FILTER].map((target) => convolutionOp(FULL, target)),
  ...[RESULT, IMAGE, FILTER].map((target) => convolutionOp(DEPTHWISE, target)),
  ...[RESULT, IMAGE, FILTER].map((target) => convolutionOp(GROUPED, target)),
];
