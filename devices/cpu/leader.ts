// Runs kernels and programs on the thread that takes a CPU device's commands.
import { clock, StatusError, statusOf, type Eventually, type ResolvedModule } from '../../sdk/index.js';
import { batchMaps } from './batches.js';
import { MAX_JOB_NODES } from './work-queue.js';
import {
  unpackCall,
  type DefineCommand,
  type ProgramCommand,
  type RunCommand,
  type ThreadedCommand,
  type ThreadSpans,
} from './commands.js';
import { Job, threadedKernelAt } from './job.js';
import { isWorthSharing, MIN_SPLIT_NS, type CpuKernel, type KernelCall, type KernelStep } from './kernel.js';
import { nodeOf } from './program.js';
import type { Scheduler } from './scheduler.js';
import { kernelFor } from './select.js';

interface Program {
  readonly jobs: readonly { readonly job: Job; readonly isShared: boolean }[];
  /** A failure to load a plugin's kernel, which every run reports. */
  readonly failure?: { readonly thrown: unknown };
}

function runAlone(steps: readonly KernelStep[]): void {
  for (const step of steps) step.run(0, step.units);
}

/** Runs a failed node again on one thread, so that its error does not depend on timing. */
function repeatFailure(job: Job, node: number): never {
  runAlone(job.stepsOf(node));
  throw new StatusError('INTERNAL', 'a kernel failed on one of the threads, but not when it ran alone.');
}

export class Leader {
  readonly #programs = new Map<number, Program>();
  #jobIds = 0;

  constructor(
    readonly scheduler: Scheduler,
    readonly isTiming: () => boolean,
  ) {}

  run(command: RunCommand): ThreadSpans | undefined {
    const call = unpackCall(command);
    return this.#runCall(call, kernelFor(call.record, call), undefined, command[1]);
  }

  runThreaded([, source, command]: ThreadedCommand): Eventually<ThreadSpans | undefined> {
    const run = (kernel: CpuKernel) => this.#runCall(unpackCall(command), kernel, source, command[1]);
    const kernel = threadedKernelAt(source);
    return 'then' in kernel ? kernel.then(run) : run(kernel);
  }

  async define([, id, nodes, mayBatch]: DefineCommand): Promise<void> {
    const { machine, workQueue } = this.scheduler;
    const jobs = Array.from({ length: Math.ceil(nodes.length / MAX_JOB_NODES) }, (_, i) => {
      const some = nodes.slice(i * MAX_JOB_NODES, (i + 1) * MAX_JOB_NODES);
      const job = new Job(++this.#jobIds, mayBatch ? batchMaps(some) : some, machine);
      return { job, isShared: workQueue.threads > 1 && isWorthSharing(job.nodes.map(({ cost }) => cost)) };
    });
    try {
      for (const { job } of jobs) await job.load();
      this.#programs.set(id, { jobs });
    } catch (thrown) {
      this.#programs.set(id, { jobs: [], failure: { thrown } });
    }
  }

  forget(id: number): void {
    for (const { job, isShared } of this.#programs.get(id)!.jobs) if (isShared) this.scheduler.forget(job);
    this.#programs.delete(id);
  }

  runProgram([, top, id, addresses]: ProgramCommand): ThreadSpans | undefined {
    const { scheduler } = this;
    const { jobs, failure } = this.#programs.get(id)!;
    if (failure) throw failure.thrown;
    scheduler.machine.bufferTo(top);
    const timing = this.isTiming();
    let spans: ThreadSpans = [];
    for (const { job, isShared } of jobs) {
      let node = 0;
      try {
        if (isShared && scheduler.fits(job, addresses)) {
          const failed = scheduler.run(job, addresses, top, timing);
          if (timing) spans = spans.concat(this.#takeSpans(job));
          if (failed !== undefined) repeatFailure(job, (node = failed));
          continue;
        }
        for (job.begin(addresses); node < job.nodes.length; node++) {
          const start = timing ? clock() : 0;
          runAlone(job.stepsOf(node));
          if (timing) spans.push([0, start, clock(), job.nodes[node].label, false]);
        }
      } catch (cause) {
        const { code, message } = statusOf(cause);
        throw new StatusError(code, message, { op: job.nodes[node].name });
      }
    }
    return timing ? spans : undefined;
  }

  /** The channel records the leader's span for the op, so this returns only the helpers' spans. */
  #runCall(
    call: KernelCall,
    kernel: CpuKernel,
    source: ResolvedModule | undefined,
    top: number,
  ): ThreadSpans | undefined {
    const { scheduler } = this;
    const { machine } = scheduler;
    machine.bufferTo(top);
    const cost = scheduler.workQueue.threads > 1 ? kernel.cost(call) : 0;
    const job = cost >= MIN_SPLIT_NS ? new Job(0, [nodeOf(call, cost, source)], machine) : undefined;
    if (!job || !scheduler.fits(job, [0])) return void runAlone(kernel.plan(call, machine));
    // The kernel has been imported, so this ends at once.
    void job.load();
    const timing = this.isTiming();
    const failed = scheduler.run(job, [0], top, timing);
    const spans = timing ? this.#takeSpans(job) : undefined;
    if (failed !== undefined) repeatFailure(job, failed);
    return spans?.filter(([thread]) => thread > 0).map(([thread, start, end, op]) => [thread, start, end, op, true]);
  }

  #takeSpans({ nodes }: Job): ThreadSpans {
    return this.scheduler.workQueue.takeSpans((node) => nodes[node].label);
  }
}
