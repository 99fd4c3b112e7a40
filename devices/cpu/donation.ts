// Which outputs of a graph take the memory of its donated inputs.
import { bytesOf, type Graph, type GraphNode } from '../../sdk/index.js';
import type { CpuKernel } from './kernel.js';

export interface Reuse {
  /** For each output of the graph, the position of the input whose memory it takes, if there is one. */
  readonly donors: readonly (number | undefined)[];
  /** The values on the way from such an input to its output, which lie there too, each with the output's id. */
  readonly homes: ReadonlyMap<number, number>;
  /** The graph's nodes, with `donated` set on the inputs that they write over. */
  readonly nodes: readonly GraphNode[];
}

/** Waiting for the readers of a smaller input costs more than its memory is worth. */
const MIN_AWAITED_BYTES = 8 << 10;

/** @param donated Positions among the graph's inputs. */
export function reuseDonated(graph: Graph, kernels: readonly CpuKernel[], donated: readonly number[]): Reuse {
  const nodes = [...graph.nodes];
  const donors = graph.outputs.map((): number | undefined => undefined);
  const homes = new Map<number, number>();
  const results = new Map(graph.outputs.map(({ id }, i) => [id, i]));
  const lastReaders = new Map<number, number>();
  nodes.forEach(({ inputs }, index) => inputs.forEach(({ id }) => lastReaders.set(id, index)));

  /** The outputs that have taken an input's memory. */
  const taken = new Set<number>();
  /** The values from one to an output, with their nodes, if each is the last to read the value before and can write over it. */
  const chainFrom = (id: number): [index: number, id: number][] | undefined => {
    const chain: [number, number][] = [];
    while (!results.has(id)) {
      const index = lastReaders.get(id);
      if (index === undefined) return undefined;
      const node = graph.nodes[index];
      const free = node.outputs.filter(
        (output, k) =>
          !taken.has(output.id) &&
          node.inputs.every((input, i) => input.id !== id || kernels[index].overwrites?.(node, i, k)),
      );
      if (free.length === 0) return undefined;
      ({ id } = free.find((output) => results.has(output.id)) ?? free[0]);
      chain.push([index, id]);
    }
    return chain;
  };

  /** The inputs without a chain, by size. */
  const spare = new Map<number, number[]>();
  for (const position of donated) {
    let { id } = graph.inputs[position];
    const chain = chainFrom(id);
    if (!chain) {
      const bytes = bytesOf(graph.inputs[position]);
      if (bytes >= MIN_AWAITED_BYTES) (spare.get(bytes) ?? spare.set(bytes, []).get(bytes)!).push(position);
      continue;
    }
    const [, result] = chain.at(-1)!;
    donors[results.get(result)!] = position;
    for (const [index, output] of chain) {
      const node = nodes[index];
      nodes[index] = {
        ...node,
        inputs: node.inputs.map((input) => (input.id === id ? { ...input, donated: true } : input)),
      };
      taken.add((id = output));
      if (id !== result) homes.set(id, result);
    }
  }

  // Any kernel can write where an input was, once all that read it have run.
  nodes.forEach(({ outputs }, index) => {
    for (const output of outputs) {
      const [result, candidates = []] = [results.get(output.id), spare.get(bytesOf(output))];
      if (result === undefined || donors[result] !== undefined) continue;
      const found = candidates.findIndex((position) => lastReaders.get(graph.inputs[position].id)! < index);
      if (found >= 0) [donors[result]] = candidates.splice(found, 1);
    }
  });
  return { donors, homes, nodes };
}
