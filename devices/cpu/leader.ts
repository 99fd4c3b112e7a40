// Runs kernels and programs on the thread that takes a CPU device's commands.
import { serialize } from 'node:v8';
import { clock, StatusError, statusOf, type Eventually, type OpSpec } from '../../sdk/index.js';
import {
  unpackCall,
  type DefineCommand,
  type ProgramCommand,
  type RunCommand,
  type ThreadedCommand,
  type ThreadSpans,
} from './commands.js';
import type { CpuKernel } from './kernel.js';
import { callOf, type ProgramStep } from './program.js';
import { cook, kernelOf, type Recipe } from './recipe.js';
import { kernelFor } from './select.js';
import type { PostedRecipe, TeamMember } from './team.js';

interface Prepared {
  readonly kernel: CpuKernel;
  readonly recipe: PostedRecipe | undefined;
}

async function prepare(recipe: Recipe | undefined, op: OpSpec): Promise<Prepared> {
  if (!recipe) return { kernel: kernelOf(op, undefined, undefined)!, recipe };
  return { kernel: await cook(recipe, op), recipe: { id: recipe.id, bytes: serialize(recipe) } };
}

export class Leader {
  /** A failure to prepare belongs to each run. */
  readonly #programs = new Map<
    number,
    { readonly steps: readonly ProgramStep[]; readonly prepared: readonly Prepared[]; readonly thrown?: unknown }
  >();
  readonly #threaded = new Map<number, Prepared>();

  constructor(
    readonly member: TeamMember,
    readonly isTiming: () => boolean,
  ) {}

  run(command: RunCommand): ThreadSpans | undefined {
    const call = unpackCall(command);
    return this.member.lead(call, kernelFor(call.record, call), undefined, command[1], this.isTiming());
  }

  runThreaded([, recipe, command]: ThreadedCommand): Eventually<ThreadSpans | undefined> {
    const call = unpackCall(command);
    const run = (prepared: Prepared): ThreadSpans | undefined => {
      this.#threaded.set(recipe.id, prepared);
      return this.member.lead(call, prepared.kernel, prepared.recipe, command[1], this.isTiming());
    };
    const prepared = this.#threaded.get(recipe.id);
    return prepared ? run(prepared) : prepare(recipe, call).then(run);
  }

  async define([, id, steps]: DefineCommand): Promise<void> {
    try {
      this.#programs.set(id, { steps, prepared: await Promise.all(steps.map((step) => prepare(step.recipe, step))) });
    } catch (thrown) {
      this.#programs.set(id, { steps, prepared: [], thrown });
    }
  }

  forget(id: number): void {
    this.#programs.delete(id);
  }

  runProgram([, top, id, addresses]: ProgramCommand): ThreadSpans | undefined {
    const { steps, prepared, thrown } = this.#programs.get(id)!;
    if (prepared.length < steps.length) throw thrown;
    const timing = this.isTiming();
    const spans: ThreadSpans = [];
    steps.forEach((step, i) => {
      const start = timing ? clock() : 0;
      try {
        const helped =
          this.member.lead(callOf(step, addresses), prepared[i].kernel, prepared[i].recipe, top, timing) ?? [];
        if (timing)
          spans.push(
            [0, start, clock(), step.label],
            ...helped.map(([thread, from, to]) => [thread, from, to, step.label] as const),
          );
      } catch (cause) {
        const { code, message } = statusOf(cause);
        throw new StatusError(code, message, { op: step.name });
      }
    });
    return timing ? spans : undefined;
  }
}
