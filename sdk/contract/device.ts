// The device contract. A device stores values and runs ops; the SDK does checking, placement, lifetimes and variables.
import type { Deferred } from '../base/async/future.js';
import type { Poll } from '../base/async/scheduler.js';
import type { TensorData, ValueType } from '../base/dtype.js';
import type { HostTensor, TensorSpec } from '../base/shape.js';
import type { StatusError } from '../base/status.js';
import type { Attrs } from './attrs.js';
import type { Context } from './context.js';
import type { Explanation, LayoutNotes } from './explanation.js';
import type { CompilerGraph, Fusion, Graph, GraphNode, TracedFunction } from './graph.js';
import type { KernelCode } from './kernels.js';
import type { ResolvedModule } from './modules.js';
import type { InputSpec, OpRecord, OpSpec } from './op.js';
import type { Operand, Tensor } from './tensor.js';

/** A value, or a promise of one. Until a promise settles, the device gets no other call. */
export type Eventually<T> = T | PromiseLike<T>;

/** `true` or nothing accepts an op. `false`, or better a reason, declines it. */
export type Support = boolean | string | undefined;

export interface DeviceInput<Payload> extends InputSpec {
  /** Borrowed. Elements are in row-major order, so one payload may arrive under several shapes. A host input has none. */
  readonly payload: Payload;
  /** Nothing else can see the payload again, so the device may write over it and return it as an output of the same size.
   * A call that fails with RESOURCE_EXHAUSTED is tried again, so it must not have written yet. */
  readonly donated?: boolean;
}

/** An op as a physical device gets it: checked, with every input on the device. */
export interface DeviceOp<Payload = unknown, A = Attrs> extends OpSpec<A> {
  readonly inputs: readonly DeviceInput<Payload>[];
  /**
   * The same array as in the op's last call means the same attributes, dtypes and shapes. A plugin's kernel on a
   * CPU device's thread also gets a `payload` for each, which it may fill and return to save a copy.
   */
  readonly outputs: readonly (TensorSpec & { readonly payload?: Payload })[];
  /** On the thread of a device that `fuses`, where a plugin's records are not: such an op's `scalar` form, as a `map`. */
  readonly fusion?: Fusion;
}

/** `A` is the type of the op's attributes, such as `OpAttrs['MatMul']`. */
export interface Kernel<Payload = unknown, A = Attrs> {
  /** Constrains the op's main type attribute. */
  readonly dtypes?: readonly ValueType[];
  supports?(op: OpSpec<A>): Support;
  /** One payload per output, handed over. An output may be an input's payload. */
  run(op: DeviceOp<Payload, A>, host: DeviceHost): Eventually<readonly Payload[]>;
}

/** A direct copy in three calls. What passes between the two devices goes by structured clone. */
export interface Loans<Payload = unknown> {
  /** On the source: what another device needs to copy the payload, which is not released until after `reclaim`. */
  lend(payload: Payload): Eventually<unknown>;
  /** On the destination: starts the copy. */
  borrow(loan: unknown, spec: TensorSpec): Eventually<{ readonly payload: Payload; readonly receipt?: unknown }>;
  /** On the source: sees that nothing overwrites the payload before the copy is done. If `borrow` failed, there is no receipt. */
  reclaim(receipt: unknown): Eventually<void>;
}

export type Reduction = 'sum' | 'mean' | 'product' | 'min' | 'max';

/** What a group asks of one piece on each of its devices. `allGather` stacks them, in order, along a new first axis. */
export type Collective =
  | { readonly kind: 'allReduce'; readonly reduction: Reduction }
  | { readonly kind: 'allGather' }
  | { readonly kind: 'broadcast'; readonly root: number };

export interface CollectiveOffer<Payload = unknown> {
  /**
   * Gets the pieces once they have arrived (of a broadcast, only the root's), and gives a new payload on each device.
   * It keeps its place among the calls of the device that made the offer, but not among those of the others.
   */
  run(pieces: readonly DeviceInput<Payload>[]): readonly Payload[];
  /**
   * The offer holds only if the pieces have arrived and no call on their devices is waiting. `run` is then called at
   * once, and so in order on all of them.
   */
  readonly immediate?: boolean;
}

