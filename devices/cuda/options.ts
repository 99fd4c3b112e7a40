// What programs say to a CUDA device and hear from it.
import { NARROW_ELEMENTS } from '../../kit/index.js';
import { option, type ValueType } from '../../sdk/index.js';
import { THREAD_OPTIONS } from '../worker/index.js';

export const TYPES = {
  float32: 'f32',
  float64: 'f64',
  int32: 'i32',
  int64: 'i64',
  uint8: 'u8',
  bool: 'u8',
  ...NARROW_ELEMENTS,
};
export const DTYPES = Object.keys(TYPES) as readonly ValueType[];

export interface CudaCard {
  /** For `cudaDevice`. It counts the cards that `CUDA_VISIBLE_DEVICES` leaves. */
  readonly index: number;
  readonly name: string;
  readonly memoryBytes: number;
  /** Such as `9.0`. */
  readonly computeCapability: string;
}

export interface CudaStatus {
  /** The cards that `cudaDevice` can open. */
  readonly devices: readonly CudaCard[];
  /** If there are none: why, and what to do. */
  readonly reason?: string;
}

export interface CudaOptions {
  /** Default: `GPU:0`. */
  readonly name?: string;
  /** The card, as `cudaStatus` numbers them. Default: 0. */
  readonly index?: number;
  /** With `tf32`, products and convolutions of float32 may round their operands to 10 bits of mantissa. Default: `float32`. */
  readonly math?: 'float32' | 'tf32';
  /** Bytes that its tensors, temporaries and idle buffers may take. Default: what the driver gives. */
  readonly memoryLimit?: number;
  /** The device is lost if one wait for the GPU takes longer. Default: the context's `timeoutMs`. */
  readonly timeoutMs?: number;
  /** Node options for its thread. Default: none. */
  readonly execArgv?: readonly string[];
}

export interface CudaMethods {
  /** The card that the device is on, and whether it has found the libraries for products and for convolutions. */
  card(): Promise<CudaCard & { readonly cublas: boolean; readonly cudnn: boolean }>;
}

export const OPTIONS = {
  ...THREAD_OPTIONS,
  index: option.integer(0, 2 ** 31 - 1),
  math: option.oneOf('float32', 'tf32'),
  memoryLimit: option.integer(1, Number.MAX_SAFE_INTEGER),
};
