// A call that is valid but for one random change is either refused cleanly, or gives the same on every path.
import fc from 'fast-check';
import {
  createContext,
  PRIMITIVE_OPS,
  sizeOf,
  StatusError,
  type Context,
  type HostTensor,
  type OpSample,
} from 'tensoryard';
import { afterAll, beforeAll, expect, test } from 'vitest';
import { mismatch } from '../oracle/recorded.js';
import { download, dtypesOf, recordsWhere, referenceDevice, upload } from './support.js';

let ctx: Context;
beforeAll(async () => {
  ctx = await createContext();
  await ctx.register(referenceDevice('REFERENCE:0'));
  await ctx.register(referenceDevice('PRIMITIVE:0', (op) => PRIMITIVE_OPS.includes(op)));
});
afterAll(() => ctx.close());

/** `x` in another shape, with its elements repeated or dropped to fit. */
function reshaped({ dtype, data }: HostTensor, shape: number[]): HostTensor {
  const elements = Array.from({ length: sizeOf(shape) }, (_, i) => data[i % data.length] ?? 0);
  return { dtype, shape, data: (data.constructor as any).from(elements) };
}

const small = fc.integer({ min: -2, max: 5 });

/** Changes of one input's shape, of one integer element, or of one integer attribute. */
function changesOf({ inputs, attrs = {} }: OpSample): fc.Arbitrary<OpSample> {
  const changedInputs = inputs.map((x, i) => {
    const forms = [
      fc.array(fc.nat(3), { maxLength: 4 }).map((shape) => reshaped(x, shape)),
      fc.tuple(fc.nat(), fc.nat(2)).map(([axis, length]) =>
        reshaped(
          x,
          x.shape.map((old, a) => (a === axis % x.shape.length ? length : old)),
        ),
      ),
    ];
    if (x.dtype === 'int32') {
      forms.push(
        fc.tuple(fc.nat(), small).map(([at, value]) => ({
          ...x,
          data: (x.data as Int32Array).map((old, j) => (j === at % x.data.length ? value : old)),
        })),
      );
    }
    return fc.oneof(...forms).map((changed) => ({ inputs: inputs.with(i, changed), attrs }));
  });
  const changedAttrs = Object.entries(attrs).flatMap(([name, old]) => {
    const value = Array.isArray(old)
      ? fc.tuple(fc.nat(old.length - 1), small).map(([at, entry]) => old.with(at, entry))
      : small;
    return Array.isArray(old) || Number.isInteger(old)
      ? [value.map((changed) => ({ inputs, attrs: { ...attrs, [name]: changed } }))]
      : [];
  });
  return fc.oneof(...changedInputs, ...changedAttrs);
}

/** The outputs and their gradients, or the code of the refusal. */
function outcome(device: string, name: string, { inputs, attrs }: OpSample): HostTensor[] | string {
  return ctx.tidy(() => {
    const [tensors, tape] = [inputs.map((x) => upload(ctx, x, device)), ctx.tape()];
    tape.watch(tensors);
    let outputs, values;
    try {
      outputs = tape.record(() => ctx.device(device, () => ctx.execute(name, tensors, attrs)));
      values = outputs.map(download);
    } catch (error) {
      if (error instanceof StatusError && ['INVALID_ARGUMENT', 'UNIMPLEMENTED'].includes(error.code)) return error.code;
      throw error;
    }
    return [
      ...values,
      ...tape.gradient(outputs, tensors).flatMap((gradient) => (gradient ? [download(gradient)] : [])),
    ];
  });
}

test.each(recordsWhere(({ inputs }) => inputs.length > 0))('%s', (name, record) => {
  const calls = fc.oneof(...record.samples!(dtypesOf(record)[0]).map(changesOf));
  const agreesEverywhere = fc.property(calls, (call) => {
    const want = outcome('REFERENCE:0', name, call);
    for (const device of ['CPU:0', 'PRIMITIVE:0']) {
      const got = outcome(device, name, call);
      if (typeof got === 'string' || typeof want === 'string') expect(got, device).toBe(want);
      else
        expect(
          got.map((x, i) => mismatch(x, want[i])),
          device,
        ).toEqual(want.map(() => undefined));
    }
  });
  fc.assert(agreesEverywhere, { seed: 1, numRuns: 60 });
});
