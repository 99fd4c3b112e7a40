// `remat`: trades time for memory, by running a function again in the backward pass instead of keeping its intermediate results.
import { checkValue, option } from '../base/options.js';
import { isTensor, isVariable, type Tensor } from '../contract/tensor.js';
import { disposeAll, type TensorHandle } from '../core/handle.js';
import type { Runtime } from '../core/runtime.js';
import { tidy } from '../core/scope.js';
import type { Cell } from '../core/storage.js';
import { assignedSince, cannotRunAgain } from '../core/variable-uses.js';
import { backward } from '../tape/backward.js';
import { Block } from '../tape/block.js';
import { nodeOf, type Backward } from '../tape/entry.js';
import { isRecording, record, Recording, recordingIn } from '../tape/recording.js';
import { contextOf } from '../ops/functions/call.js';
import { callInPlace } from './function.js';
import { mapLeaves, tensorsOf, withTensors } from './structure.js';
import { Tracer } from './tracer.js';

/**
 * `f`, whose gradient runs it again. It takes and gives tensors in arrays and plain objects. It may use variables and
 * tensors from its surroundings, which must be unchanged and alive when the gradient is taken, and must assign none.
 */
export function remat<Result>(f: (x: Tensor) => Result): (x: Tensor) => Result;
export function remat<Args extends unknown[], Result>(f: (...args: Args) => Result): (...args: Args) => Result;
export function remat<Args extends unknown[], Result>(f: (...args: Args) => Result): (...args: Args) => Result {
  checkValue('remat', 'f', f, option.function);
  return (...args) => {
    const leaves: unknown[] = [];
    mapLeaves(args, (leaf) => leaves.push(leaf));
    contextOf('remat', leaves);
    const { runtime } = leaves.map((leaf) => (isVariable(leaf) ? leaf.handle : leaf)).find(isTensor) as TensorHandle;
    const recording = recordingIn(runtime.scopes.current());
    return isRecording(recording) ? recordRemat(runtime, recording!, f, args) : callInPlace(runtime, f, args, 'remat');
  };
}

function recordRemat<Args extends unknown[], Result>(
  runtime: Runtime,
  recording: Recording,
  f: (...args: Args) => Result,
  args: Args,
): Result {
  const { request, copyPolicy, interceptor, tidy: owner } = runtime.scopes.current();
  const given = tensorsOf(args);
  const shape = withTensors(args, given);
  const { variableUses } = runtime;
  const [start, read] = [variableUses.assignments, new Set<Cell>()];
  using block = new Block(recording);
  const result = variableUses.collect(read, () =>
    runtime.scopes.within({ recorder: block.recording }, () => callInPlace(runtime, f, args, 'remat')),
  );
  const made = tensorsOf(result);
  for (const tensor of made) block.meet(tensor);
  const captures = [...block.captures.values()];
  const hasAssigned = variableUses.assignments !== start;
  const outputs = made.map((tensor) => runtime.lifetimes.track(tensor.share(), owner));
  disposeAll(made);

  const gradient: Backward = (kept, _outputs, upstream) => {
    const sources = kept.slice(0, captures.length);
    if (hasAssigned || assignedSince(start, read).length > 0) throw cannotRunAgain();
    if (runtime.executor instanceof Tracer) runtime.executor.readAgain.push(...read);
    const log = { watched: new WeakSet(sources.map(nodeOf)), entries: new Set<never>(), spent: false };
    const recorder = new Recording(log, false, recordingIn(runtime.scopes.current()));
    const inputs = kept.slice(captures.length);
    interceptor?.expose(inputs);
    const again = (): Result =>
      tidy(runtime, { request, copyPolicy, interceptor, recorder }, () => f(...withTensors(shape, inputs)));
    try {
      const targets = tensorsOf(runtime.executor.recompute(again)).filter((_, i) => upstream[i]);
      recorder.ended = true;
      const found = backward(runtime, log, {
        targets,
        sources,
        upstream: upstream.filter(Boolean) as TensorHandle[],
        consume: true,
      });
      for (const each of found) if (each) runtime.lifetimes.track(each, runtime.scopes.current().tidy);
      return found.map((each) => each && (() => each));
    } finally {
      for (const entry of recorder.log.entries) entry.free();
    }
  };
  if (outputs.length > 0)
    record(
      recording,
      { name: 'remat', device: outputs[0].storage.device, backward: gradient, skipsZeros: true },
      captures,
      outputs,
      given,
    );
  interceptor?.expose(outputs);
  return withTensors(result, outputs);
}