/** A plugin's kernel, for a device's threads to load. The same object comes with every call. */
export interface ModuleKernel {
  readonly source: ResolvedModule;
  /** As the dispatching thread has loaded it. */
  readonly code: KernelCode<unknown>;
  /** Names it in errors. */
  readonly hook: string;
}

/** The time that one op took on one thread, in milliseconds of `clock`. */
export interface Span {
  readonly op: string;
  readonly device: string;
  /** `main` for the dispatching thread. */
  readonly thread: string;
  readonly start: number;
  readonly end: number;
  /** It is one thread's share of an op that has a span of its own on another. */
  readonly helps?: boolean;
}

/** A graph that a device has compiled. It runs as an op named `Call`, with the graph's inputs and outputs. */
export interface Program<Payload = unknown> {
  run(op: DeviceOp<Payload>): Eventually<readonly Payload[]>;
  /** Called once, after its last run has been passed to the device. */
  dispose?(): void;
}

export interface DeviceProperties {
  readonly model?: string;
  readonly driver?: string;
  /** Its own memory. Unless it has `hostMemory`, its tensors count against this and not against the context's `memoryLimit`. */
  readonly memoryBytes?: number;
  readonly [name: string]: string | number | boolean | undefined;
}

export type Precision = { readonly [Stated in ValueType]?: ValueType };

/** What every device has. */
export interface DeviceBase<Payload, Methods> {
  /** A local name such as `ACME:0`, or a full one. */
  readonly name: string;
  /** The dtypes that it stores, or for a wrapper or a group passes on. Default: all but float16, bfloat16 and int8. */
  readonly dtypes?: readonly ValueType[];
  /** What `ctx.listDevices` and traces show of it. It is read once, after `open`. */
  readonly properties?: DeviceProperties;
  /** Ops that the device adds to the context. */
  readonly ops?: readonly OpRecord[];
  /** Called once, before any other member. */
  open?(host: DeviceHost): Eventually<void>;
  /** What the handle from `ctx.register` offers besides `name`. */
  methods?(host: DeviceHost): Methods;
  /** Called once per payload, after the last op that uses it has been passed to the device. */
  release?(payload: Payload, host: DeviceHost): void;
  /** Text for printing, in place of the values. */
  summary?(payload: Payload, host: DeviceHost): string;
  /** The device's own figures for `ctx.memory({ detail: true })`. */
  memory?(): Readonly<Record<string, number>>;
  /** Called once: when registration fails, or else after the last `release`. It has a host if `open` was due. */
  dispose?(host?: DeviceHost): Eventually<void>;
}

/** Holds values. Its two copy functions are all that a device needs. */
export interface DeviceStorage<Payload = unknown> {
  /** Makes a payload, which may be any value. `data` is the device's to keep. A `mirror` is one that `host.dropMirrors` releases. */
  copyIn(tensor: HostTensor & { readonly mirror?: true }, host: DeviceHost): Eventually<Payload>;
  /** The payload's values. The SDK copies them before it makes another call. */
  copyOut(payload: NoInfer<Payload>, spec: TensorSpec, host: DeviceHost): Eventually<TensorData>;
  /** What it really keeps of a float dtype, such as `{ float32: 'bfloat16' }`. The conformance kit judges it by that. */
  readonly precision?: Precision;
  /** A promise from `copyIn` or `copyOut` holds back no other call, so copies overlap with ops and with each other. */
  readonly independentCopies?: boolean;
  /** Saves a copy each way: `copyIn` reads `data` before it returns and keeps none of it, and what `copyOut` gives stays valid until `release`. */
  readonly hostMemory?: boolean;
  /** Saves a copy each way: `copyIn` reads `data` before it returns and keeps none of it, and `copyOut` gives a new array, which the SDK keeps. */
  readonly separateMemory?: boolean;
  /** Makes a payload of outside memory without copying it, or returns undefined to have `copyIn` called. */
  adopt?(tensor: HostTensor, host: DeviceHost): NoInfer<Payload> | undefined;
  /**
   * For a device that finds itself full after its calls have returned: these payloads may outlive their use, for
   * `optimizer.recover`. Rather than fail an op, it can move them elsewhere until they are needed again.
   */
  mayEvict?(values: readonly DeviceInput<NoInfer<Payload>>[]): void;
}

