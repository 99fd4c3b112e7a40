// Types kernels by their op, from the records. The strict types, which tensoryard/plugin has, refuse any name that no
// record defines. The loose ones are for tensoryard/sdk, whose released types took any op and any attribute.
import type { ValueType } from '../base/dtype.js';
import type { Attrs } from './attrs.js';
import type { DeviceHost, DeviceOp, Eventually, Kernel, Support } from './device.js';
import type { KernelDefinition } from './kernels.js';
import type { OpSpec } from './op.js';

/**
 * The attributes of each op, by its name. The standard records add theirs by declaration merging, and so can a plugin:
 * `declare module 'tensoryard/plugin' { interface OpAttrs extends AttrsByOp<typeof MyOp> {} }`.
 */
// eslint-disable-next-line @typescript-eslint/no-empty-object-type
export interface OpAttrs {}

export type OpName = keyof OpAttrs;

/** A table of kernels that is written apart from its device. */
export type Kernels<Payload = unknown> = { readonly [Op in OpName]?: Kernel<Payload, OpAttrs[Op]> };

/** For code that gets every op, such as `execute` or a wrapper: whether `op` is a call of `name`, and its types if so. */
export function isOp<Op extends { readonly name: string; readonly attrs: Attrs }, Name extends OpName>(
  op: Op,
  name: Name,
): op is Extract<Omit<Op, 'name' | 'attrs'> & { readonly name: Name; readonly attrs: OpAttrs[Name] }, Op> {
  return op.name === name;
}

/** Strings are widened, so that a kernel may still compare one with a choice that the record refuses. */
type Widened<A> = { readonly [Name in keyof A]: A[Name] extends string ? string : A[Name] };

export type LooseAttrs<Op> = Op extends OpName ? Widened<OpAttrs[Op]> & Attrs : Attrs;

/** A name that is only a `string`, as in a table built by a loop, cannot be checked. */
type StrictAttrs<Op, Known> = Op extends keyof Known ? Known[Op] : Attrs;

/** Nothing has this type, which makes the compiler's message say what is wrong. */
type UnknownOp<Op> = { readonly 'is not an op. Check its spelling, or add it to OpAttrs': Op };

type IfKnown<Op, Known, Then> = Op extends keyof Known ? Then : string extends Op ? Then : UnknownOp<Op>;

export type StrictKernelDefinition<Payload, State, Op> = KernelDefinition<Payload, State, StrictAttrs<Op, OpAttrs>> & {
  readonly op: Op & IfKnown<Op, OpAttrs, unknown>;
};

/** Where payloads are the values themselves, a kernel for dtypes that are numbers sees arrays of numbers. */
type PayloadFor<Payload, DTypes> = DTypes extends readonly Exclude<ValueType, 'int64' | 'string'>[]
  ? Float32Array<ArrayBuffer> extends Payload
    ? Exclude<Payload, BigInt64Array | string[]>
    : Payload
  : Payload;

/** A kernel of `defineDevice`. Only its `dtypes` take part in inference. */
type InferredKernel<Payload, DTypes, A> = TypedKernel<Payload, DTypes, A> | AnyPayloadKernel<Payload, DTypes>;

/** The compiler checks a kernel that is written apart once before it has inferred the payload, so that must pass. */
type AnyPayloadKernel<Payload, DTypes> = unknown extends Payload
  ? { readonly dtypes?: DTypes; readonly run: CallableFunction }
  : never;

type TypedKernel<Payload, DTypes, A> = {
  readonly dtypes?: DTypes;
  supports?(op: NoInfer<OpSpec<A>>): Support;
  run(op: NoInfer<DeviceOp<PayloadFor<Payload, DTypes>, A>>, host: DeviceHost): NoInfer<Eventually<readonly Payload[]>>;
};

/** Constrains `dtypes`, and refuses any other member. */
type KernelMembers = Pick<Kernel, 'dtypes'> & { readonly supports?: unknown; readonly run: unknown };

/** Stands for the kernels' `dtypes` by op where those are not inferred, as when a call has type arguments. */
export type AnyDTypes<Op extends PropertyKey> = { readonly [Each in Op]?: readonly ValueType[] };

export type LooseKernels<Payload, DTypes> = {
  readonly [Op in keyof DTypes]: InferredKernel<Payload, DTypes[Op], LooseAttrs<Op>>;
} & Readonly<Record<string, KernelMembers>>;

export type StrictKernels<Payload, DTypes, Known> = {
  readonly [Op in keyof DTypes]: InferredKernel<Payload, DTypes[Op], StrictAttrs<Op, Known>>;
} & { readonly [Op in keyof NoInfer<DTypes>]: IfKnown<Op, Known, KernelMembers> };
