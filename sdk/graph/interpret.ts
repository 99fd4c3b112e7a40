// Runs a custom device's stretch of a graph on the device below it.
import type { Driver } from '../device/driver.js';
import { unplacedTensor } from '../dispatch/call.js';
import { dispatch } from '../dispatch/dispatcher.js';
import type { TensorHandle } from '../values/handle.js';
import type { Tensor } from '../values/tensor.js';
import { createFunction, type TracedFunction } from './function.js';
import type { Graph } from './graph.js';

/** The graph's ops on `device`, traced and compiled in their turn. */
export function compileOn(graph: Graph, device: Driver): TracedFunction<[readonly Tensor[]], Tensor[]> {
  const { runtime } = device;
  return createFunction(runtime, (inputs: readonly Tensor[]) => {
    const values = new Map(graph.inputs.map(({ id }, i) => [id, inputs[i] as TensorHandle]));
    for (const node of graph.nodes) {
      const operands = node.inputs.map(({ id, dtype, shape, value }) =>
        value ? unplacedTensor(runtime, { dtype, shape, data: value }) : values.get(id)!,
      );
      dispatch(runtime, node.name, operands, node.attrs, device).forEach((output, i) =>
        values.set(node.outputs[i].id, output),
      );
    }
    return graph.outputs.map(({ id }) => values.get(id)!);
  });
}
