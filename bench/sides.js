// Each library's side of a row that computes one tensor. A side is checked before it is timed.
import { createContext } from 'tensoryard';
import { blasStatus, machineCodeStatus } from 'tensoryard/plugins/blas';
import { assertClose, each, eachIn } from './measure.js';
import { jaxjs, tfjs } from './peers.js';

// A task is `{ inputs, expected, tolerance }`, and `compute` gets the inputs as the library's own tensors.

export const upload = (ctx, inputs, device) => inputs.map(({ values, shape }) => ctx.tensor(values, { shape, device }));

export const portableContext = (options) => createContext({ ...options, blas: false });

/** Undefined on a machine with neither machine code nor a native BLAS. */
export async function nativeContext() {
  const { native, reason } = blasStatus();
  if (native || machineCodeStatus().instructions) return createContext();
  console.error(`Leaving out the native side. ${reason}`);
}

export async function ourSide(ctx, { inputs, expected, tolerance }, compute) {
  if (!ctx) return undefined;
  const tensors = upload(ctx, inputs);
  assertClose(await ctx.tidy(() => compute(...tensors).data()), expected, tolerance);
  return eachIn(ctx, () => compute(...tensors));
}

/** Gives the side, and the task with TF.js's result as what the other sides must match. */
export async function tfjsSide(inputs, tolerance, compute) {
  const tf = await tfjs('wasm');
  const tensors = inputs.map(({ values, shape }) => tf.tensor(values, shape));
  const run = () => tf.tidy(() => compute(tf, ...tensors));
  return [each(() => run().dispose()), { inputs, expected: run().dataSync(), tolerance }];
}

export async function jaxSide({ inputs, expected, tolerance }, compute) {
  const jax = await jaxjs();
  const arrays = inputs.map(({ values, shape }) => jax.numpy.array(values, { shape }));
  const compiled = jax.jit((...args) => compute(jax, ...args));
  const run = () => compiled(...arrays.map(({ ref }) => ref));
  assertClose(await run().data(), expected, tolerance);
  return each(async () => (await run().blockUntilReady()).dispose());
}
