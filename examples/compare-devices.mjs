// A device that runs each op on two others, and reports the ops on which they differ.
import { ALL_TYPES, formatSpec, isFloat, shortName, wrapDevice } from 'tensoryard';
import { isMain } from './is-main.mjs';

/**
 * The program goes on with the trusted device's results. So the suspect always gets good inputs, and the first
 * difference is its first wrong kernel, not drift from an earlier one.
 */
export default function comparingDevice({ name = 'COMPARE:0', trusted = 'CPU:0', suspect, tolerance = 1e-5 }) {
  const differences = [];
  const agree = (dtype, a, b) =>
    Object.is(a, b) || (isFloat(dtype) && Number.isFinite(a) && Math.abs(a - b) <= tolerance * (1 + Math.abs(a)));

  async function firstDifference(outputs, rivals) {
    for (const [output, { dtype }] of outputs.entries()) {
      const expected = await outputs[output].data();
      const actual = await rivals[output].data().catch((error) => error);
      if (actual instanceof Error) return `it failed: ${actual.message}`;
      const at = expected.findIndex((value, i) => !agree(dtype, value, actual[i]));
      if (at >= 0) return `element ${at} of output ${output} is ${actual[at]}, not ${expected[at]}`;
    }
    return undefined;
  }

  return wrapDevice({
    name,
    over: trusted,
    dtypes: ALL_TYPES,
    async execute(op, next, host) {
      const outputs = next(op);
      // A variable lives on the trusted device alone.
      if ([...op.inputs, ...outputs].some(({ dtype }) => dtype === 'resource')) return outputs;
      const rivals = host.execute(op.name, op.inputs, op.attrs, suspect);
      try {
        const difference = await firstDifference(outputs, rivals);
        const call = `${op.name}(${op.inputs.map(formatSpec).join(', ')})`;
        if (difference) differences.push({ op: op.name, message: `${call} on ${shortName(suspect)}: ${difference}` });
      } finally {
        for (const rival of rivals) rival.dispose();
      }
      return outputs;
    },
    methods: () => ({ differences: () => [...differences] }),
  });
}

if (isMain(import.meta)) {
  const { createContext, defineDevice } = await import('tensoryard');
  const { neg, sigmoid, sum } = await import('tensoryard/ops');
  const ctx = await createContext();
  const map = (f) => ({ dtypes: ['float32'], run: ({ inputs: [x] }) => [x.payload.map(f)] });
  await ctx.register(
    defineDevice({
      name: 'HASTY:0',
      copyIn: ({ data }) => data,
      copyOut: (payload) => payload,
      kernels: { Neg: map((x) => -x), Sigmoid: map((x) => 0.5 + x / (2 + 2 * Math.abs(x))) },
    }),
  );
  const comparer = await ctx.register(comparingDevice({ suspect: 'HASTY:0' }));
  ctx.device(comparer, () => sum(sigmoid(neg(ctx.tensor([0, 1, 2])))));
  await ctx.sync();
  console.log(`First difference: ${comparer.differences()[0].message}`);
  await ctx.close();
}
