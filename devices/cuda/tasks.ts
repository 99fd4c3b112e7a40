// Chooses, for each op, between NVIDIA's libraries and a generated kernel.
import { planGraph, planOp, type Plan, type PlannedNode, type Target } from '../../kit/index.js';
import type { DeviceHost, Graph, OpSpec } from '../../sdk/index.js';
import { Cublas, PRODUCTS } from './cublas.js';
import { CONVOLUTIONS, Cudnn, type MoveTask } from './cudnn.js';
import type { Driver } from './driver.js';
import type { Kernels } from './kernels.js';
import { TYPES } from './options.js';
import { generatedTask, type Task } from './task.js';

const TARGET: Target = { types: TYPES, maxBuffers: 96, maxGroupSize: 512, subgroupSize: 32, tiling: 'workgroup' };

/** A node of a graph, with the task that runs it. */
export interface TaskNode extends PlannedNode {
  readonly task: Task;
}

export class Tasks {
  /** A library takes tenths of a second to load, so each is loaded by the first op that needs it. */
  #cublas: Cublas | null | undefined;
  #cudnn: Cudnn | null | undefined;
  /** Keyed by `outputs`, which is the same array for a call that repeats the last one of its op. */
  readonly #known = new WeakMap<object, Task>();

  constructor(
    readonly cu: Driver,
    readonly kernels: Kernels,
    readonly host: DeviceHost,
    readonly allowsTf32: boolean,
  ) {}

  get cublas(): Cublas | null {
    return this.#cublas === undefined ? (this.#cublas = Cublas.find(this.cu, this.allowsTf32)) : this.#cublas;
  }

  get cudnn(): Cudnn | null {
    return this.#cudnn === undefined ? (this.#cudnn = Cudnn.find(this.allowsTf32)) : this.#cudnn;
  }

  ofOp(op: OpSpec): Task {
    let task = this.#known.get(op.outputs);
    if (!task)
      this.#known.set(op.outputs, (task = this.#choose(op, () => planOp(TARGET, this.host.record(op.name), op))));
    return task;
  }

  ofGraph(graph: Graph): TaskNode[] {
    const nodes = planGraph(TARGET, (op) => this.host.record(op), graph);
    return nodes.map((node) => ({ ...node, task: this.#choose(node, () => node.plan) }));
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
