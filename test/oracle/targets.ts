// Makes a test of each op's recorded cases on each of some devices.
import { createContext, type Context, type ContextOptions } from 'tensoryard';
import { afterAll, beforeAll, describe, expect, test } from 'vitest';
import { faultsOfOp, RECORDED_OPS, type Target } from './faults.js';

export function testRecordedOps(
  targets: Record<string, (ctx: Context) => Promise<Target>>,
  options?: ContextOptions,
): void {
  describe.each(Object.keys(targets))('on %s', (kind) => {
    let ctx: Context;
    let target: Target;
    beforeAll(async () => {
      ctx = await createContext({ cpus: 2, blas: false, ...options });
      target = await targets[kind](ctx);
    });
    afterAll(() => ctx.close());

    test.each(RECORDED_OPS)('%s', async (op) => {
      expect(await faultsOfOp(ctx, target, op)).toEqual([]);
    });
  });
}
