// tfjsDevice computes what the reference kernels do, on both of TF.js's backends that run in Node.
import fc from 'fast-check';
import { createContext, formatSpec } from 'tensoryard';
import { loadTfjsDevice } from 'tensoryard/plugins/tfjs';
import { assertConforms, checkDevice } from 'tensoryard/testing';
import { describe, expect, test } from 'vitest';
import { CALLS } from '../cpu/kernels/calls.js';
import { Draw, type Call } from '../cpu/kernels/draw.js';
import { difference, referenceOf, runOn } from '../cpu/kernels/reference.js';
import { mismatch, RECORDED_CASES } from '../oracle/recorded.js';

describe.each(['cpu', 'wasm'])('on the %s backend', (backend) => {
  test('it passes the conformance kit', { timeout: 300_000 }, async () => {
    const report = await checkDevice(() => loadTfjsDevice({ backend }), { timeoutMs: 60_000 });
    assertConforms(report);
    expect(report.skips).toEqual([]);
    expect(Object.keys(report.coverage.native).length).toBeGreaterThan(70);
  });

  test("it matches TensorFlow's recorded results, and the reference kernels on random calls", async () => {
    await using ctx = await createContext({ threads: 1, blas: false });
    const device = await ctx.register(loadTfjsDevice({ backend }));
    const run = (call: Call) => ctx.device(device, () => runOn(ctx, call));
    for (const { id, op, inputs, attrs, outputs, ...tolerance } of RECORDED_CASES) {
      if (!outputs) continue;
      const got = await run({ name: op, inputs, attrs });
      outputs.forEach((want, i) => expect(mismatch(got[i], want, tolerance), id).toBeUndefined());
    }
    for (const [seed, name] of Object.keys(CALLS).entries()) {
      const property = fc.asyncProperty(fc.noBias(fc.gen()), async (generate) => {
        const call = { name, ...CALLS[name](new Draw(generate, false), name) };
        // What pooling makes of a NaN is left to the device.
        if (name.includes('Pool') && (call.inputs[0].data as Float32Array).some(Number.isNaN)) return;
        const label = `${name} ${call.inputs.map(formatSpec)} ${JSON.stringify(call.attrs)}`;
        const got = await run(call);
        referenceOf(call).forEach((want, i) => expect(difference(got[i].data, want), label).toBeUndefined());
      });
      await fc.assert(property, { seed, endOnFailure: true, numRuns: 8 });
    }
    expect(ctx.memory().tensors).toBe(0);
  });
});
