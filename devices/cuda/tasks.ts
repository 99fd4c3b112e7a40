// Chooses, for each op, between NVIDIA's libraries and a generated kernel.
import {
  OpCache,
  planGraph,
  planOp,
  type Plan,
  type PlannedGraph,
  type PlannedNode,
  type Target,
} from '../../kit/index.js';
import type { CompilerGraph, DeviceHost, OpSpec } from '../../sdk/index.js';
import { Cublas, PRODUCTS, type ProductOptions } from './cublas.js';
import { CONVOLUTIONS, Cudnn, type MoveTask } from './cudnn.js';
import type { Driver } from './driver.js';
import type { Kernels } from './kernels.js';
import { TYPES } from './options.js';
import { generatedTask, type Task } from './task.js';

export const TARGET: Target = {
  types: TYPES,
  maxBuffers: 96,
  maxGroupSize: 512,
  subgroupSize: 32,
  tiling: 'workgroup',
};

/** A node of a graph, with the task that runs it. */
export interface TaskNode extends PlannedNode {
  readonly task: Task;
}

export interface TaskGraph extends PlannedGraph {
  readonly nodes: readonly TaskNode[];
}

export class Tasks {
  /** A library takes tenths of a second to load, so each is loaded by the first op that needs it. */
  #cublas: Cublas | null | undefined;
  #cudnn: Cudnn | null | undefined;
  readonly #known = new OpCache<Task>();

  constructor(
    readonly cu: Driver,
    readonly kernels: Kernels,
    readonly host: DeviceHost,
    readonly options: ProductOptions,
  ) {}

  get cublas(): Cublas | null {
    return this.#cublas === undefined ? (this.#cublas = Cublas.find(this.cu, this.options)) : this.#cublas;
  }

  get cudnn(): Cudnn | null {
    return this.#cudnn === undefined ? (this.#cudnn = Cudnn.find(this.options.allowsTf32)) : this.#cudnn;
  }

  /** @param donated The inputs that it may write over. */
  ofOp(op: OpSpec, donated: readonly number[]): Task {
    const plan = (): Plan => planOp(TARGET, this.host.record(op.name), op, donated);
    return this.#known.get(op, donated, () => this.#choose(op, plan));
  }

  ofGraph(graph: CompilerGraph): TaskGraph {
    const planned = planGraph(TARGET, (op) => this.host.record(op), graph);
    return {
      ...planned,
      nodes: planned.nodes.map((node) => ({
        ...node,
        task: node.fusion ? generatedTask(this.kernels, node.plan) : this.#choose(node, () => node.plan),
      })),
    };
  }

  close(): void {
    this.#cublas?.close();
    this.#cudnn?.close();
  }

  #choose(op: OpSpec, plan: () => Plan): Task {
    let task: Task | undefined;
    if (PRODUCTS.has(op.name)) task = this.cublas?.taskOf(op);
    else if (CONVOLUTIONS.has(op.name)) task = this.cudnn?.taskOf(op, this.#move);
    return task ?? generatedTask(this.kernels, plan());
  }

  readonly #move: MoveTask = (name, from, to, list) => {
    const integers = { dtype: 'int32', shape: [list.length], value: Int32Array.from(list) } as const;
    const [x, y] = [from, to].map((shape) => ({ dtype: 'float32', shape }) as const);
    return generatedTask(
      this.kernels,
      planOp(TARGET, undefined, { name, attrs: {}, inputs: [x, integers], outputs: [y] }),
    );
  };
}
