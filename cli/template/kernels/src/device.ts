// The device. Each kernel is a speed-up: every other op decomposes into these, or falls back to CPU:0.
import { defineDevice, type PhysicalDevice } from 'tensoryard/plugin';
import { map } from './kernels.js';

export interface DeviceOptions {
  /** Default: `__TYPE__:0`. */
  readonly name?: string;
}

/** A payload is whatever stands for a tensor's values on the device: here an array, on hardware a pointer. */
export default function createDevice({ name = '__TYPE__:0' }: DeviceOptions = {}): PhysicalDevice<Float32Array> {
  return defineDevice<Float32Array>({
    name,
    dtypes: ['float32'],
    copyIn: ({ data }) => data as Float32Array,
    copyOut: (payload) => payload,
    kernels: {
      Neg: map((x) => -x),
      Relu: map((x) => Math.max(x, 0)),
    },
  });
}
