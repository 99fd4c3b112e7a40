// The seam at the bottom of dispatch, where work that has been checked and placed is either done or put in a graph.
import type { DType } from '../base/dtype.js';
import type { CopyPolicy } from '../contract/context.js';
import type { Collective } from '../contract/device.js';
import type { Call, DescribedOp } from './call.js';
import type { Driver } from './driver.js';
import type { TensorHandle } from './handle.js';
import type { Request } from './registry.js';
import type { Runner } from './runners.js';
import type { Cell, Storage } from './storage.js';

/** Either the eager one, which gives work to devices, or the tracer of a `ctx.fn`. Inputs are borrowed, results handed over. */
export interface Executor {
  /** While tracing, the graph or region whose values ops may use. */
  readonly trace?: object;
  /** Nothing that it is given will ever run, so not even a real tensor is copied. */
  readonly isDry?: boolean;
  /** What it is given now may never run, as in a branch. A failure there counts only if its result is used. */
  readonly mayNotRun?: boolean;
  /** An op that a kernel of a physical device has accepted. */
  kernel(call: Call, op: DescribedOp, device: Driver, runner: Runner): TensorHandle[];
  /** An op that was placed on a custom device. */
  custom(call: Call, device: Driver, request: Request | undefined, policy: CopyPolicy): TensorHandle[];
  /** One result on the device of each piece, or undefined if those devices cannot run the collective natively. */
  collective(pieces: readonly TensorHandle[], collective: Collective): TensorHandle[] | undefined;
  /** A copy between physical devices. A `mirror` may be dropped to make room. */
  copy(tensor: TensorHandle, device: Driver, mirror: boolean): Storage;
  copyOntoCustom(tensor: TensorHandle, device: Driver, literal: boolean): TensorHandle;
  /** The tensor's values on some device below the custom one that holds it. */
  copyOffCustom(tensor: TensorHandle): TensorHandle;
  /** The state of a new variable on a physical device. */
  createCell(dtype: DType): Cell;
  /** The state that ops on this variable read and write. */
  cellOf(handle: TensorHandle): Cell;
  /** What to use for `state` here: itself, or its stand-in in this trace. */
  resolve<T>(state: Traceable<T>): T;
  /** Runs ops that may repeat earlier ones on purpose, to save memory. A graph keeps the two apart. */
  recompute<T>(ops: () => T): T;
  /** For what no graph can hold: while tracing, throws FAILED_PRECONDITION with `message`. */
  requireEager(message: string): void;
}

/** JavaScript state that ops depend on, such as a learning rate. A graph runs no JavaScript, so it needs a hook. */
export type Traceable<T> = T & { standIn(): T & CallHook };

/** What each call of a traced function does besides running its graph. */
export interface CallHook {
  /** False once a value that the trace has read from JavaScript has changed. */
  holds?(): boolean;
  /** Makes the call by `run`. `written` are handles of the variables that the graph assigns on physical devices, and if it `donates` it may write over them. */
  around(run: () => TensorHandle[], written: readonly TensorHandle[], donates: boolean): TensorHandle[];
}
