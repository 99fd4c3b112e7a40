// Running a standard composite op in pieces, on a custom device that has not asked for it whole.
import type { CopyPolicy } from '../contract/context.js';
import type { Call } from '../core/call.js';
import type { Driver } from '../core/driver.js';
import type { TensorHandle } from '../core/handle.js';
import type { Request } from '../core/registry.js';
import { tidy } from '../core/scope.js';
import { describeCall, variesByPart } from './check.js';
import { copyTo } from './transfer.js';

/** Only the group below can decompose an op whose shapes differ between its parts. */
export function getsPieces(device: Driver, call: Call): boolean {
  const { isComposite, isBuiltIn } = call.signature;
  return isComposite && isBuiltIn && !device.custom.takesComposites && !variesByPart(call);
}

export function runPieces(
  call: Call,
  device: Driver,
  request: Request | undefined,
  copyPolicy: CopyPolicy,
): TensorHandle[] {
  const { runtime, signature, inputs, attrs } = call;
  const op = describeCall(call);
  request ??= runtime.devices.requestFor(device.name);
  let outputs: TensorHandle[] = [];
  // A tape records the op, not its pieces.
  tidy(runtime, { request, copyPolicy, recorder: undefined, interceptor: undefined }, () => {
    const results = signature.decompose({ inputs, specs: op.inputs, attrs, outputs: op.outputs });
    outputs = (results as TensorHandle[]).map((result) =>
      inputs.includes(result) ? copyTo(result, device) : result.share(),
    );
  });
  return outputs;
}
