// A device that is closed while others copy from it.
import { expect, test } from 'vitest';
import { open } from '../support/core.js';
import { addGpus } from './devices.js';
import { ON_STAND_IN, standIn } from './support.js';

test.runIf(ON_STAND_IN)('the source of a copy frees its memory when it is unregistered at once', async () => {
  const left = await standIn.growthOf(['deviceBytes', 'pinnedBytes', 'streams'], async () => {
    const ctx = await open({ blas: false });
    const [source, target] = await addGpus(ctx, [0, 1]);
    const x = ctx.tensor(new Float32Array(1 << 18).fill(2), { device: source });
    await x.data();
    const copies = Array.from({ length: 20 }, () => x.to(target));
    await ctx.unregister(source);
    for (const copy of copies) expect((await copy.data()).at(-1)).toBe(2);
    await ctx.close();
  });
  expect(left).toEqual({ deviceBytes: 0, pinnedBytes: 0, streams: 0 });
});