/** Runs ops one at a time. An op that it declines is decomposed, or runs on CPU:0. */
export interface DeviceKernels<Payload = unknown> {
  /** Kernels by op name, which `defineDevice` types by their op. They come before `supports` and `execute`. */
  readonly kernels?: Readonly<Record<string, Kernel<Payload>>>;
  /** Like a kernel's `run`, for any op. What it throws poisons the outputs. */
  execute?(op: DeviceOp<Payload>, host: DeviceHost): Eventually<readonly Payload[]>;
  /** Whether `execute` takes this op. Default: it takes all. */
  supports?(op: OpSpec, host: DeviceHost): Support;
  /** The kernels that plugins register for its type do not apply to it, as to a CPU of another machine. */
  readonly ownKernelsOnly?: boolean;
  /** For a device with threads: runs a plugin's kernel there. Undefined, like a function kernel, runs it here on typed arrays. */
  runModuleKernel?(
    op: DeviceOp<Payload>,
    kernel: ModuleKernel,
    host: DeviceHost,
  ): Eventually<readonly Payload[]> | undefined;
  /** Deletes the states of plugins' module kernels, at `ctx.clearCaches`. */
  clearCaches?(): Eventually<void>;
}

/** For a device that returns payloads at once and fills them later. */
export interface DeviceQueue<Payload = unknown> {
  /** Finishes all that it has accepted. */
  sync?(host: DeviceHost): Eventually<void>;
  /** Waits for one payload, and throws if it failed. Default: `sync`. */
  ready?(payload: Payload, host: DeviceHost): Eventually<void>;
  /** How full the queue is. Above 1, callers are held back; it should then `watch` until it is half empty. */
  load?(): number;
  /** It calls `host.recordSpan` for its ops, so the SDK does not time the calls that only queue them. */
  readonly timesItself?: boolean;
}

/** For devices that can exchange values without going through CPU:0. */
export interface DevicePeers<Payload = unknown> {
  /** Devices with the same `family` are peers. The other members here need it. */
  readonly family?: string | symbol;
  /** Copies the payload of a peer, whose full name is `device`. That payload may be released as soon as this returns. */
  copyFrom?(source: DeviceInput<Payload> & { readonly device: string }, host: DeviceHost): Eventually<Payload>;
  /** In place of `copyFrom` under `workerDevice`, where each peer has a thread of its own. */
  readonly loans?: Loans<Payload>;
  /**
   * Offers to run a collective natively on `devices`, which are all peers. It is asked of the first sender, perhaps
   * before the pieces have arrived. Undefined declines, and the group then uses copies and arithmetic.
   */
  collective?(
    collective: Collective,
    piece: TensorSpec,
    devices: readonly string[],
    host: DeviceHost,
  ): CollectiveOffer<Payload> | undefined;
  /** @deprecated Use `collective`. This is like the `run` of an `immediate` offer, but may return undefined to decline. */
  allReduce?(
    pieces: readonly DeviceInput<Payload>[],
    reduction: Reduction,
    host: DeviceHost,
  ): readonly Payload[] | undefined;
}

/** For a device that runs whole graphs. */
export interface DeviceCompiler<Payload = unknown> {
  /**
   * Takes each stretch of a traced function that runs on this device whole. On a device without kernels, it also gets
   * each eager op as a graph of one node. It declines by giving undefined or a reason, or by throwing UNIMPLEMENTED.
   */
  compile?(graph: CompilerGraph, host: DeviceHost): Eventually<Program<Payload> | string | undefined>;
  /** Whether `compile` takes this node. Default: all that its own kernels run; without kernels, all but composite ops. */
  compiles?(node: GraphNode): boolean;
  /** Although it has kernels, `compiles` is also asked about the ops that they decline. */
  readonly compilesWithoutKernels?: boolean;
  /** `compile` has no use for the `constant` values of inputs, so they are not read back from the device. */
  readonly ignoresConstants?: boolean;
  /** Its graphs may hold fused nodes, as far as `compiles` takes them. */
  readonly fuses?: boolean;
  /** With `fuses`: a fused matrix product may have operands of a narrower dtype than its `core` has, to convert as it reads them. */
  readonly fusesCasts?: boolean;
}

