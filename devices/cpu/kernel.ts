// What a fast CPU kernel is, and what it may use on the thread that runs it.
import type { TakesStrides } from '../../kit/index.js';
import {
  bytesOf,
  sizeOf,
  STANDARD_OPS,
  type Attrs,
  type DeviceHost,
  type InputSpec,
  type OpRecord,
  type OpSpec,
  type TensorSpec,
} from '../../sdk/index.js';
import type { Machine } from './machine.js';

/**
 * A tensor in the device's memory. Addresses are multiples of 16 and may pass 2 GiB, so they are never signed.
 * A kernel may read up to 64 bytes past the end, but writes nothing there.
 */
export interface Located extends TensorSpec {
  readonly address: number;
  /** Only for a kernel that `takesStrides`: the bytes along each axis, if it is a view. Its address is then any element's. */
  readonly strides?: readonly number[];
  /** Only for the second input of a kernel that has `packing`: the address of its packed copy, or else 0. */
  readonly packed?: number;
}

/** A float32 matrix of `depth` by `columns`, as the second operand of a product. */
export interface Packing {
  readonly depth: number;
  readonly columns: number;
  readonly transposed: boolean;
}

export interface KernelCall extends OpSpec {
  /** Absent for a fused expression, and for a plugin's op on the device's threads. */
  readonly record: OpRecord;
  readonly attrs: Attrs;
  /** An input that the op needs as plain data, such as a shape or an axis, has a `value` and no address. */
  readonly inputs: readonly (Located & InputSpec)[];
  /** Uninitialised, and apart from every input but one that the kernel `overwrites`. */
  readonly outputs: readonly Located[];
  /** Address of the bytes that `workspace` asked for, which all threads share. */
  readonly workspace: number;
  /** Only for a kernel that `appliesTail`: finishes a range of the output's elements in place. */
  readonly tail?: KernelStep;
  /** Only for a kernel that `appliesHead`: makes the elements of the first input, which then has no address. */
  readonly head?: Head;
}

/** Writes elements `begin` to `end` of a tensor from `to` on. It uses no scratch space. */
export type Head = (to: number, begin: number, end: number) => void;

/**
 * A loop over `0..units`. Threads take ranges of it in any order, so the result must not depend on where ranges
 * begin and end. A step starts when the one before it has finished.
 */
export interface KernelStep {
  readonly units: number;
  /** Rough nanoseconds that each range spends before its first unit. A step is not cut into ranges that would not repay it. */
  readonly rangeCost?: number;
  /** May throw a StatusError on bad data. */
  run(begin: number, end: number): void;
}

/** @deprecated Use `KernelStep`. */
export type Step = KernelStep;

export type Shortcut = (output: number, first: number, second: number) => void;

export interface CpuKernel {
  /** Rough nanoseconds on one thread. It decides whether the op is queued and whether it is split. */
  cost(op: OpSpec): number;
  workspace?(op: OpSpec): number;
  /** Every thread that takes part calls this with its own machine, and must get the same steps. */
  plan(call: KernelCall, machine: Machine): readonly KernelStep[];
  /** Its steps run `call.tail` once over every element, soon after writing it. Otherwise a tail is a second pass. */
  readonly appliesTail?: boolean;
  /** Its steps ask `call.head` for the first input piece by piece. Otherwise a head is first written out whole. */
  readonly appliesHead?: boolean;
  /** For a matrix product: casts may be fused into it, so that its operands are narrower than its result. */
  readonly convertsInputs?: boolean;
  /** For the device's own products: a packed copy of the second input is worth keeping, if that input is constant. */
  readonly packing?: Packing;
  /** Whether an output, by default the first, may have the address of this input. It must not fail once it has written anything. */
  overwrites?(op: OpSpec, input: number, output?: number): boolean;
  readonly takesStrides?: TakesStrides;
  /** For a tiny call that is repeated: the whole of it as a function of the output's and up to two inputs' addresses. */
  shortcut?(op: OpSpec, machine: Machine): Shortcut | undefined;
}

/** Composite ops that are taken whole only in the calls that have a generated kernel. */
export const WHOLE_IF_FAST: readonly string[] = ['Attention', 'LayerNorm', 'RmsNorm'].flatMap((op) => [
  op,
  `${op}Grad`,
]);

/** Composite ops that have a generated kernel, or whose reference kernel is one pass where their pieces are many. */
export const TAKEN_WHOLE: readonly string[] = [
  ...['Gelu', 'Silu', 'HardSwish', 'DynamicSlice', 'DynamicUpdateSlice', 'Cumprod', 'TensorScatterUpdate'],
  ...['Bitcast', 'BitwiseAnd', 'BitwiseOr', 'BitwiseXor', 'LeftShift', 'RightShift'],
  ...['StatelessRandomSlice', 'StatelessRandomUniformInt'],
  ...WHOLE_IF_FAST,
];

/** The records that every thread has. */
export const SHARED_RECORDS: ReadonlyMap<string, OpRecord> = new Map(
  STANDARD_OPS.filter(({ name, composite }) => !composite || TAKEN_WHOLE.includes(name)).map((record) => [
    record.name,
    record,
  ]),
);

/** Undefined for a plugin's op, which may have the name of a composite one. */
export function sharedRecordOf(host: DeviceHost, name: string): OpRecord | undefined {
  const record = SHARED_RECORDS.get(name);
  return record?.composite && host.record(name) !== record ? undefined : record;
}

/** Whether each element of the output has the same place and size as one of this input. */
export function linesUp({ inputs, outputs }: OpSpec, input: number, index = 0): boolean {
  const output = outputs[index];
  return sizeOf(inputs[input].shape) === sizeOf(output.shape) && bytesOf(inputs[input]) === bytesOf(output);
}

/** For `cost` and `workspace`: whether the output may be written over this input. */
export function isDonated(input: InputSpec & { readonly donated?: boolean }): boolean {
  return input.donated === true;
}

/** Queueing an op and waking for its result costs about this much, so a shorter one runs on the calling thread. */
export const MAX_INLINE_NS = 60_000;
/** Below this, waking a second thread takes longer than it saves. */
export const MIN_SPLIT_NS = 150_000;
/** The least work that is worth handing to a thread that is awake. */
export const MIN_CHUNK_NS = 4000;

/** Whether nodes of these costs gain from more threads. Tiny ones take longer to schedule than to run. */
export function isWorthSharing(costs: readonly number[]): boolean {
  return costs.reduce((sum, cost) => sum + Math.max(0, cost - 2 * MIN_CHUNK_NS), 0) >= MIN_SPLIT_NS;
}
