// Runs a custom device's stretch of a graph on the device below it.
import type { Graph, TracedFunction } from '../contract/graph.js';
import type { Tensor } from '../contract/tensor.js';
import type { Driver } from '../core/driver.js';
import { disposeAll, type TensorHandle } from '../core/handle.js';
import { unplacedTensor } from '../dispatch/check.js';
import { dispatch } from '../dispatch/dispatcher.js';
import { createFunction } from './function.js';
import { viewOf } from './pieces.js';

/** The graph's ops on `device`, traced and compiled in their turn. */
export function compileOn(graph: Graph, device: Driver): TracedFunction<[readonly Tensor[]], Tensor[]> {
  const { runtime } = device;
  return createFunction(runtime, (inputs: readonly Tensor[]) => {
    const values = new Map(graph.inputs.map(({ id }, i) => [id, inputs[i] as TensorHandle]));
    for (const node of graph.nodes) {
      const operands = node.inputs.map((input) =>
        input.value ? unplacedTensor(runtime, { ...input, data: input.value }) : viewOf(values.get(input.id)!, input),
      );
      try {
        dispatch(runtime, node.name, operands, node.attrs, device).forEach((output, i) =>
          values.set(node.outputs[i].id, output),
        );
      } finally {
        disposeAll(operands);
      }
    }
    return graph.outputs.map(({ id }) => values.get(id)!);
  });
}
