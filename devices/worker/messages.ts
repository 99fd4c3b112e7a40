// What a worker device and its thread say to each other.
import type {
  Attrs,
  DType,
  HostTensor,
  OpSpec,
  ResolvedModule,
  Shape,
  StatusCode,
  TensorData,
  ValueType,
} from '../../sdk/index.js';
import { packAttrs, unpackAttrs } from './codec.js';

/** The hosted device, as far as it can be told without calling it. */
export interface Description {
  readonly name: string;
  readonly dtypes: readonly ValueType[] | undefined;
  /** `asks` is set where only the device's own `supports` can tell. */
  readonly kernels: readonly {
    readonly op: string;
    readonly dtypes: readonly ValueType[] | undefined;
    readonly asks: boolean;
  }[];
  readonly execute: { readonly asks: boolean } | undefined;
  readonly ops: readonly string[];
  readonly hasMemory: boolean;
}

/** A failure on the thread. It keeps its `id` wherever it spreads, so that it is reported once. */
export interface Failure {
  readonly id: number;
  readonly code: StatusCode;
  readonly message: string;
  readonly hook: string;
  readonly op: string | undefined;
}

export type Answer<T = unknown> =
  { readonly value: T; readonly failure?: undefined } | { readonly failure: Failure } | undefined;

type PackedSpec = readonly [DType, Shape, TensorData?];
export type PackedOp = readonly [name: string, attrs: Attrs, inputs: PackedSpec[], outputs: PackedSpec[]];

/** Payloads go by number. A `run` without an op is like the last one that had the same `form`. */
export type Request =
  | readonly ['run', form: number, inputs: number[], firstOutput: number, op?: PackedOp, kernel?: number]
  | readonly ['copyIn', id: number, tensor: HostTensor]
  | readonly ['copyOut', id: number, dtype: DType, shape: Shape]
  | readonly ['ready', id: number]
  | readonly ['supports', op: PackedOp]
  | readonly ['load', kernel: number, source: ResolvedModule, hook: string]
  | readonly ['method', name: string, args: unknown[]]
  | readonly ['open', name: string, timeoutMs: number]
  | readonly ['release' | 'sync' | 'memory' | 'clearCaches' | 'dispose'];

/** Releases ride on the next request, and come before it. */
export type Command = readonly [released: number[], request: Request];

export function packOp({ name, attrs, inputs, outputs }: OpSpec): PackedOp {
  const pack = ({ dtype, shape, value }: OpSpec['inputs'][number]): PackedSpec =>
    value ? [dtype, shape, value] : [dtype, shape];
  return [name, packAttrs(attrs), inputs.map(pack), outputs.map(pack)];
}

export function unpackOp([name, attrs, inputs, outputs]: PackedOp): OpSpec {
  return {
    name,
    attrs: unpackAttrs(attrs),
    inputs: inputs.map(([dtype, shape, value]) => ({ dtype, shape: Object.freeze(shape), value })),
    outputs: outputs.map(([dtype, shape]) => ({ dtype, shape: Object.freeze(shape) })),
  };
}
