// What the dispatching thread asks of a CPU device's threads.
import type { Attrs, DType, Reduction, ResolvedModule, Shape, TensorData } from '../../sdk/index.js';
import { packAttrs, unpackAttrs } from '../worker/index.js';
import { SHARED_RECORDS, type KernelCall, type Packing } from './kernel.js';
import type { ProgramNode } from './program.js';

type PackedTensor = readonly [dtype: DType, shape: Shape, address: number, value?: TensorData];

/** `top` is the end of the memory in use, which may have grown since the thread's last command. */
export type RunCommand = readonly [
  'run',
  top: number,
  op: string,
  attrs: Attrs,
  inputs: PackedTensor[],
  outputs: PackedTensor[],
  workspace: number,
];
/** A call by a plugin's threaded kernel. */
export type ThreadedCommand = readonly ['threaded', source: ResolvedModule, call: RunCommand];
export type DefineCommand = readonly ['define', program: number, nodes: readonly ProgramNode[], mayBatch: boolean];
export type ProgramCommand = readonly ['program', top: number, program: number, addresses: readonly number[]];
export type PackCommand = readonly ['pack', top: number, from: number, to: number, packing: Packing];
/** Imports a plugin's op record or kernel. */
export type LoadCommand = readonly ['load', code: number, source: ResolvedModule];
/** A call by a loaded record or kernel. */
export type PluginCommand = readonly ['op' | 'kernel', code: number, call: RunCommand];

/** Gives the thread access to a CPU device's memory. `memory` is undefined for the thread's own device. */
export type PeerCommand = readonly [
  'peer',
  id: number,
  memory: WebAssembly.Memory | undefined,
  signals: Int32Array | undefined,
];
/** Bytes in a peer's memory, which are there once it has done its command `ticket`. */
export type Source = readonly [peer: number, ticket: number, address: number];
export type CopyCommand = readonly ['copy', from: Source, to: number, bytes: number];
/** Reduces `count` elements of each source. */
export type ReduceCommand = readonly [
  'reduce',
  reduction: Reduction,
  dtype: DType,
  from: Source[],
  to: number,
  count: number,
  workspace: number,
];

export type Command =
  | RunCommand
  | ThreadedCommand
  | DefineCommand
  | ProgramCommand
  | readonly ['forget', program: number]
  | LoadCommand
  | PackCommand
  | PluginCommand
  | PeerCommand
  | readonly ['forgetPeer', id: number]
  | CopyCommand
  | ReduceCommand
  | readonly ['clear'];

/** Each thread's work on each op of a command. `helps` is false for the one span that a profile counts for the op. */
export type ThreadSpans = (readonly [thread: number, start: number, end: number, op: string, helps: boolean])[];

export function packCall({ name, attrs, inputs, outputs, workspace }: KernelCall, top: number): RunCommand {
  const pack = ({ dtype, shape, address, value }: KernelCall['inputs'][number]): PackedTensor =>
    value ? [dtype, shape, address, value] : [dtype, shape, address];
  return ['run', top, name, packAttrs(attrs), inputs.map(pack), outputs.map(pack), workspace];
}

export function unpackCall(
  [, , name, attrs, inputs, outputs, workspace]: RunCommand,
  record = SHARED_RECORDS.get(name)!,
): KernelCall {
  const unpack = ([dtype, shape, address, value]: PackedTensor): KernelCall['inputs'][number] => ({
    dtype,
    shape,
    address,
    value,
  });
  return {
    name,
    record,
    attrs: unpackAttrs(attrs),
    inputs: inputs.map(unpack),
    outputs: outputs.map(unpack),
    workspace,
  };
}
