// Makes one launch of many maps: the updates of all an optimizer's variables, or a run of arithmetic on single numbers.
import { successorsOf } from './dependencies.js';
import { MIN_CHUNK_NS, type CpuKernel } from './kernel.js';
import { oneAfterAnother } from './kernels/blocks.js';
import { MapKernel } from './kernels/map.js';
import type { ProgramNode } from './program.js';
import { kernelOf } from './select.js';

const isMap = (node: ProgramNode): boolean => !node.source && kernelOf(node, undefined) instanceof MapKernel;

/** Joins neighbours that no node waits for, and tiny ones that wait only for each other. So nothing is held up for long. */
export function batchMaps(nodes: readonly ProgramNode[]): ProgramNode[] {
  const successors = successorsOf(nodes);
  const earliest = nodes.map((_, index) => index);
  successors.forEach((later, index) => later.forEach((node) => (earliest[node] = Math.min(earliest[node], index))));
  const batches: ProgramNode[] = [];
  for (let first = 0, end = 0; first < nodes.length; first = end) {
    const isLast = (index: number) => successors[index].length === 0;
    let cost = 0;
    const isTiny = (index: number) => earliest[index] >= first && (cost += nodes[index].cost) < MIN_CHUNK_NS;
    const joins = isLast(first) ? isLast : isTiny;
    while (end < nodes.length && joins(end) && isMap(nodes[end])) end++;
    const parts = nodes.slice(first, (end = Math.max(end, first + 1)));
    batches.push(parts.length === 1 ? parts[0] : batchOf(parts));
  }
  return batches;
}

function batchOf(parts: readonly ProgramNode[]): ProgramNode {
  return {
    ...parts[0],
    label: [...new Set(parts.flatMap(({ label }) => label.split('+')))].join('+'),
    inputs: parts.flatMap(({ inputs }) => inputs),
    outputs: parts.flatMap(({ outputs }) => outputs),
    cost: parts.reduce((sum, { cost }) => sum + cost, 0),
    parts,
  };
}

/** Each part of a batch plans one step. A tiny batch runs whole, and so in order. */
export function kernelOfLaunch(node: ProgramNode, threaded: CpuKernel | undefined): CpuKernel {
  const { parts, cost } = node;
  if (!parts) return kernelOf(node, threaded)!;
  const kernels = parts.map((part) => kernelOf(part, undefined)!);
  return {
    cost: () => cost,
    plan(call, machine) {
      let [read, written] = [0, 0];
      const steps = parts.flatMap((part, i) => {
        const inputs = call.inputs.slice(read, (read += part.inputs.length));
        const outputs = call.outputs.slice(written, (written += part.outputs.length));
        return kernels[i].plan({ ...call, inputs, outputs }, machine);
      });
      const all = oneAfterAnother(steps);
      return [cost < MIN_CHUNK_NS ? { units: 1, run: () => all.run(0, all.units) } : all];
    },
  };
}
