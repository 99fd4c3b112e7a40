// Variable ops on a physical device. A variable points at ordinary storage, and an update makes it point elsewhere.
import type { DType } from '../base/dtype.js';
import { invalid, StatusError } from '../base/status.js';
import type { OpSpec } from '../contract/op.js';
import type { Call } from '../core/call.js';
import type { Driver } from '../core/driver.js';
import { TensorHandle } from '../core/handle.js';
import { forgetVariable, setValue, Storage } from '../core/storage.js';
import { checkAssignable } from '../ops/variable-ops.js';
import { residentOn } from './transfer.js';

/** An update replaces the variable's value, so the device may write over that if nothing else holds it. */
const THE_VARIABLE = new Set([0]);

export function runVariableOp(call: Call, op: OpSpec, placed: Driver): TensorHandle[] {
  const { runtime, attrs } = call;
  if (op.name === 'VarHandleOp') {
    const storage = new Storage(placed, 0, 'kernel', op.name);
    storage.cell = runtime.executor.createCell(attrs.dtype as DType);
    return [new TensorHandle('resource', op.outputs[0].shape, storage)];
  }
  const [handle, value] = call.inputs;
  const { device } = handle.storage;
  const cell = runtime.executor.cellOf(handle);
  const current = cell.value;
  if (device.state === 'closed' && op.name !== 'DestroyResourceOp') throw device.failure!;
  if (attrs.dtype !== undefined && attrs.dtype !== cell.dtype) {
    throw invalid(`the variable holds ${cell.dtype}, not ${attrs.dtype as string}. Convert with cast.`);
  }
  const absent = 'the variable has no value: it was never assigned, or has been destroyed. Assign it first.';
  switch (op.name) {
    case 'ReadVariableOp':
      if (!current) throw new StatusError('FAILED_PRECONDITION', absent);
      return [new TensorHandle(cell.dtype, current.shape, current.storage.retain())];
    case 'AssignVariableOp':
      setValue(cell, { storage: residentOn(value, device.homeFor(cell.dtype)), shape: value.shape });
      return [];
    case 'DestroyResourceOp':
      if (!current && !attrs.ignore_lookup_error) throw new StatusError('NOT_FOUND', absent);
      setValue(cell, undefined);
      forgetVariable(handle.storage, cell);
      return [];
    default: {
      if (!current) throw new StatusError('NOT_FOUND', absent);
      checkAssignable(current.shape, value.shape);
      const inputs = [new TensorHandle(cell.dtype, current.shape, current.storage), value];
      const arithmetic = op.name === 'AssignAddVariableOp' ? 'AddV2' : 'Sub';
      const request = runtime.devices.requestFor(device.name);
      using updated = runtime.dispatcher.executeOn(
        runtime,
        arithmetic,
        inputs,
        undefined,
        request,
        'silent',
        THE_VARIABLE,
      )[0];
      setValue(cell, { storage: residentOn(updated, device.homeFor(cell.dtype)), shape: current.shape });
      return [];
    }
  }
}
