// A block of ops that tapes see as one, with a gradient of its own.
import { isThenable, onRejection } from '../base/async/future.js';
import { checkMembers, checkValue, option } from '../base/options.js';
import { invalid } from '../base/status.js';
import type { CustomGradient } from '../contract/tape.js';
import { isVariable, type Tensor, type Variable } from '../contract/tensor.js';
import { checkTensor, type TensorHandle } from '../core/handle.js';
import type { Runtime } from '../core/runtime.js';
import { tidy } from '../core/scope.js';
import { dispatch, readInScope } from '../dispatch/dispatcher.js';
import { Captures } from './captures.js';
import type { Backward } from './entry.js';
import { isRecording, record, recordingIn } from './recording.js';

const RESULT = { value: option.required(option.any), gradient: option.required(option.function), save: option.array };

export function customGradient<Value extends Tensor | readonly Tensor[]>(
  runtime: Runtime,
  operands: readonly (Tensor | Variable)[],
  forward: (...inputs: Tensor[]) => CustomGradient<Value>,
): Value {
  const where = 'customGradient';
  checkValue(where, 'the inputs', operands, option.array);
  checkValue(where, 'forward', forward, option.function);
  return tidy(runtime, {}, () => {
    const scope = runtime.scopes.current();
    const { interceptor, tidy: owner } = scope;
    const recording = recordingIn(scope);
    const inputs = operands.map((operand, i) => {
      const tensor = checkTensor(runtime, isVariable(operand) ? operand.handle : operand, `${where}: input ${i}`);
      return isVariable(operand) ? readInScope(tensor) : tensor;
    });
    const given = operands.flatMap((operand) => (isVariable(operand) ? [operand.handle as TensorHandle] : []));
    using captures = isRecording(recording) ? new Captures(recording!, [...inputs, ...given]) : undefined;
    const result = runtime.scopes.within({ recorder: captures?.recording }, () => forward(...inputs));
    if (isThenable(result)) {
      onRejection(result, () => undefined);
      throw invalid(`${where}: forward returned a promise. Return { value, gradient } without awaiting.`);
    }
    checkValue(where, 'what forward returned', result, option.object);
    checkMembers(`${where}: in what forward returned`, result, RESULT);
    const values = [result.value].flat().map((value) => checkTensor(runtime, value, `${where}: value`));
    const saved = (result.save ?? []).map((value) => checkTensor(runtime, value, `${where}: save`));
    const outputs = values.map((value) => runtime.lifetimes.track(value.share(), owner));
    // A saved value is taken as its output, so that a second derivative sees how it depends on the inputs.
    const asOutput = saved.map((tensor) => values.indexOf(tensor));
    const captured = captures?.refusalsFor(values) ?? [];
    const count = inputs.length;
    const backward: Backward = (kept, outputs, upstream) => {
      const saved = kept.slice(count + captured.length).map((tensor, i) => outputs[asOutput[i]] ?? tensor);
      interceptor?.expose([...kept, ...outputs, ...(upstream as TensorHandle[])]);
      const gradients: unknown = runtime.scopes.within({ interceptor }, () =>
        runtime.executor.recompute(() => result.gradient(upstream, { inputs: kept.slice(0, count), outputs, saved })),
      );
      if (Array.isArray(gradients) && gradients.length === count) {
        const refusals = captured.map((_, i) => () => dispatch(runtime, 'ZerosLike', [kept[count + i]], undefined)[0]);
        return [...gradients.map((g: Tensor | null) => g && (() => g)), ...refusals];
      }
      onRejection(gradients, () => undefined);
      throw invalid(
        `${where}: gradient must return an array with one tensor, or null, for each of the ${count} inputs.`,
      );
    };
    if (recording && outputs.length > 0) {
      const op = { name: where, device: outputs[0].storage.device, backward };
      record(recording, op, [...inputs, ...captured], outputs, saved);
    }
    interceptor?.expose(outputs);
    return (Array.isArray(result.value) ? outputs : outputs[0]) as Tensor | readonly Tensor[] as Value;
  });
}
