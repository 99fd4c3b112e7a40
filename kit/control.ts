// For code that issues loops and branches of its own, such as a model's importer.
import type { Tensor } from '../sdk/contract/tensor.js';
import type { TensorHandle } from '../sdk/core/handle.js';
import { watchLoop } from '../sdk/graph/control.js';
import { isRecording, recordingIn } from '../sdk/tape/recording.js';

/** Whether a tape is recording in the tensor's context. A traced `whileLoop` would then have no gradient. */
export function isTaping(tensor: Tensor): boolean {
  return isRecording(recordingIn((tensor as TensorHandle).runtime.scopes.current()));
}

/** For a JavaScript loop: a function that throws DEADLINE_EXCEEDED once the `timeoutMs` of the tensor's context has passed. */
export function loopDeadline(tensor: Tensor): () => void {
  return watchLoop((tensor as TensorHandle).runtime);
}
