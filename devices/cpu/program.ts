// A compiled graph: its calls, with each tensor's place relative to the addresses that a run is given.
import { reuseBuffers, type Graph, type GraphNode, type InputSpec, type OpSpec } from '../../sdk/index.js';
import { SHARED_RECORDS } from './commands.js';
import type { CpuKernel, KernelCall } from './kernel.js';
import type { Recipe } from './recipe.js';

/** `base` picks one of a run's addresses: the arena, then the graph's inputs, then its outputs. */
interface Placed extends InputSpec {
  readonly base: number;
  readonly offset: number;
}

export interface ProgramStep extends OpSpec {
  /** Names it in profiles and errors. */
  readonly label: string;
  readonly inputs: readonly Placed[];
  readonly outputs: readonly Placed[];
  readonly workspace: number;
  readonly recipe: Recipe | undefined;
}

export interface Layout {
  readonly steps: readonly ProgramStep[];
  readonly arenaBytes: number;
}

export function layOut(
  graph: Graph,
  kernels: readonly CpuKernel[],
  recipeOf: (node: GraphNode) => Recipe | undefined,
): Layout {
  const plan = reuseBuffers(graph, (node, index) => kernels[index].workspace?.(node) ?? 0);
  const bases = new Map([...graph.inputs, ...graph.outputs].map(({ id }, i) => [id, i + 1]));
  const place = ({ id, dtype, shape, value }: GraphNode['inputs'][number]): Placed => ({
    dtype,
    shape,
    value,
    base: bases.get(id) ?? 0,
    offset: plan.offsets.get(id) ?? 0,
  });
  const steps = graph.nodes.map((node, index) => ({
    name: node.name,
    label: node.fusion?.ops.join('+') ?? node.name,
    attrs: node.attrs,
    inputs: node.inputs.map(place),
    outputs: node.outputs.map(place),
    workspace: plan.workspaces[index],
    recipe: recipeOf(node),
  }));
  return { steps, arenaBytes: plan.bytes };
}

export function callOf(
  { name, attrs, inputs, outputs, workspace }: ProgramStep,
  addresses: readonly number[],
): KernelCall {
  const locate = ({ dtype, shape, value, base, offset }: Placed): KernelCall['inputs'][number] => ({
    dtype,
    shape,
    address: value ? 0 : addresses[base] + offset,
    value,
  });
  return {
    name,
    record: SHARED_RECORDS.get(name)!,
    attrs,
    inputs: inputs.map(locate),
    outputs: outputs.map(locate),
    workspace: addresses[0] + workspace,
  };
}
