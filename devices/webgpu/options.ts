// What programs say to a WebGPU device and hear from it. These types need no WebGPU package.
import { NARROW_ELEMENTS } from '../../kit/index.js';
import { option, type ValueType } from '../../sdk/index.js';
import { THREAD_OPTIONS } from '../worker/index.js';

/** A bool is 0 or 1 in four bytes. */
export const TYPES = { float32: 'f32', int32: 'i32', bool: 'u32', ...NARROW_ELEMENTS };
export const DTYPES = Object.keys(TYPES) as readonly ValueType[];

/** A number or part of a name from `webgpuStatus`, or what to prefer. */
export type AdapterChoice = number | 'high-performance' | 'low-power' | (string & {});

export interface AdapterInfo {
  readonly index: number;
  readonly name: string;
  /** Such as `vulkan`, `metal` or `d3d12`. */
  readonly backend: string;
  readonly vendor: string;
  readonly description: string;
  /** It runs on the CPU. */
  readonly software: boolean;
  /** A bool takes four bytes. */
  readonly maxTensorBytes: number;
  /** Set if it cannot be chosen, because Dawn takes the adapter of this number for its name. The figures are then that one's. */
  readonly hiddenBy?: number;
}

/** What an adapter says of itself. */
export type OpenAdapter = Omit<AdapterInfo, 'index' | 'name' | 'backend' | 'hiddenBy'>;

export interface WebgpuStatus {
  readonly adapters: readonly AdapterInfo[];
  /** If there are none: why, and what to do. */
  readonly reason?: string;
}

export interface WebgpuOptions {
  /** Default: `GPU:0`. */
  readonly name?: string;
  /** Default: `high-performance`. */
  readonly adapter?: AdapterChoice;
  /** Bytes that its tensors, temporaries and idle buffers may take. Default: what the driver gives. */
  readonly memoryLimit?: number;
  /** How products are tiled. Default: in registers on a software adapter, and else through workgroup memory. */
  readonly tiling?: 'workgroup' | 'register';
  /** The device is lost if one wait for the GPU takes longer. Default: the context's `timeoutMs`. */
  readonly timeoutMs?: number;
  /** Node options for its thread. Default: none. */
  readonly execArgv?: readonly string[];
}

export interface WebgpuMethods {
  /** The adapter that the device is on. */
  adapter(): Promise<OpenAdapter>;
}

export const OPTIONS = {
  ...THREAD_OPTIONS,
  adapter: option.rule(
    "the number or part of the name of an adapter that `tensoryard devices` lists, 'high-performance' or 'low-power'",
    (choice) => (typeof choice === 'string' ? choice !== '' : Number.isInteger(choice) && (choice as number) >= 0),
  ),
  memoryLimit: option.integer(1, Number.MAX_SAFE_INTEGER),
  tiling: option.oneOf('workgroup', 'register'),
};
