// Nodes that a CPU device's threads run together, with one thread's kernels and plans for them.
import { deserialize, serialize } from 'node:v8';
import { loadModule, type Eventually, type ResolvedModule } from '../../sdk/index.js';
import { kernelOfLaunch } from './batches.js';
import { successorsOf } from './dependencies.js';
import type { CpuKernel, KernelCall, KernelStep } from './kernel.js';
import type { Machine } from './machine.js';
import { addressOf, callOf, packedOf, type ProgramNode } from './program.js';
import { threadedPartOf } from './threaded-kernel.js';

/** The threaded kernels that this thread has imported, by their module reference as JSON. */
const imported = new Map<string, CpuKernel>();

export function threadedKernelAt(source: ResolvedModule): Eventually<CpuKernel> {
  const key = JSON.stringify(source);
  return imported.get(key) ?? loadModule(source).then((code) => imported.set(key, threadedPartOf(code)!).get(key)!);
}

interface Plan {
  readonly call: KernelCall;
  readonly steps: readonly KernelStep[];
  /** The last run that used it. */
  run: number;
}

export class Job {
  readonly #kernels: (CpuKernel | undefined)[];
  readonly #plans: (Plan | undefined)[];
  readonly #threaded = new Map<ResolvedModule, CpuKernel>();
  #successors: readonly (readonly number[])[] | undefined;
  #bytes: Uint8Array | undefined;
  #addresses: ArrayLike<number> = [];
  #run = 0;

  /** @param id The key under which other threads cache it, or 0 if it runs only once. */
  constructor(
    readonly id: number,
    readonly nodes: readonly ProgramNode[],
    readonly machine: Machine,
  ) {
    this.#kernels = nodes.map(() => undefined);
    this.#plans = nodes.map(() => undefined);
  }

  /** Its nodes keep views of `bytes`. */
  static fromBytes(bytes: Uint8Array, machine: Machine): Job {
    const [id, nodes, successors] = deserialize(bytes) as [number, ProgramNode[], number[][]];
    const job = new Job(id, nodes, machine);
    job.#successors = successors;
    return job;
  }

  get bytes(): Uint8Array {
    return (this.#bytes ??= serialize([this.id, this.nodes, this.successors]));
  }

  get successors(): readonly (readonly number[])[] {
    return (this.#successors ??= this.nodes.length === 1 ? [[]] : successorsOf(this.nodes));
  }

  /** Finds plugins' kernels. Nothing can be planned before. */
  load(): Eventually<void> {
    for (const { source } of this.nodes) {
      if (!source || this.#threaded.has(source)) continue;
      const kernel = threadedKernelAt(source);
      if ('then' in kernel) return kernel.then(() => this.load());
      this.#threaded.set(source, kernel);
    }
  }

  /** Begins a run. `addresses` must stay as they are until it ends. */
  begin(addresses: ArrayLike<number>): void {
    this.#addresses = addresses;
    this.#run++;
  }

  /** The steps of a node whose inputs are ready. */
  stepsOf(index: number): readonly KernelStep[] {
    const node = this.nodes[index];
    let plan = this.#plans[index];
    // A plugin may read its inputs as it plans. The built-in kernels depend only on addresses.
    if (!plan || (plan.run !== this.#run && (node.source || !this.#hasSameAddresses(plan.call, node)))) {
      const threaded = node.source && this.#threaded.get(node.source);
      if (node.source && !threaded) throw new Error(`${node.source.module} is not loaded.`);
      const kernel = (this.#kernels[index] ??= kernelOfLaunch(node, threaded));
      const call = callOf(node, this.#addresses);
      plan = this.#plans[index] = { call, steps: kernel.plan(call, this.machine), run: 0 };
    }
    plan.run = this.#run;
    return plan.steps;
  }

  #hasSameAddresses(call: KernelCall, { inputs, outputs, workspace }: ProgramNode): boolean {
    const addresses = this.#addresses;
    for (let i = 0; i < inputs.length; i++)
      if (call.inputs[i].address !== addressOf(inputs[i], addresses)) return false;
    for (let i = 0; i < outputs.length; i++)
      if (call.outputs[i].address !== addressOf(outputs[i], addresses)) return false;
    if (inputs.length > 1 && call.inputs[1].packed !== packedOf(inputs[1], addresses)) return false;
    return call.workspace === addresses[0] + workspace;
  }
}
