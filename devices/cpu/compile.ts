// Compiles a graph for a CPU device: a run is one command, or runs on the calling thread if it is tiny.
import { clock, type Graph, type GraphNode, type Program } from '../../sdk/index.js';
import type { CpuBuffer } from './buffer.js';
import { SHARED_RECORDS } from './commands.js';
import { hasStrings, MAX_INLINE_NS, type Engine } from './engine.js';
import type { CpuKernel } from './kernel.js';
import { callOf, layOut, type ProgramStep } from './program.js';
import { kernelOf } from './recipe.js';
import { MIN_SPLIT_NS } from './team.js';
import { threadedPartOf } from './threaded-kernel.js';

/** Undefined for what only the dispatching thread can run. */
export function kernelOfNode(node: GraphNode): CpuKernel | undefined {
  const { kernel, fusion } = node;
  const threaded = typeof kernel === 'object' ? threadedPartOf(kernel.code) : undefined;
  if ((kernel && !threaded) || hasStrings(node) || !(fusion ?? SHARED_RECORDS.has(node.name))) return undefined;
  return kernelOf(node, fusion, threaded);
}

export function compile(engine: Engine, graph: Graph): Program<CpuBuffer> {
  const { crew } = engine;
  const kernels = graph.nodes.map((node) => kernelOfNode(node)!);
  const costs = graph.nodes.map((node, i) => kernels[i].cost(node));
  const isTiny = costs.reduce((sum, cost) => sum + cost, 0) <= MAX_INLINE_NS;
  const splits = costs.some((cost) => cost >= MIN_SPLIT_NS);
  const { steps, arenaBytes } = layOut(graph, kernels, ({ kernel, fusion }) => {
    const source = typeof kernel === 'object' ? kernel.source : undefined;
    return source || fusion ? { id: crew.nextId(), source, fusion } : undefined;
  });
  let id: number | undefined;
  return {
    run: (op) =>
      engine.withBuffers(op, Math.max(1, arenaBytes), (buffers) => {
        const reads = op.inputs.map(({ payload }) => payload);
        const addresses = [buffers.at(-1)!, ...reads, ...buffers.slice(0, -1)].map(({ block }) => block!.address);
        if (isTiny && crew.isIdle()) return steps.forEach((step, i) => runHere(engine, step, kernels[i], addresses));
        if (id === undefined) crew.tell(['define', (id = crew.nextId()), steps]);
        crew.queue(['program', engine.top, id, addresses], {
          op: op.name,
          reads,
          writes: [...buffers],
          timesItself: true,
        });
        if (splits) crew.startHelpers();
      }),
    dispose() {
      if (id !== undefined) crew.tell(['forget', id]);
    },
  };
}

function runHere({ host, machine }: Engine, step: ProgramStep, kernel: CpuKernel, addresses: readonly number[]): void {
  const start = host.timing ? clock() : 0;
  try {
    for (const each of kernel.plan(callOf(step, addresses), machine)) each.run(0, each.units);
  } catch (thrown) {
    throw host.label(thrown, 'execute', step.name);
  }
  if (start !== 0) host.recordSpan({ op: step.label, thread: 'main', start, end: clock() });
}
