// Runs the pieces of a graph.
import { formatSpec, sameShape, type TensorSpec } from '../base/shape.js';
import { StatusError } from '../base/status.js';
import type { Program } from '../contract/device.js';
import { HOST_VALUE, type Graph, type GraphInput } from '../contract/graph.js';
import type { Call } from '../core/call.js';
import type { Driver } from '../core/driver.js';
import { disposeAll, TensorHandle } from '../core/handle.js';
import type { Runner } from '../core/runners.js';
import type { Runtime } from '../core/runtime.js';
import { labelError, unplacedTensor } from '../dispatch/check.js';
import { runCustom } from '../dispatch/custom.js';
import { executeOn } from '../dispatch/dispatcher.js';
import { runKernel } from '../dispatch/kernel-call.js';
import { copyTo, toPhysical } from '../dispatch/transfer.js';
import { Signature } from '../ops/signature.js';
import { packParts, type TracedNode } from './builder.js';

export interface RunnablePiece {
  readonly inputs: readonly GraphInput[];
  readonly outputs: readonly { readonly id: number }[];
  /** Borrows its inputs, and hands over its outputs. */
  run(inputs: readonly TensorHandle[]): readonly TensorHandle[];
  dispose?(): void;
}

/** Runs `piece` on the tensors that `valueOf` gives, under the shapes that it wants. */
export function runPiece(
  runtime: Runtime,
  piece: RunnablePiece,
  valueOf: (id: number) => TensorHandle,
): readonly TensorHandle[] {
  const inputs = piece.inputs.map((input) =>
    input.id === HOST_VALUE
      ? unplacedTensor(runtime, { ...input, data: input.value! })
      : viewOf(valueOf(input.id), input),
  );
  try {
    return piece.run(inputs);
  } finally {
    disposeAll(inputs);
  }
}

/** A new handle. Only physical devices share storage between shapes. */
export function viewOf(tensor: TensorHandle, { dtype, shape }: GraphInput): TensorHandle {
  return tensor.storage.device.isCustom ? tensor.share() : new TensorHandle(dtype, shape, tensor.storage.retain());
}

export function prepareNode(runtime: Runtime, node: TracedNode): RunnablePiece {
  const { kind, name, attrs } = node;
  const device = runtime.devices.get(node.device);
  const request = runtime.devices.requestFor(node.device);
  const run = (inputs: readonly TensorHandle[]): readonly TensorHandle[] => {
    switch (kind) {
      case 'kernel':
        return executeOn(runtime, name, inputs, attrs, request, 'silent');
      case 'variable':
        return checkRead(node, executeOn(runtime, name, inputs, attrs, request, 'silent'));
      case 'custom':
        return runOnCustom({ runtime, signature: runtime.ops.get(name), inputs, attrs, temporaries: [] }, device, node);
      case 'copy':
        return [copyTo(inputs[0], device, node.literal)];
      case 'pack':
        return [packParts(device, inputs)];
      case 'unpack':
        return executeOn(runtime, name, inputs, { num: node.outputs.length }, request);
    }
  };
  return { inputs: node.inputs, outputs: node.outputs, run };
}

function runOnCustom(call: Call, device: Driver, { request, policy = 'silent' }: TracedNode): TensorHandle[] {
  try {
    return runCustom(call, device, request, policy);
  } catch (error) {
    throw labelError(call.runtime, error, call.signature.name);
  }
}

/** The parts of a variable may change their lengths, which a graph cannot follow. */
function checkRead({ name, outputs: [expected] }: TracedNode, outputs: TensorHandle[]): TensorHandle[] {
  if (outputs.length === 0 || sameShape(outputs[0].shape, expected.shape)) return outputs;
  disposeAll(outputs);
  const message = `A variable held ${formatSpec(expected)} when the function was traced, and now holds ${formatSpec(outputs[0])}. Call ctx.fn again.`;
  throw new StatusError('FAILED_PRECONDITION', message, { op: name });
}

/** A stretch, compiled by its device and run as one op. */
export function compileStretch(device: Driver, graph: Graph): RunnablePiece {
  const { runtime, definition, host } = device;
  const program = device.hooks.ask('compile', () => definition.compile!(graph, host)) as Program;
  if (typeof program?.run !== 'function')
    throw device.hooks.fault('compile', undefined, program, 'it must return { run }, at once.');
  const outputs = graph.outputs.map(({ dtype, shape }) => ({ dtype, shape }));
  const inputs = graph.inputs.map(({ id, dtype }) => ({ name: `%${id}`, type: dtype }));
  const signature = new Signature({ name: 'Call', inputs, attrs: {}, infer: () => outputs }, true);
  const attrs = Object.freeze({});
  const runner = device.runners.forProgram(program);
  return {
    inputs: graph.inputs,
    outputs: graph.outputs,
    run(tensors) {
      const call = { runtime, signature, inputs: tensors, attrs, temporaries: [], program };
      return device.isCustom ? runOnCustom(call, device, graph.nodes[0]) : runProgram(call, outputs, device, runner);
    },
    dispose: () => device.hooks.afterCalls('compile', () => program.dispose?.()),
  };
}

function runProgram(call: Call, outputs: readonly TensorSpec[], device: Driver, runner: Runner): TensorHandle[] {
  // A custom device may have left its output elsewhere than it was traced to be.
  const inputs = call.inputs.map(toPhysical);
  try {
    const specs = inputs.map(({ dtype, shape }) => ({ dtype, shape, payload: undefined, value: undefined }));
    return runKernel({ ...call, inputs }, { name: 'Call', attrs: call.attrs, inputs: specs, outputs }, device, runner);
  } finally {
    disposeAll(inputs);
  }
}
