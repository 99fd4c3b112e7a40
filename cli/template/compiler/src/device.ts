// A graph-only device. It has no kernels: an eager op reaches `compile` as a graph of one node, and a traced function whole.
import {
  defineDevice,
  runReference,
  type CompilerGraph,
  type DeviceHost,
  type PhysicalDevice,
  type Program,
  type TensorData,
} from 'tensoryard/plugin';

export interface DeviceOptions {
  /** Default: `__TYPE__:0`. */
  readonly name?: string;
  /** It declines a larger graph, whose ops then come one by one. */
  readonly maxNodes?: number;
}

/** A real compiler would lower the nodes here, and could keep the result on disk under `graph.fingerprint`. */
function compile({ inputs, nodes, outputs }: CompilerGraph, host: DeviceHost): Program<TensorData> {
  const records = nodes.map(({ name }) => host.record(name)!);
  return {
    run(op) {
      // A constant has the same values on every run, so a compiler may fold or pack it ahead of time.
      const values = new Map(inputs.map(({ id, constant }, i) => [id, constant ?? op.inputs[i].payload]));
      for (const [n, node] of nodes.entries()) {
        // A host input, such as an axis, has no payload. Its `value` is in the node.
        const operands = node.inputs.map(({ id }) => values.get(id));
        runReference(records[n], node, operands).forEach((result, i) => values.set(node.outputs[i].id, result));
      }
      return outputs.map(({ id }) => values.get(id)!);
    },
  };
}

/** A payload is whatever stands for a tensor's values on the device: here an array, on hardware a pointer. */
export default function createDevice({
  name = '__TYPE__:0',
  maxNodes = 10_000,
}: DeviceOptions = {}): PhysicalDevice<TensorData> {
  return defineDevice<TensorData>({
    name,
    dtypes: ['float32', 'int32', 'bool'],
    properties: { model: '__NAME__' },
    copyIn: ({ data }) => data,
    copyOut: (payload) => payload,
    // Add `compiles(node)` to take only some ops, or to take a composite op such as Attention whole.
    compile: (graph, host) =>
      graph.nodes.length > maxNodes ? `it takes at most ${maxNodes} nodes` : compile(graph, host),
  });
}
