// Uses the plugin beside it, which record/plugin.mjs describes, and prints the outcome as JSON.
import { createContext, StatusError } from 'tensoryard';
import { workerDevice } from 'tensoryard/devices/worker';
import { neg } from 'tensoryard/ops';
import plugin, { watched } from './plugin.mjs';

const ctx = await createContext({ plugins: [plugin] });
const on = (device) => ctx.tensor([1, 2], { device });
const negatedCube = (x) => neg(ctx.execute('AcmeCube', [x])[0]);

async function differentiate(f) {
  const [x, tape] = [on('ACME:0'), ctx.tape()];
  tape.watch(x);
  const y = tape.record(() => f(x));
  return { value: await y.array(), gradient: await tape.gradient(y, x).array() };
}

const module = new URL('plugin.mjs', import.meta.url);
const thread = await ctx.register(workerDevice({ module, export: 'createDevice', options: 'THREAD:0' }));
const error = await neg(on('FAULTY:0'))
  .data()
  .catch((error) => error);
const outcome = {
  eager: await differentiate(negatedCube),
  traced: await differentiate(ctx.fn(negatedCube)),
  wrapped: { value: await neg(on('WATCH:0')).array(), watched },
  threaded: await neg(on(thread)).array(),
  failure: { isStatusError: error instanceof StatusError, code: error.code },
};
await ctx.close();
console.log(JSON.stringify(outcome));
