// The examples run, and print what they say.
import { expect, test } from 'vitest';
import { runNode } from './programs.js';

test('examples/tfjs-backend.mjs', async () => {
  const printed = (await runNode('examples/tfjs-backend.mjs')).join('\n');
  expect(printed).toMatch(/^Accuracy on new images: 100%/);
  expect(printed).toMatch(/\[LOG:0\] Conv2D.* on CPU:0/);
  expect(printed).toMatch(/mapped, 0 forwarded/);
});

test('examples/tfjs-device.mjs', async () => {
  expect(await runNode('examples/tfjs-device.mjs')).toEqual([
    'MatMul runs on TFJS:0, by kernel',
    'LogSoftmax runs on TFJS:0, by decomposition',
    'Tensor float32[] on PARALLEL:0 { CPU:0: 30, TFJS:0: 30, TFJS:1: 30 }',
  ]);
});
