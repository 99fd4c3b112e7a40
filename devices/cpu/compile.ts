// Compiles a graph for a CPU device: a run is one command, or runs on the calling thread if it is tiny.
import { readInPlace } from '../../kit/index.js';
import {
  clock,
  type CompilerGraph,
  type DeviceHost,
  type Graph,
  type GraphNode,
  type Program,
} from '../../sdk/index.js';
import { reuseDonated } from './donation.js';
import { hasStrings, type Engine } from './engine.js';
import { isWorthSharing, MAX_INLINE_NS, sharedRecordOf, type CpuKernel } from './kernel.js';
import { aligned, CACHE_LINE_BYTES } from './kernels/steps.js';
import { joinMaps } from './nodes.js';
import { callOf, layOut, type ProgramNode } from './program.js';
import { convertsInputs, kernelOf } from './select.js';
import type { CpuBuffer, CpuStorage } from './storage.js';
import { threadedPartOf } from './threaded-kernel.js';

/** Undefined for what only the dispatching thread can run. */
export function kernelOfNode(host: DeviceHost, node: GraphNode): CpuKernel | undefined {
  if (!chosen.has(node)) chosen.set(node, chooseKernel(host, node));
  return chosen.get(node);
}

/** A node is asked about while it is fused, while its graph is cut into stretches, and when it is compiled. */
const chosen = new WeakMap<GraphNode, CpuKernel | undefined>();

function chooseKernel(host: DeviceHost, node: GraphNode): CpuKernel | undefined {
  const { kernel, fusion } = node;
  const threaded = typeof kernel === 'object' ? threadedPartOf(kernel.code) : undefined;
  if ((kernel && !threaded) || hasStrings(node) || !(fusion ?? sharedRecordOf(host, node.name))) return undefined;
  // Fusing a cast may have transposed an operand, since the plugin's kernel accepted the call.
  if (
    typeof kernel === 'object' &&
    fusion &&
    convertsInputs(node, fusion) &&
    (kernel.code.supports?.(fusion.core!) ?? true) !== true
  )
    return undefined;
  return kernelOf(node, threaded);
}

/** A layout is kept for this many patterns of donated inputs. A program has one or two, unless it takes snapshots. */
const MAX_LAYOUTS = 4;

export function compile(engine: Engine, given: CompilerGraph): Program<CpuBuffer> {
  const kernelFor = (node: GraphNode): CpuKernel => kernelOfNode(engine.host, node)!;
  const graph = given.keepsNodes
    ? given
    : joinMaps(
        // Spreading `given` would compute its fingerprint.
        readInPlace(
          { inputs: given.inputs, nodes: given.nodes, outputs: given.outputs, donates: given.donates },
          (node) => kernelFor(node).takesStrides,
        ),
        kernelFor,
      );
  const kernels = graph.nodes.map(kernelFor);
  const donatable = given.inputs.flatMap(({ donatable }, i) => (donatable ? [i] : []));
  if (donatable.length === 0) return compileFor(engine, graph, kernels, []);
  const programs = new Map<string, Required<Program<CpuBuffer>>>();
  return {
    run(op) {
      const donated = donatable.filter((i) => op.inputs[i].donated);
      const key = donated.join();
      if (!programs.has(key)) {
        if (programs.size === MAX_LAYOUTS) {
          const [[oldest, program]] = programs;
          programs.delete(oldest);
          program.dispose();
        }
        programs.set(key, compileFor(engine, graph, kernels, donated));
      }
      return programs.get(key)!.run(op);
    },
    dispose: () => programs.forEach((program) => program.dispose()),
  };
}

/** @param donated The positions of the inputs that every run is donated. */
function compileFor(
  engine: Engine,
  given: Graph,
  kernels: readonly CpuKernel[],
  donated: readonly number[],
): Required<Program<CpuBuffer>> {
  const { queue, storage } = engine;
  const reuse = reuseDonated(given, kernels, donated);
  const graph = { inputs: given.inputs, nodes: reuse.nodes, outputs: given.outputs };
  const costs = graph.nodes.map((node, i) => kernels[i].cost(node));
  const isTiny = costs.reduce((sum, cost) => sum + cost, 0) <= MAX_INLINE_NS;
  const isShared = queue.threads > 1 && isWorthSharing(costs);
  const { nodes, arenaBytes, packings } = layOut(graph, kernels, costs, isShared, reuse);
  let id: number | undefined;
  return {
    run: (op) =>
      engine.withBuffers(
        op,
        arenaBytes + CACHE_LINE_BYTES,
        donated.length > 0 ? reuse.donors : undefined,
        (buffers) => {
          const reads = op.inputs.map(({ payload }) => payload);
          const addresses = [buffers.at(-1)!, ...reads, ...buffers.slice(0, -1)].map(({ block }) => block!.address);
          // Wide vectors that straddle two cache lines are slow.
          addresses[0] = aligned(addresses[0]);
          for (const { input, packing } of packings) {
            const copy = storage.packed.of(reads[input], packing);
            addresses.push(copy?.block!.address ?? 0);
            if (copy) reads.push(copy);
          }
          queue.collect();
          if (isTiny && queue.isIdle)
            return nodes.forEach((node, i) => runInline(storage, node, kernels[i], addresses));
          if (id === undefined) queue.notify(['define', (id = queue.nextId()), nodes, !given.keepsNodes]);
          queue.submit(['program', storage.heap.top, id, addresses], {
            op: op.name,
            reads,
            writes: [...buffers],
            timesItself: true,
          });
          if (isShared) queue.startHelpers();
        },
      ),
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
