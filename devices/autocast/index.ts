// tensoryard/devices/autocast: a wrapper that computes products, convolutions and attention in a 16-bit float.
import {
  ALL_TYPES,
  checkOptions,
  option,
  wrapDevice,
  type CustomDevice,
  type DeviceRef,
  type Wrapped,
} from '../../sdk/index.js';
import { cast } from '../../sdk/ops/index.js';

export interface AutocastOptions {
  /** Default: `AUTOCAST:0`. */
  readonly name?: string;
  /** The device that it wraps. Default: `CPU:0`. */
  readonly over?: DeviceRef;
  /** Default: `bfloat16`, which has float32's range and so needs no loss scaling. */
  readonly dtype?: 'float16' | 'bfloat16';
}

/** Gradients are ops on the wrapper too, so theirs are here. */
const PRODUCTS =
  /^(standard:)?(MatMul|BatchMatMulV2|Einsum|Attention(Grad)?|(Grouped)?Conv[23]D(Backprop\w+)?|DepthwiseConv2dNative(Backprop\w+)?)$/;

/** The program sees float32 throughout: each such op's inputs are rounded on the way in, and its results widened again. */
export function autocastDevice(options: AutocastOptions = {}): CustomDevice<Wrapped> {
  checkOptions('autocastDevice', options, {
    name: option.string,
    over: option.device,
    dtype: option.oneOf('float16', 'bfloat16'),
  });
  const { name = 'AUTOCAST:0', over, dtype = 'bfloat16' } = options;
  return wrapDevice({
    name,
    over,
    traceable: true,
    dtypes: ALL_TYPES,
    takesComposites: true,
    execute(op, next) {
      if (op.attrs.T !== 'float32' || !PRODUCTS.test(op.name)) return next(op);
      const inputs = op.inputs.map((x) => (x.dtype === 'float32' ? cast(x, dtype) : x));
      return next({ ...op, inputs }).map((y) => (y.dtype === dtype ? cast(y, 'float32') : y));
    },
  });
}