/** A device that owns storage. The dispatcher copies inputs onto it. Every part but the storage is optional. */
export interface PhysicalDevice<Payload = unknown, Methods = unknown>
  extends
    DeviceBase<Payload, Methods>,
    DeviceStorage<Payload>,
    DeviceKernels<NoInfer<Payload>>,
    DeviceQueue<NoInfer<Payload>>,
    DevicePeers<NoInfer<Payload>>,
    DeviceCompiler<NoInfer<Payload>> {
  readonly kind?: 'physical';
}

export interface CustomInput<Payload> extends InputSpec {
  /** The input as it is, wherever it lives. Borrowed: for an input on this device, use `payload` after an await. */
  readonly tensor: Tensor;
  /** Set if the tensor is on this device. */
  readonly payload: Payload | undefined;
  /** A JavaScript value or a host input: it belongs to no device, and any may use it. */
  readonly unplaced: boolean;
}

/** An op as a custom device gets it. */
export interface CustomOp<Payload = unknown> {
  readonly name: string;
  readonly attrs: Attrs;
  readonly inputs: readonly CustomInput<Payload>[];
  /** Undefined only on a device with `describe`, when the outputs depend on the parts of a parallel tensor. */
  readonly outputs: readonly TensorSpec[] | undefined;
  /** The full name that the scope asked for, which may be another device's. Empty outside any scope. */
  readonly requested: string;
}

/** What is copied onto a custom device. */
export interface CopySource extends HostTensor {
  /** The tensor as it is. Borrowed. Prefer it to `data`, which is a blocking read. */
  readonly tensor: Tensor;
  /** Only its values matter, as when it is made from JavaScript ones: a group may give them to every component. */
  readonly literal: boolean;
}

/**
 * A device that gets each op routed to it with the inputs as they are. Its members run outside all scopes, and
 * what they throw reaches the caller at once.
 */
export interface CustomDevice<Payload = unknown, Methods = unknown>
  extends DeviceBase<Payload, Methods>, Pick<DeviceQueue, 'sync'> {
  readonly kind: 'custom';
  copyIn(source: CopySource, host: DeviceHost): Eventually<Payload>;
  /** The values, or a tensor on another device that holds them, handed over. */
  copyOut(payload: NoInfer<Payload>, spec: TensorSpec, host: DeviceHost): Eventually<Tensor | TensorData>;
  /** For each output a payload, or a tensor that is to stay where it is. Both are handed over. */
  execute(op: CustomOp<NoInfer<Payload>>, host: DeviceHost): Eventually<readonly (NoInfer<Payload> | Tensor)[]>;
  /** A payload's dtype and shape, in place of the inferred ones. */
  describe?(payload: NoInfer<Payload>): TensorSpec;
  /** Asked when the device holds an input: true runs the op here whatever the scope, false follows the scope. */
  pin?(op: Pick<CustomOp, 'name' | 'attrs' | 'requested'>): boolean;
  /** `execute` gets the standard composite ops, such as Einsum, whole. By default it gets their pieces. */
  readonly takesComposites?: boolean;
  /** Makes the device a wrapper of another, with `unwrap`. */
  readonly over?: string | { readonly name: string };
  /** The tensor inside a payload. Borrowed. */
  unwrap?(payload: NoInfer<Payload>): Tensor;
  /**
   * For a group whose `execute` does nothing but run ops on its components. It is then called once, while a function
   * is traced, and those ops are compiled; only ops of the `group` role reach it on every call.
   */
  readonly traceable?: boolean;
  /** Takes each stretch of a traced function whole. Inputs and outputs are as for `execute`. Without it, the ops come one by one. */
  compile?(
    graph: Graph,
    host: DeviceHost,
  ): { run(op: CustomOp<NoInfer<Payload>>): Eventually<readonly (NoInfer<Payload> | Tensor)[]>; dispose?(): void };
  /** Shortens the time that the devices below it may go without progress, for as long as it is registered. */
  readonly timeoutMs?: number;
  /** Makes the device a group of others, with `pack` and `unpack`. */
  readonly components?: readonly (string | { readonly name: string })[];
  /** A payload from borrowed tensors. With `layoutOf`, they are the parts of `whole`, and are replicas if that has no layout. */
  pack?(
    parts: readonly Tensor[],
    host: DeviceHost,
    whole?: TensorSpec & { readonly layout?: string },
  ): NoInfer<Payload>;
  /**
   * For a group whose tensors are whole values, spread over the components: text that says how. The SDK keeps it in
   * graphs and gives it to variables and gradients, by the op `Relayout` and the attribute `_layout` of `VarHandleOp`.
   */
  layoutOf?(payload: NoInfer<Payload>): string;
  /** The tensors inside a payload, one per component. Borrowed. */
  unpack?(payload: NoInfer<Payload>): readonly Tensor[];
}

