// The context: a program's way to its devices, tensors and scopes.
import type { NumericData, ValueType } from '../base/dtype.js';
import type { Literal } from '../base/literal.js';
import type { Shape } from '../base/shape.js';
import type { Attrs } from './attrs.js';
import type { Device, DeviceHandle, DeviceProperties, Eventually } from './device.js';
import type { Explanation, Observer } from './explanation.js';
import type { FileSystem } from './files.js';
import type { FunctionOptions, TracedFunction } from './graph.js';
import type { OpRecord } from './op.js';
import type { Plugin } from './plugin.js';
import type { CustomGradient, Tape, TapeOptions } from './tape.js';
import type { DeviceRef, Operand, Tensor, Variable, WaitOptions } from './tensor.js';

/** What happens to an input that is on another physical device than its op. */
export const COPY_POLICIES = ['silent', 'warn', 'explicit', 'silent_for_int32'] as const;
export type CopyPolicy = (typeof COPY_POLICIES)[number];

export interface DispatchOptions {
  /** Where an op runs if neither a scope nor an input decides. It may be registered later. Default: `CPU:0`. */
  readonly defaultDevice?: string;
  /** Run elsewhere when the requested device does not exist. Default: false, so that a typo is an error. */
  readonly softPlacement?: boolean;
  /** Run on the host when the device has no kernel for an op. Default: true. */
  readonly fallback?: boolean;
  /** As in TensorFlow, inputs do not attract ops, and a scope that changes the type keeps the index. Default: false. */
  readonly tensorflowPlacement?: boolean;
  /** What happens to an input on another physical device than its op. Default: `silent`, which copies it. */
  readonly copyPolicy?: CopyPolicy;
  /** A device that makes no progress for this long is lost, with DEADLINE_EXCEEDED. Default: five minutes. */
  readonly timeoutMs?: number;
  /** Bytes of tensors in this machine's own memory, past which no op starts. Default: three quarters of its memory. */
  readonly memoryLimit?: number;
  /** Default: `console.warn`. */
  readonly onWarning?: (message: string) => void;
}

export interface TidyOptions {
  /** For a library's own block: what wrappers and other custom devices make is left to the `tidy` around it, if any. */
  readonly spareDevices?: boolean;
}

export interface TensorOptions {
  /** Default: the nesting of the values. */
  readonly shape?: Shape;
  /** Default: that of a typed array; else float32 for numbers, int64 for bigints, bool or string. */
  readonly dtype?: ValueType;

  /** As if inside `ctx.device(device, ...)`. */
  readonly device?: DeviceRef;
}

export interface LiteralOptions extends TensorOptions {
  /** The values are a Uint16Array of the bits of float16 or bfloat16 elements, not numbers to round. */
  readonly bits?: boolean;
}

export interface VariableOptions extends LiteralOptions {
  /** Whether tapes watch it when it is read. Default: true. */
  readonly trainable?: boolean;
}

/** The memory of a 16-bit float is a Uint16Array of its bits. */
export interface AdoptOptions extends TensorOptions {
  /** Called exactly once, when nothing uses the memory any more; also if `adopt` throws. */
  readonly deallocator?: () => void;
}

export type DeviceState = 'ready' | 'lost' | 'closed';

export interface DeviceInfo {
  readonly name: string;
  readonly type: string;
  readonly kind: 'physical' | 'custom';
  readonly state: DeviceState;
  /** What the device says of itself, if anything. */
  readonly properties?: DeviceProperties;
}

export interface CurrentDevice {
  /** Full name. */
  readonly name: string;
  /** The full name that the scope asks for. Empty outside any scope. */
  readonly requested: string;
  /** Full names of its components, under any wrappers. Empty unless it is a group. */
  readonly components: readonly string[];
  /** Whether it is a group whose tensors are whole values with a `layout`, as on a mesh, rather than lists of parts. */
  readonly hasLayouts?: boolean;
  /** Tells it from an earlier device of the same name, and from itself before it recovered: their tensors are lost. */
  readonly registration: symbol;
}

export interface CloseOptions {
  /** How long queued work may take before it is cancelled. Default: ten seconds. */
  readonly timeoutMs?: number;
}

export interface DeviceMemory {
  /** Payloads. Tensors that share storage count once. */
  readonly buffers: number;
  readonly bytes: number;
  /** The part of `bytes` that mirrors tensors on other devices. */
  readonly mirrorBytes: number;
  /** With `detail`: the most that its payloads have taken at once. What a compiled stretch needs inside is not counted. */
  readonly peakBytes?: number;
  /** With `detail`: constants that are kept for decompositions, and are not in `bytes`. */
  readonly cachedBytes?: number;
  /** The device's own figures. A lost device may have none. */
  readonly detail?: Readonly<Record<string, number>>;
}

export interface MemoryReport {
  readonly tensors: number;
  readonly bytes: number;
  /** Each physical device, by full name. */
  readonly devices: Readonly<Record<string, DeviceMemory>>;
}

