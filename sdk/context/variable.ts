// The implementation of `Variable`: a handle, and the ops on it.
import { inspect, type InspectOptions } from 'node:util';
import { VARIABLE_BRAND } from '../base/brands.js';
import type { DType } from '../base/dtype.js';
import { shortName } from '../base/names.js';
import { formatSpec, type Shape } from '../base/shape.js';
import type { Operand, Tensor, Variable } from '../contract/tensor.js';
import { isTraced, type TensorHandle } from '../core/handle.js';
import { describeTensor, primitiveOf } from '../core/print.js';
import type { Runtime } from '../core/runtime.js';
import { forgetVariable } from '../core/storage.js';
import { dispatch } from '../dispatch/dispatcher.js';
import type { Context } from '../contract/context.js';
import { placeByRequest } from '../dispatch/placement.js';

export class VariableHandle implements Variable {
  readonly dtype: DType;
  readonly shape: Shape;

  /** Makes a variable in the current scope. `initial` is borrowed. */
  static create(runtime: Runtime, initial: TensorHandle, trainable: boolean): VariableHandle {
    const { dtype, shape } = initial;
    const { device } = placeByRequest(runtime, runtime.scopes.current().request);
    const _layout = device.backing === initial.backing ? initial.layout : undefined;
    const [handle] = dispatch(runtime, 'VarHandleOp', [], { dtype, shape, _layout });
    try {
      const assign = (): unknown => dispatch(runtime, 'AssignVariableOp', [handle, initial], undefined);
      // A value that is there already is assigned now, so that it holds even if the trace fails.
      if (isTraced(initial)) assign();
      else runtime.untraced(assign);
    } catch (error) {
      handle.dispose();
      throw error;
    }
    runtime.lifetimes.keep(handle);
    handle.storage.cell!.trainable = trainable;
    return new VariableHandle(handle);
  }

  constructor(readonly handle: TensorHandle) {
    this.dtype = handle.storage.cell!.dtype;
    this.shape = handle.shape;
  }

  get [VARIABLE_BRAND](): true {
    return true;
  }

  get context(): Context {
    return this.handle.context;
  }

  get device(): string {
    return this.handle.device;
  }

  get trainable(): boolean {
    return this.handle.storage.cell!.trainable;
  }

  read(): Tensor {
    const { watchers, value } = this.handle.storage.cell!;
    if (watchers) for (const watcher of watchers) watcher.noteRead(value?.storage);
    return dispatch(this.handle.runtime, 'ReadVariableOp', [this.handle], undefined)[0];
  }

  assign(value: Operand): void {
    this.#write('AssignVariableOp', value);
  }

  assignAdd(value: Operand): void {
    this.#write('AssignAddVariableOp', value);
  }

  assignSub(value: Operand): void {
    this.#write('AssignSubVariableOp', value);
  }

  dispose(): void {
    const { handle } = this;
    const { runtime, storage } = handle;
    if (handle.disposed) return;
    try {
      if (!runtime.closed && !storage.device.failure)
        dispatch(runtime, 'DestroyResourceOp', [handle], undefined, storage.device);
    } finally {
      storage.cell!.disposed = true;
      forgetVariable(storage);
      handle.dispose();
    }
  }

  [Symbol.dispose](): void {
    this.dispose();
  }

  toString(): string {
    const { layout } = this.handle;
    return `Variable ${formatSpec(this)} on ${shortName(this.device)}${layout ? ` as ${layout}` : ''}`;
  }

  [Symbol.toPrimitive](hint: string): string {
    return primitiveOf(this.toString(), hint, 'await v.read().array()');
  }

  [inspect.custom](_depth: number, options: InspectOptions): string {
    return describeTensor(this.handle, this.toString(), options);
  }

  #write(op: string, value: Operand): void {
    const { runtime, storage } = this.handle;
    dispatch(runtime, op, [this.handle, value], undefined);
    runtime.variableUses.noteAssignment(storage.cell!);
  }
}