export type Device<Payload = unknown, Methods = unknown> =
  PhysicalDevice<Payload, Methods> | CustomDevice<Payload, Methods>;

/** What `ctx.register` gives. It is accepted wherever a device name is. */
export type DeviceHandle<Methods = unknown> = { readonly name: string } & Methods;

/** Issues the ops that stand for one node, by `host.execute`, while a stretch is traced. It hands over the outputs. */
export type RunNode = (node: GraphNode, inputs: readonly Tensor[]) => readonly Tensor[];

/** A device's way to the context that it is registered in. Tensors that it returns are the device's to dispose. */
export interface DeviceHost {
  /** The device's full name. */
  readonly name: string;
  readonly context: Context;
  /** Full names of the device's `over` and `components`. */
  readonly over: string | undefined;
  readonly components: readonly string[];
  /** How long this device may go without progress. It changes as devices are built on it. */
  readonly timeoutMs: number;

  /** Runs an op on another device, below all scopes, tapes and `tidy`. */
  execute(op: string, inputs: readonly Operand[], attrs: Attrs | undefined, device: string): Tensor[];
  /** What `execute` would do. */
  explain(op: string, inputs: readonly Operand[], attrs: Attrs | undefined, device: string): Explanation;
  /** The values of `tensor` on another device. A `literal` goes to CPU:0 if that device does not store its dtype. */
  copy(tensor: Tensor, device: string, options?: { readonly literal?: boolean }): Tensor;
  /** For `compile`: a function that runs the graph's ops on another device, compiled in their turn. */
  compile(graph: Graph, device: string, runNode?: RunNode): TracedFunction<[inputs: readonly Tensor[]], Tensor[]>;
  /** Another handle to the same values. */
  retain(tensor: Tensor): Tensor;
  /** For `methods`: runs an op on this device as the program would, through its tapes, `tidy` and wrappers. */
  dispatch(op: string, inputs: readonly Operand[], attrs?: Attrs): Tensor[];
  /** The components of `device`, under any wrappers. Empty unless it is a group. */
  componentsOf(device: string): readonly string[];
  record(op: string): OpRecord | undefined;
  /** For a group: one result per piece, if the pieces' devices offer this collective. */
  collective(pieces: readonly Tensor[], collective: Collective): Tensor[] | undefined;

  /** Whether anyone is listening to `note`. */
  isExplaining(): boolean;
  /** Adds to the explanation of the op that it is running. */
  note(notes: LayoutNotes): void;
  /** Undefined unless ops are only being traced. A tensor that is made under one value has no meaning under another. */
  currentTrace(): object | undefined;
  /** Whether a profiler wants spans. */
  readonly timing: boolean;
  recordSpan(span: Omit<Span, 'device'>): void;

  /** What a member threw on another thread, as the error that the SDK would have made of it here. */
  label(thrown: unknown, hook: string, op?: string): StatusError;
  /** Records the late failure of an op for `ctx.sync`. Reads of what it poisoned should throw the returned error. */
  fail(op: string, thrown: unknown, hook?: string): StatusError;
  /** The device can do no more. Its pending and later calls fail with the returned error's code. */
  lost(reason: unknown): StatusError;
  /** A lost device takes calls again, and must itself fail the payloads that it no longer has. Mirrors on it are dropped. */
  recovered(): void;
  /** For a device that finds itself full after its calls have returned: soon releases its copies of other devices' tensors. */
  dropMirrors(): void;

  /** For a device on other threads: a result that any member may return, and that blocking reads can wait for. */
  defer<T>(): Deferred<T>;
  /** Calls `poll` whenever `doorbell` rings, and ten times a second, until it returns false. */
  watch(poll: Poll): void;
  /** Another thread rings it with `Atomics.add(doorbell, 0, 1)` and then `Atomics.notify(doorbell, 0)`. */
  readonly doorbell: Int32Array;
}
