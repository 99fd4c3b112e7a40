// Runs the pieces of a graph.
import { formatSpec, sameShape } from '../base/shape.js';
import { StatusError } from '../base/status.js';
import { HOST_VALUE, type GraphInput } from '../contract/graph.js';
import type { Call } from '../core/call.js';
import type { Driver } from '../core/driver.js';
import { disposeAll, TensorHandle } from '../core/handle.js';
import type { Runtime } from '../core/runtime.js';
import { labelError, unplacedTensor } from '../dispatch/check.js';
import { runCustom } from '../dispatch/custom.js';
import { executeOn } from '../dispatch/dispatcher.js';
import { copyTo } from '../dispatch/transfer.js';
import { packParts, type TracedNode } from './builder.js';

export interface RunnablePiece {
  readonly inputs: readonly GraphInput[];
  readonly outputs: readonly { readonly id: number }[];
  /** Positions of the inputs that the graph lets go of after this piece, if it donates. */
  readonly donations?: ReadonlySet<number>;
  /** Why a device has declined to compile it. */
  readonly declined?: string;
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
  const owned: TensorHandle[] = [];
  const own = (tensor: TensorHandle): TensorHandle => (owned.push(tensor), tensor);
  const inputs = piece.inputs.map((input, i) => {
    if (input.id === HOST_VALUE) return own(unplacedTensor(runtime, { ...input, data: input.value! }));
    const tensor = valueOf(input.id);

    // A donated input must have no holder but the graph.
    const isBorrowed = piece.donations?.has(i) && !tensor.storage.device.isCustom;
    return isBorrowed ? new TensorHandle(input.dtype, input.shape, tensor.storage) : own(viewOf(tensor, input));
  });
  try {
    return piece.run(inputs);
  } finally {
    disposeAll(owned);
  }
}

/** A new handle. Only physical devices share storage between shapes. */
export function viewOf(tensor: TensorHandle, { dtype, shape }: GraphInput): TensorHandle {
  return tensor.storage.device.isCustom ? tensor.share() : new TensorHandle(dtype, shape, tensor.storage.retain());
}

export function prepareNode(runtime: Runtime, node: TracedNode, donations?: ReadonlySet<number>): RunnablePiece {
  const { kind, name, attrs } = node;
  const device = runtime.devices.get(node.device);
  const request = runtime.devices.requestFor(node.device);
  const run = (inputs: readonly TensorHandle[]): readonly TensorHandle[] => {
    switch (kind) {
      case 'custom':
        return runOnCustom({ runtime, signature: runtime.ops.get(name), inputs, attrs, temporaries: [] }, device, node);
      case 'copy':
        return [copyTo(inputs[0], device, node.literal)];
      case 'pack':
        return [packParts(device, inputs, { ...node.outputs[0], layout: attrs.layout as string | undefined })];
      case 'unpack': {
        // A gradient, or a result of the other branch, may come in another layout than the one that was traced.
        const isAsTraced = attrs.layout === undefined || attrs.layout === inputs[0].layout;
        using laidOut = isAsTraced
          ? inputs[0].share()
          : executeOn(runtime, 'Relayout', inputs, { layouts: attrs.layout }, request)[0];
        return executeOn(runtime, name, [laidOut], { num: node.outputs.length }, request);
      }
      case 'variable':
        return checkRead(node, executeOn(runtime, name, inputs, attrs, request, 'silent'));
      default:
        return executeOn(runtime, name, inputs, attrs, request, 'silent', donations);
    }
  };
  return { inputs: node.inputs, outputs: node.outputs, donations, run };
}

export function runOnCustom(call: Call, device: Driver, { request, policy = 'silent' }: TracedNode): TensorHandle[] {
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
