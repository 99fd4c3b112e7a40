// Every recorded case: values, gradients and refusals, with no tensor left behind.
import { PRIMITIVE_OPS } from 'tensoryard';
import { HAS_BLAS } from '../blas/support.js';
import { referenceDevice } from '../ops/support.js';
import { plain } from './faults.js';
import { testRecordedOps } from './targets.js';

testRecordedOps({
  'the reference kernels': async (ctx) => plain(ctx, await ctx.register(referenceDevice('REFERENCE:0'))),
  'the primitives and decompositions': async (ctx) =>
    plain(ctx, await ctx.register(referenceDevice('PRIMITIVE:0', (op) => PRIMITIVE_OPS.includes(op)))),
  'a CPU device': async (ctx) => plain(ctx, ctx.listDevices()[1]),
});

if (HAS_BLAS)
  testRecordedOps(
    { 'a CPU device with a native BLAS': async (ctx) => plain(ctx, ctx.listDevices()[1]) },
    { blas: { everySize: true } },
  );
