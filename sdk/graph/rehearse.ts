// Explains an op by tracing it into a graph that is then thrown away.
import type { Explanation } from '../contract/explanation.js';
import type { Call } from '../core/call.js';
import { disposeAll, type TensorHandle } from '../core/handle.js';
import type { Request } from '../core/registry.js';
import { executeOn } from '../dispatch/dispatcher.js';
import { Tracer } from './tracer.js';

export function rehearse({ runtime, signature, inputs, attrs }: Call, request: Request): Explanation {
  const [outer, tracer] = [runtime.executor, new Tracer(runtime, true)];
  const standIns: TensorHandle[] = [];
  // An input that has yet to be computed has no layout, and counts as replicated.
  const withParts = (input: TensorHandle): TensorHandle => {
    const { device, error } = input.storage;
    if (!device.hasLayouts || error || input.parts) return input;
    standIns.push(tracer.builder.standIn(input, device));
    return standIns.at(-1)!;
  };
  const run = (): void => disposeAll(executeOn(runtime, signature.name, inputs.map(withParts), attrs, request));
  runtime.executor = tracer;
  try {
    return tracer.builder.rehearse(() => runtime.placements.collect(run)).at(-1)!;
  } finally {
    runtime.executor = outer;
    disposeAll(standIns);
    tracer.abandon();
    tracer.builder.close();
  }
}
