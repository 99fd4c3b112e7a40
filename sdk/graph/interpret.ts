// Runs a custom device's stretch of a graph on the device below it.
import type { RunNode } from '../contract/device.js';
import type { Graph, GraphNode, TracedFunction } from '../contract/graph.js';
import type { Tensor } from '../contract/tensor.js';
import type { Driver } from '../core/driver.js';
import { disposeAll, type TensorHandle } from '../core/handle.js';
import { unplacedTensor } from '../dispatch/check.js';
import { dispatch } from '../dispatch/dispatcher.js';
import { createFunction } from './function.js';
import { viewOf } from './pieces.js';

/** The graph's ops on `device`, traced and compiled in their turn. */
export function compileOn(
  graph: Graph,
  device: Driver,
  runNode?: RunNode,
): TracedFunction<[readonly Tensor[]], Tensor[]> {
  const { runtime } = device;
  const replay = (inputs: readonly Tensor[]): Tensor[] => {
    const values = new Map(graph.inputs.map(({ id }, i) => [id, inputs[i] as TensorHandle]));
    const run = (node: GraphNode): void => {
      const operands = node.inputs.map((input) =>
        input.value ? unplacedTensor(runtime, { ...input, data: input.value }) : viewOf(values.get(input.id)!, input),
      );
      try {
        const outputs = runNode
          ? runNode(node, operands).map((output) =>
              runtime.lifetimes.track(output as TensorHandle, runtime.scopes.current().tidy),
            )
          : dispatch(runtime, node.name, operands, node.attrs, device);
        outputs.forEach((output, i) => values.set(node.outputs[i].id, output));
      } finally {
        disposeAll(operands);
      }
    };
    for (let start = 0, end = 0; start < graph.nodes.length; start = end) {
      const { recomputation } = graph.nodes[start];
      while (end < graph.nodes.length && graph.nodes[end].recomputation === recomputation) end++;
      const runAll = (): void => graph.nodes.slice(start, end).forEach(run);
      if (recomputation) runtime.executor.recompute(runAll);
      else runAll();
    }
    return graph.outputs.map(({ id }) => values.get(id)!);
  };
  return createFunction(runtime, replay, { donate: graph.donates });
}
