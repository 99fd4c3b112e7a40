// A compiled graph: its nodes, with each tensor's place relative to the addresses that a run is given.
import {
  bytesOf,
  reuseBuffers,
  type CompilerInput,
  type Fusion,
  type Graph,
  type GraphNode,
  type GraphValue,
  type InputSpec,
  type OpSpec,
  type ResolvedModule,
} from '../../sdk/index.js';
import type { Reuse } from './donation.js';
import { SHARED_RECORDS, type CpuKernel, type KernelCall, type Packing } from './kernel.js';
import { aligned } from './kernels/steps.js';
import type { CpuGraph, CpuNode } from './nodes.js';

/** `base` picks one of a run's addresses: the arena, then the graph's inputs, then its outputs. */
export interface Placed extends InputSpec {
  readonly base: number;
  readonly offset: number;
  /** The base of the donated input whose memory it may have taken. */
  readonly donor?: number;
  /** The base of its packed copy. Those come after the outputs'. */
  readonly packed?: number;
}

/** Plain data, from which any thread can find the kernel and call it. */
export interface ProgramNode extends OpSpec {
  /** Names it in profiles. */
  readonly label: string;
  readonly inputs: readonly Placed[];
  readonly outputs: readonly Placed[];
  /** An offset in the arena. */
  readonly workspace: number;
  readonly workspaceBytes: number;
  /** Rough nanoseconds on one thread. */
  readonly cost: number;
  /** The module of a plugin's threaded kernel. */
  readonly source?: ResolvedModule;
  readonly fusion?: Fusion;
  readonly roots?: CpuNode['roots'];
  readonly viewed?: CpuNode['viewed'];
  /** The nodes that it runs as one launch. Its operands are theirs. */
  readonly parts?: readonly ProgramNode[];
}

export interface Layout {
  readonly nodes: readonly ProgramNode[];
  readonly arenaBytes: number;
  /** The graph's inputs whose packed copies a run is given, in order. */
  readonly packings: readonly { readonly input: number; readonly packing: Packing }[];
}

// A node that reuses memory must wait for the nodes that used it before. Small values are not worth that wait.
const MAX_UNSHARED_VALUE_BYTES = 8 << 10;
const MAX_UNSHARED_BYTES = 1 << 20;

/** The values that get a place in the arena to themselves. */
function smallValuesOf({ nodes, outputs }: Graph): GraphValue[] {
  const results = new Set(outputs.map(({ id }) => id));
  let total = 0;
  return nodes
    .flatMap((node) => node.outputs)
    .filter((value) => !results.has(value.id) && bytesOf(value) <= MAX_UNSHARED_VALUE_BYTES)
    .sort((a, b) => bytesOf(a) - bytesOf(b))
    .filter((value) => (total += aligned(bytesOf(value))) <= MAX_UNSHARED_BYTES);
}

/** @param isParallel Its nodes may run side by side. */
export function layOut(
  graph: CpuGraph,
  kernels: readonly CpuKernel[],
  costs: readonly number[],
  isParallel: boolean,
  { donors, homes }: Reuse,
): Layout {
  const workspaces = graph.nodes.map((node, index) => kernels[index].workspace?.(node) ?? 0);
  const housed = graph.nodes.flatMap(({ outputs }) => outputs.filter(({ id }) => homes.has(id)));
  const outside = [...graph.outputs, ...housed];
  const small = isParallel ? smallValuesOf({ ...graph, outputs: outside }) : [];
  const plan = reuseBuffers({ ...graph, outputs: [...outside, ...small] }, (_, index) => workspaces[index]);
  const offsets = new Map(plan.offsets);
  let arenaBytes = plan.bytes;
  for (const value of small) {
    offsets.set(value.id, arenaBytes);
    arenaBytes += aligned(bytesOf(value));
  }
  const bases = new Map([...graph.inputs, ...graph.outputs].map(({ id }, i) => [id, i + 1]));
  const donorBases = new Map(
    donors.flatMap((input, i) => (input === undefined ? [] : [[graph.outputs[i].id, input + 1]])),
  );
  const place = ({ id, dtype, shape, value }: GraphNode['inputs'][number]): Placed => {
    const home = homes.get(id) ?? id;
    return {
      dtype,
      shape,
      value,
      base: bases.get(home) ?? 0,
      offset: offsets.get(id) ?? 0,
      donor: donorBases.get(home),
    };
  };
  const packings: Layout['packings'][number][] = [];
  const withPacked = (placed: Placed, packing: Packing | undefined): Placed => {
    const input = placed.base - 1;
    if (!packing || !(graph.inputs[input] as CompilerInput | undefined)?.isConstant) return placed;
    return { ...placed, packed: graph.inputs.length + graph.outputs.length + packings.push({ input, packing }) };
  };
  const nodes = graph.nodes.map(({ name, attrs, inputs, outputs, kernel, fusion, roots, viewed }, index) => ({
    name,
    label: fusion?.ops.join('+') ?? name,
    attrs,
    inputs: inputs.map((input, i) => withPacked(place(input), i === 1 ? kernels[index].packing : undefined)),
    outputs: outputs.map(place),
    workspace: plan.workspaces[index],
    workspaceBytes: workspaces[index],
    cost: costs[index],
    source: typeof kernel === 'object' ? kernel.source : undefined,
    fusion,
    roots,
    viewed,
  }));
  return { nodes, arenaBytes, packings };
}

/** A single call as a node, whose arena is the whole memory. */
export function nodeOf(call: KernelCall, cost: number, source: ResolvedModule | undefined): ProgramNode {
  const place = ({ dtype, shape, value, address }: KernelCall['inputs'][number]): Placed => ({
    dtype,
    shape,
    value,
    base: 0,
    offset: address,
  });
  const { name, attrs, workspace } = call;
  const [inputs, outputs] = [call.inputs.map(place), call.outputs.map(place)];
  return { name, label: name, attrs, inputs, outputs, workspace, workspaceBytes: 0, cost, source };
}

export function addressOf({ value, base, offset }: Placed, addresses: ArrayLike<number>): number {
  return value ? 0 : addresses[base] + offset;
}

export function packedOf({ packed }: Placed, addresses: ArrayLike<number>): number {
  return packed === undefined ? 0 : addresses[packed];
}

export function callOf(
  { name, attrs, inputs, outputs, workspace }: ProgramNode,
  addresses: ArrayLike<number>,
): KernelCall {
  const locate = (placed: Placed): KernelCall['inputs'][number] => ({
    dtype: placed.dtype,
    shape: placed.shape,
    address: addressOf(placed, addresses),
    packed: packedOf(placed, addresses),
    value: placed.value,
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