export interface TensorTracker {
  /** The tensors and variable handles made since it started that are still alive, each with its stack trace. */
  live(): { readonly tensor: Tensor; readonly site: string }[];
  stop(): void;
}

/** Owns devices, ops and scopes. Two contexts never meet. Programs make one with `createContext`. */
export interface Context extends AsyncDisposable {
  /** Adds a device. If that fails, the device is disposed. */
  register<Payload, Methods>(device: Eventually<Device<Payload, Methods>>): Promise<DeviceHandle<Methods>>;
  /**
   * Lets the device's queued work end, then disposes of it and frees its name. Tensors left on it are lost. Those of a
   * list go in its order, and none goes if one is refused.
   */
  unregister(device: DeviceRef | readonly DeviceRef[], options?: CloseOptions): Promise<void>;
  /** Runs a plugin's `setup`. If that fails, nothing of the plugin stays. */
  use(plugin: Plugin): Promise<void>;
  /** Lets queued work end, then deletes the states of plugins' kernels, cached constants and the programs of eager ops. */
  clearCaches(): Promise<void>;
  listDevices(): DeviceInfo[];
  /** The file system that a plugin has registered for a URL scheme, such as `s3`. */
  fileSystem(scheme: string): FileSystem | undefined;
  /** A tensor from a scalar, a nested array, or a flat or typed array with a shape. The values are copied. */
  tensor(values: Literal, options?: LiteralOptions): Tensor;
  /** Like `tensor`, but without a copy where the device allows. Leave `data` unchanged until the deallocator runs. */
  adopt(data: NumericData, options?: AdoptOptions): Tensor;
  /** A variable on `device`, else on the scope's device, else where its initial value lives. */
  variable(initial: Operand, options?: VariableOptions): Variable;
  /** Runs an op by TensorFlow's raw name, with list inputs flattened. It returns at once; reads wait. */
  execute(op: string, inputs: readonly Operand[], attrs?: Attrs): Tensor[];
  /** One tensor on a group such as a parallel device, made of `parts`. */
  pack(device: DeviceRef, parts: readonly Operand[]): Tensor;
  /** Where `execute` would run an op from here, why, and what it would copy. It runs nothing. */
  explain(op: string, inputs: readonly Operand[], attrs?: Attrs): Explanation;
  /** The record that `execute` would use for an op: a standard one, or a plugin's. */
  findOp(name: string): OpRecord | undefined;
  /** Where a literal would go from here: the scope's device, or else the default one. */
  currentDevice(): CurrentDevice;
  /** Tells `observer` where each op, literal and copy went. Returns the function that stops it. */
  observe(observer: Observer): () => void;
  /** Runs `fn`, across its awaits, with its ops on `device`. The name merges onto the outer scope's; null clears that. */
  device<T>(device: DeviceRef | null, fn: () => T): T;
  /** Runs `fn`, across its awaits, under another copy policy. */
  copyPolicy<T>(policy: CopyPolicy, fn: () => T): T;
  /** Runs `fn`, then disposes of the tensors that it made, except variables, kept ones and those inside its result. */
  tidy<T>(fn: () => T, options?: TidyOptions): T;
  /** Runs `fn` outside all device, `tidy`, tape and copy-policy scopes, and outside any trace. */
  detached<T>(fn: () => T): T;
  /** Spares a tensor, or all those inside an array or object, from every `tidy`. */
  keep<T>(tensors: T): T;
  /** `f`, traced to a graph and compiled once for each signature of its arguments. It must not await or read tensors. */
  fn<Args extends unknown[], Result>(
    f: (...args: Args) => Result,
    options?: FunctionOptions,
  ): TracedFunction<Args, Result>;
  tape(options?: TapeOptions): Tape;
  /** Runs `forward` off all tapes, which see one op with the gradient that it returns. */
  customGradient<Value extends Tensor | readonly Tensor[]>(
    inputs: readonly (Tensor | Variable)[],
    forward: (...inputs: Tensor[]) => CustomGradient<Value>,
  ): Value;
  /** The program's live tensors and variables, and the bytes on physical devices. `detail` adds each device's own figures. */
  memory(options?: { readonly detail?: boolean }): MemoryReport;
  /** Notes where each new tensor is made, until it is stopped. That costs some microseconds a tensor. */
  trackTensors(): TensorTracker;
  /** Waits for the work queued so far, on all devices or on one and those below it. Throws failures that no read has. */
  sync(options?: WaitOptions & { readonly device?: DeviceRef }): Promise<void>;
  /** Resolves when every device's queue has room. A caller that awaits it before each batch of ops is not blocked. */
  room(options?: WaitOptions): Promise<void>;
  /** Lets queued work end, then frees every tensor and disposes of every device. */
  close(options?: CloseOptions): Promise<void>;
  [Symbol.asyncDispose](): Promise<void>;
}
