// A graph's assertions. Assert has no output to carry its failure, so they run as an op that has one.
import { RECORDS } from '../../formats/tensorflow/index.js';
import {
  API_VERSION,
  defineOp,
  definePlugin,
  statusOf,
  type Context,
  type OpRecord,
  type Tensor,
} from '../../sdk/index.js';
import { logicalAnd, where } from '../../sdk/ops/index.js';
import { readInts } from '../importer/index.js';
import type { ParsedGraph } from './parse.js';

/** Takes what Assert takes, and gives true or fails. */
export const CHECK = 'GraphAssert';

function checkOp(): OpRecord {
  const assert = RECORDS.get('Assert')!;
  return defineOp({
    name: CHECK,
    inputs: assert.inputs,
    attrs: assert.attrs,
    infer: (call) => (assert.infer(call), [{ dtype: 'bool', shape: [] }]),
    reference: (call) => (assert.reference!(call), [Uint8Array.of(1)]),
  });
}

/** Registers that op in the context, if the graph needs it. */
export async function prepareChecks(ctx: Context, { node, library }: ParsedGraph): Promise<void> {
  const isUsed = (check: string): boolean => node.some(({ op }) => op === check) || library.mayUse(check);
  if (!['Assert', 'CheckNumerics'].some(isUsed)) return;
  try {
    await ctx.use(
      definePlugin({ name: 'graphdef', apiVersion: API_VERSION, setup: (host) => host.registerOp(checkOp()) }),
    );
  } catch (error) {
    if (statusOf(error).code !== 'ALREADY_EXISTS') throw error;
  }
}

/** The checks that a run has made, each as a bool that is true or has failed. */
export class Checks {
  readonly #passed: Tensor[] = [];

  get count(): number {
    return this.#passed.length;
  }

  /** Takes over `passed`. */
  add(passed: Tensor): void {
    this.#passed.push(passed);
  }

  /** Borrowed. */
  since(count: number): Tensor[] {
    return this.#passed.slice(count);
  }

  /** Hands over one bool for all but the first `count`, if there are any. */
  takeSince(count: number): Tensor | undefined {
    const [first, ...others] = this.#passed.splice(count);
    return others.reduce((all, check) => {
      const both = logicalAnd(all, check);
      for (const each of [all, check]) each.dispose();
      return both;
    }, first);
  }

  dropSince(count: number): void {
    for (const check of this.#passed.splice(count)) check.dispose();
  }

  /** Keeps one bool for them, so that a loop's checks do not pile up. @param throws If one is known to have failed. */
  joinSince(count: number, throws: boolean): void {
    const passed = this.takeSince(count);
    if (passed) this.add(passed);
    if (throws && passed?.failed) readInts(passed);
  }

  /** Copies of the results, which fail if a check has. */
  guard(results: Tensor[]): Tensor[] {
    const passed = this.takeSince(0);
    return passed ? results.map((x) => x.context.device(x.device, () => where(passed, x, x))) : results;
  }
}
