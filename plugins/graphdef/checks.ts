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
import { where } from '../../sdk/ops/index.js';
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

/** A copy of `result`, which fails if the check has. */
export function afterCheck(result: Tensor, passed: Tensor): Tensor {
  return result.context.device(result.device, () => where(passed, result, result));
}
