// What the dispatching thread asks of a CPU device's threads.
import { STANDARD_OPS, type Attrs, type DType, type OpRecord, type Shape, type TensorData } from '../../sdk/index.js';
import { packAttrs, unpackAttrs } from '../worker/index.js';
import type { KernelCall } from './kernel.js';

type PackedTensor = readonly [dtype: DType, shape: Shape, address: number, value?: TensorData];

/** `top` is the end of the memory in use, which may have grown since the thread last looked. */
export type RunCommand = readonly [
  'run',
  top: number,
  op: string,
  attrs: Attrs,
  inputs: PackedTensor[],
  outputs: PackedTensor[],
  workspace: number,
];
/** Introduces another CPU device. */
export type PeerCommand = readonly ['peer', id: number, memory: WebAssembly.Memory, signals: Int32Array | undefined];
/** Copies from a peer, once it has done its command `ticket`. */
export type CopyCommand = readonly ['copy', peer: number, ticket: number, from: number, to: number, bytes: number];
export type Command = RunCommand | PeerCommand | CopyCommand;

/** The records that every thread has. */
export const SHARED_RECORDS: ReadonlyMap<string, OpRecord> = new Map(
  STANDARD_OPS.map((record) => [record.name, record]),
);

export function packCall({ name, attrs, inputs, outputs, workspace }: KernelCall, top: number): RunCommand {
  const pack = ({ dtype, shape, address, value }: KernelCall['inputs'][number]): PackedTensor =>
    value ? [dtype, shape, address, value] : [dtype, shape, address];
  return ['run', top, name, packAttrs(attrs), inputs.map(pack), outputs.map(pack), workspace];
}

export function unpackCall([, , name, attrs, inputs, outputs, workspace]: RunCommand): KernelCall {
  const unpack = ([dtype, shape, address, value]: PackedTensor): KernelCall['inputs'][number] => ({
    dtype,
    shape,
    address,
    value,
  });
  return {
    name,
    record: SHARED_RECORDS.get(name)!,
    attrs: unpackAttrs(attrs),
    inputs: inputs.map(unpack),
    outputs: outputs.map(unpack),
    workspace,
  };
}
