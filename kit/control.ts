// For code that issues loops and branches of its own, such as a model's importer.
import type { TensorData } from '../sdk/base/dtype.js';
import type { Tensor } from '../sdk/contract/tensor.js';
import type { TensorHandle } from '../sdk/core/handle.js';
import { watchLoop } from '../sdk/graph/control.js';
import { isRecording, recordingIn } from '../sdk/tape/recording.js';

/** Whether a tape is recording in the tensor's context. A traced `whileLoop` would then have no gradient. */
export function isTaping(tensor: Tensor): boolean {
  return isRecording(recordingIn((tensor as TensorHandle).runtime.scopes.current()));
}

/** Whether ops in the tensor's context are being added to a graph, so that their results cannot be read. */
export function isTracing(tensor: Tensor): boolean {
  return (tensor as TensorHandle).runtime.isTracing;
}

/**
 * The values that the SDK has at hand, in a trace too: those of small integers and bools that follow from literals and
 * shapes. It asks no device. The result must not be changed.
 */
export function knownValues(tensor: Tensor): TensorData | undefined {
  return (tensor as TensorHandle).storage.sureValues;
}

/** For a JavaScript loop: a function that throws DEADLINE_EXCEEDED once the `timeoutMs` of the tensor's context has passed. */
export function loopDeadline(tensor: Tensor): () => void {
  return watchLoop((tensor as TensorHandle).runtime);
}
