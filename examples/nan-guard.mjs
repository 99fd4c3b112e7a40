// A wrapper that fails the first op to make a NaN or an infinity, so that the error names the cause and not a symptom.
import { ALL_TYPES, formatSpec, isFloat, StatusError, wrapDevice } from 'tensoryard';
import { isMain } from './is-main.mjs';

/** It reads back every float result, so it is for debugging. */
export default function nanGuard({ name = 'GUARD:0', over = 'CPU:0', allowInfinity = false } = {}) {
  const isBad = allowInfinity ? Number.isNaN : (x) => !Number.isFinite(x);
  const floatsOf = (tensors) => Promise.all(tensors.map((tensor) => (isFloat(tensor.dtype) ? tensor.data() : [])));
  return wrapDevice({
    name,
    over,
    dtypes: ALL_TYPES,
    // While the promise is pending the program runs on; a rejection poisons the op's outputs.
    async execute(op, next) {
      const outputs = next(op);
      for (const [i, values] of (await floatsOf(outputs)).entries()) {
        const at = values.findIndex(isBad);
        // An op that only passes on what it was given is not the cause.
        if (at < 0 || (await floatsOf(op.inputs)).some((input) => input.some(isBad))) continue;
        const call = `${op.name}(${op.inputs.map(formatSpec).join(', ')})`;
        throw new StatusError('OUT_OF_RANGE', `${call} made ${values[at]} at element ${at} of output ${i}.`);
      }
      return outputs;
    },
  });
}

if (isMain(import.meta)) {
  const { createContext } = await import('tensoryard');
  const { log, mul, sub, sum } = await import('tensoryard/ops');
  const ctx = await createContext();
  const guard = await ctx.register(nanGuard());
  const loss = ctx.device(guard, () => sum(mul(log(sub(ctx.tensor([3, 2, 0.5]), 1)), 2)));
  await loss.data().catch((error) => console.log(`Caught: ${error.message}`));
  await ctx.close();
}
