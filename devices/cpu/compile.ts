// Compiles a graph for a CPU device: a run is one command, or runs on the calling thread if it is tiny.
import { clock, type Graph, type GraphNode, type Program } from '../../sdk/index.js';
import { hasStrings, MAX_INLINE_NS, type Engine } from './engine.js';
import { isWorthSharing, SHARED_RECORDS, type CpuKernel } from './kernel.js';
import { aligned, CACHE_LINE_BYTES } from './kernels/steps.js';
import { callOf, layOut, type ProgramNode } from './program.js';
import { kernelOf } from './select.js';
import type { CpuBuffer, CpuStorage } from './storage.js';
import { threadedPartOf } from './threaded-kernel.js';

/** Undefined for what only the dispatching thread can run. */
export function kernelOfNode(node: GraphNode): CpuKernel | undefined {
  const { kernel, fusion } = node;
  const threaded = typeof kernel === 'object' ? threadedPartOf(kernel.code) : undefined;
  if ((kernel && !threaded) || hasStrings(node) || !(fusion ?? SHARED_RECORDS.has(node.name))) return undefined;
  return kernelOf(node, fusion, threaded);
}

export function compile(engine: Engine, graph: Graph): Program<CpuBuffer> {
  const { queue, storage } = engine;
  const kernels = graph.nodes.map((node) => kernelOfNode(node)!);
  const costs = graph.nodes.map((node, i) => kernels[i].cost(node));
  const isTiny = costs.reduce((sum, cost) => sum + cost, 0) <= MAX_INLINE_NS;
  const isShared = queue.threads > 1 && isWorthSharing(costs);
  const { nodes, arenaBytes } = layOut(graph, kernels, costs, isShared);
  let id: number | undefined;
  return {
    run: (op) =>
      engine.withBuffers(op, arenaBytes + CACHE_LINE_BYTES, (buffers) => {
        const reads = op.inputs.map(({ payload }) => payload);
        const addresses = [buffers.at(-1)!, ...reads, ...buffers.slice(0, -1)].map(({ block }) => block!.address);
        // Wide vectors that straddle two cache lines are slow.
        addresses[0] = aligned(addresses[0]);
        queue.collect();
        if (isTiny && queue.isIdle) return nodes.forEach((node, i) => runInline(storage, node, kernels[i], addresses));
        if (id === undefined) queue.notify(['define', (id = queue.nextId()), nodes]);
        queue.submit(['program', storage.heap.top, id, addresses], {
          op: op.name,
          reads,
          writes: [...buffers],
          timesItself: true,
        });
        if (isShared) queue.startHelpers();
      }),
    dispose() {
      if (id !== undefined) queue.notify(['forget', id]);
    },
  };
}

function runInline(
  { host, machine }: CpuStorage,
  node: ProgramNode,
  kernel: CpuKernel,
  addresses: readonly number[],
): void {
  const start = host.timing ? clock() : 0;
  try {
    for (const step of kernel.plan(callOf(node, addresses), machine)) step.run(0, step.units);
  } catch (thrown) {
    throw host.label(thrown, 'execute', node.name);
  }
  if (start !== 0) host.recordSpan({ op: node.label, thread: 'main', start, end: clock() });
}
