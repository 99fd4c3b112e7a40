// An op or a compiled graph, ready to queue. Its intermediate values share a few buffers in a way that is fixed once,
// and it asks for the buffers that it had before, so that its bind groups can be reused.
import { FAULT, type Plan, type PlannedGraph } from '../../kit/index.js';
import { bytesOf, sizeOf, type Graph, type TensorSpec } from '../../sdk/index.js';
import type { Block } from './pool.js';
import type { Pass } from './wgsl/print.js';

export interface JobOp {
  readonly plan: Plan;
  /** Its name in a profile. */
  readonly label: string;
  /** Their slots count the job's inputs, and then its `buffers`. */
  readonly passes: readonly Pass[];
}

export interface Job {
  readonly ops: readonly JobOp[];
  readonly outputs: number;
  /** For each output, the input that the passes write it over. If that is not donated, they get a copy of it. */
  readonly overwrites: Plan['overwrites'];
  /** The outputs, and then the intermediate buffers. `earlier` has the blocks of recent runs, the latest first. */
  readonly buffers: readonly { readonly bytes: number; readonly earlier: Block[] }[];
}

/** WebGPU copies whole words. */
export const bytesOn = (spec: TensorSpec): number =>
  4 * (spec.dtype === 'bool' ? sizeOf(spec.shape) : Math.ceil(bytesOf(spec) / 4));

type Print = (plan: Plan) => Pass[];

export function jobOfOp(plan: Plan, print: Print): Job {
  const { name, outputs } = plan.call;
  return {
    ops: [{ plan, label: name, passes: print(plan) }],
    outputs: outputs.length,
    overwrites: plan.overwrites,
    buffers: [...outputs.map(bytesOn), ...plan.temporaries].map((bytes) => ({ bytes, earlier: [] })),
  };
}

export function jobOfGraph({ inputs }: Graph, { nodes, outputs, overwrites }: PlannedGraph, print: Print): Job {
  const lastUse = new Map(
    nodes.flatMap((node, i) => [...node.outputs, ...node.inputs].map(({ id }) => [id, i] as const)),
  );
  const slots = new Map([...inputs, ...outputs].map(({ id }, slot) => [id, slot]));
  const sizes = [...inputs, ...outputs].map(bytesOn);
  const firstShared = sizes.length;
  const idle = new Set<number>();
  /** The smallest idle buffer that is large enough; else the largest, made larger; else a new one. */
  const take = (bytes: number): number => {
    const bySize = [...idle].sort((a, b) => sizes[a] - sizes[b]);
    const slot = bySize.find((each) => sizes[each] >= bytes) ?? bySize.at(-1) ?? sizes.length;
    sizes[slot] = Math.max(sizes[slot] ?? 0, bytes);
    idle.delete(slot);
    return slot;
  };
  const ops = nodes.map(({ plan, label, ...node }, i) => {
    for (const output of node.outputs) if (!slots.has(output.id)) slots.set(output.id, take(bytesOn(output)));
    const values = [...node.inputs, ...node.outputs];
    const temporaries = plan.temporaries.map(take);
    const own = [...values.map(({ id }) => slots.get(id)!), ...temporaries];
    const done = values.flatMap(({ id }, k) => (lastUse.get(id) === i && own[k] >= firstShared ? own[k] : []));
    for (const slot of [...done, ...temporaries]) idle.add(slot);
    const placed = (pass: Pass): Pass => ({
      ...pass,
      slots: pass.slots.map((slot) => (slot === FAULT.slot ? slot : own[slot])),
    });
    return { plan, label, passes: print(plan).map(placed) };
  });
  return {
    ops,
    outputs: outputs.length,
    overwrites,
    buffers: sizes.slice(inputs.length).map((bytes) => ({ bytes, earlier: [] })),
  };
}
