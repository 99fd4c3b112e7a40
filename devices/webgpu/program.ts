// A traced stretch: planned once, and then queued node by node. Each value's buffer goes back to the pool after its last use.
import type { Plan, PlannedNode } from '../../kit/index.js';
import type { Graph, Program } from '../../sdk/index.js';
import type { Engine, GpuTensor } from './engine.js';
import type { Task } from './queue.js';

export function compile(
  engine: Engine,
  graph: Graph,
  nodes: readonly PlannedNode[],
  taskOf: (plan: Plan) => Task,
): Program<GpuTensor> {
  const lastUse = new Map<number, number>();
  nodes.forEach((node, i) => {
    for (const { id } of node.outputs) lastUse.set(id, i);
    for (const { id } of node.inputs) if (lastUse.has(id)) lastUse.set(id, i);
  });
  for (const { id } of graph.outputs) lastUse.delete(id);
  const steps = nodes.map((node) => ({
    node,
    task: taskOf(node.plan),
    frees: [] as number[],
  }));
  for (const [id, i] of lastUse) steps[i].frees.push(id);

  return {
    async run({ inputs }) {
      const given = new Map(graph.inputs.map(({ id }, i) => [id, inputs[i].payload]));
      const made = new Map<number, GpuTensor>();
      try {
        for (const { node, task, frees } of steps) {
          const operands = node.inputs.map(({ id }) => made.get(id) ?? given.get(id));
          (await engine.run(task, operands, node.label)).forEach((output, i) => made.set(node.outputs[i].id, output));
          for (const id of frees) {
            engine.release(made.get(id)!);
            made.delete(id);
          }
        }
        return graph.outputs.map(({ id }) => made.get(id)!);
      } catch (error) {
        for (const tensor of made.values()) engine.release(tensor);
        throw error;
      }
    },
  };
}
