// Tells whether a function relies on a length that differs between the parts of a tensor, which `shape` gives as -1.
import type { Shape } from '../base/shape.js';
import { invalid } from '../base/status.js';
import type { OpRecord } from '../contract/op.js';
import type { Tensor } from '../contract/tensor.js';
import type { TensorHandle } from '../core/handle.js';
import type { Interceptor } from '../core/scope.js';
import { isRagged } from '../dispatch/check.js';
import { dispatch } from '../dispatch/dispatcher.js';

export interface LengthWatcher {
  /** Told of each op that the function starts, and may throw to refuse it. */
  beforeOp(record: OpRecord): void;
}

/**
 * Runs `fn`, which must not await. If that reads an uneven length, of `inputs` or of an op's result, it is stopped
 * there by an exception, and this gives undefined. `inputs` has at least one tensor.
 */
export function watchLengths<T>(
  inputs: readonly Tensor[],
  fn: () => T,
  watcher: LengthWatcher,
): { readonly result: T } | undefined {
  const { runtime } = inputs[0] as TensorHandle;
  const { scopes } = runtime;
  const outside = { interceptor: scopes.current().interceptor };
  const uneven = new WeakSet<object>();
  let isRunning = true;
  let wasRead = false;

  // The SDK and devices read shapes outside this scope.
  const unevenLength = (): number => {
    if (!isRunning || scopes.current().interceptor !== interceptor) return -1;
    wasRead = true;
    throw invalid('shape: this length differs between the parts of the tensor.');
  };
  const guarded = (shape: Shape): Shape => {
    const copy = [...shape];
    shape.forEach((length, axis) => length < 0 && Object.defineProperty(copy, axis, { get: unevenLength }));
    uneven.add(copy);
    return Object.freeze(copy);
  };
  const interceptor: Interceptor = {
    dispatch(name, operands, attrs, addressee) {
      if (isRunning) watcher.beforeOp(runtime.ops.get(name).record);
      // A whole shape as an operand is read too. Only in a reshape does -1 stand for the true length.
      if (name !== 'Reshape' && operands.some((operand) => uneven.has(operand as object))) unevenLength();
      const outputs = scopes.within(outside, () => dispatch(runtime, name, operands, attrs, addressee));
      interceptor.expose(outputs);
      return outputs;
    },
    expose(tensors) {
      scopes.within(outside, () => {
        for (const tensor of tensors) if (isRagged(tensor)) Object.assign(tensor, { shape: guarded(tensor.shape) });
      });
    },
  };

  interceptor.expose(inputs as readonly TensorHandle[]);
  try {
    const result = scopes.within({ interceptor }, fn);
    return wasRead ? undefined : { result };
  } catch (error) {
    if (wasRead) return undefined;
    throw error;
  } finally {
    isRunning = false;
  }
}
