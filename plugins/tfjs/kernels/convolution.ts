// Convolutions and their gradients. Images with their channels first are transposed there and back.
import type * as Core from '@tensorflow/tfjs-core';
import type { Shape, Tensor } from '../../../sdk/index.js';
import * as ops from '../../../sdk/ops/index.js';
import { CHANNELS_FIRST, CHANNELS_LAST, fused, type Mapping, type Mappings, type Surroundings } from './mapping.js';
import { withTail, type TailAttrs } from './products.js';
import { fromFirstWindow, sized, stepsOf, volumePadding } from './window.js';

type Attrs = Core.Conv2DAttrs & Core.Conv2DBackpropInputAttrs & Core.Conv2DBackpropFilterAttrs & TailAttrs;
type Four = [number, number, number, number];

function geometry(images: Shape, filter: Shape, attrs: Attrs, depthwise: boolean, { tf }: Surroundings) {
  const { strides, dilations, pad, dimRoundingMode, dataFormat } = attrs;
  // TF.js's depthwise kernels ignore the format.
  const isFirst = dataFormat === 'NCHW' && !depthwise;
  const format = isFirst ? 'channelsFirst' : 'channelsLast';
  const window = tf.backend_util.computeConv2DInfo(
    images as Four,
    filter as Four,
    strides,
    dilations ?? 1,
    pad,
    dimRoundingMode,
    depthwise,
    format,
  );
  const { batchSize, inHeight, inWidth, inChannels, outHeight, outWidth, outChannels } = window;
  return {
    isFirst,
    options: { ...stepsOf(window), dilations: [window.dilationHeight, window.dilationWidth] as const },
    input: [batchSize, inHeight, inWidth, inChannels],
    output: [batchSize, outHeight, outWidth, outChannels],
    enter: (x: Tensor): Tensor => (isFirst ? ops.transpose(x, CHANNELS_LAST) : x),
    leave: (y: Tensor): Tensor => (isFirst ? ops.transpose(y, CHANNELS_FIRST) : y),
  };
}

/** A vector has one value for each channel in either format. */
function withChannelsLast(operand: Tensor): Tensor {
  const { shape } = operand;
  return shape.length < 2 ? operand : ops.transpose(ops.reshape(operand, [1, 1, ...shape].slice(-4)), CHANNELS_LAST);
}

function forward(depthwise: boolean): Mapping {
  const convolve = depthwise ? ops.depthwiseConv2d : ops.conv2d;
  return (inputs, attrs: Attrs, surroundings) => {
    const { x, filter } = inputs;
    const { isFirst, options, output, enter, leave } = geometry(x.shape, filter.shape, attrs, depthwise, surroundings);
    const product = sized(convolve(enter(x), filter, options), output);
    return leave(withTail(product, inputs, attrs, isFirst ? withChannelsLast : undefined));
  };
}

function inputGradient(depthwise: boolean): Mapping {
  const gradient = depthwise ? ops.depthwiseConv2dBackpropInput : ops.conv2dBackpropInput;
  return ({ dy, filter }, attrs: Attrs, surroundings) => {
    const { options, input, enter, leave } = geometry(attrs.inputShape, filter.shape, attrs, depthwise, surroundings);
    return leave(gradient(input, filter, enter(dy), options));
  };
}

function filterGradient(depthwise: boolean): Mapping {
  const gradient = depthwise ? ops.depthwiseConv2dBackpropFilter : ops.conv2dBackpropFilter;
  return ({ x, dy }, attrs: Attrs, surroundings) => {
    const { options, enter } = geometry(x.shape, attrs.filterShape, attrs, depthwise, surroundings);
    return gradient(enter(x), attrs.filterShape, enter(dy), options);
  };
}

const conv3d: Mapping = ({ x, filter }, { strides, dilations, pad }: Core.Conv3DAttrs, { tf }) => {
  const window = tf.backend_util.computeConv3DInfo(x.shape as never, filter.shape as never, strides, dilations, pad);
  const options = { strides, dilations, padding: volumePadding(pad) };
  return sized(ops.conv3d(fromFirstWindow(x, window), filter, options), window.outShape);
};

export const CONVOLUTIONS: Mappings = {
  Conv2D: forward(false),
  FusedConv2D: fused(forward(false), 0),
  Conv2DBackpropInput: inputGradient(false),
  Conv2DBackpropFilter: filterGradient(false),
  DepthwiseConv2dNative: forward(true),
  FusedDepthwiseConv2D: fused(forward(true), 0),
  DepthwiseConv2dNativeBackpropInput: inputGradient(true),
  DepthwiseConv2dNativeBackpropFilter: filterGradient(true),
  Conv3D: conv3d,
};
