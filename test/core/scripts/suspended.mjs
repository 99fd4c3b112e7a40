// Waits under each kind of deadline until its standard input ends.
import { once } from 'node:events';
import { API_VERSION, createContext, defineDevice } from 'tensoryard';
import { workerDevice } from 'tensoryard/devices/worker';

const timeoutMs = 3000;
const flag = new Int32Array(new SharedArrayBuffer(4));
const resumed = once(process.stdin.resume(), 'end').then(() => (Atomics.store(flag, 0, 1), Atomics.notify(flag, 0)));
const promising = (name) => defineDevice({ name, copyIn: ({ data }) => resumed.then(() => data), copyOut: (x) => x });
const source = `export default ({ flag }) =>
  ({ name: 'THREAD:0', copyIn: ({ data }) => (Atomics.wait(flag, 0, 0), data), copyOut: (x) => x })`;

const ctx = await createContext({ timeoutMs });
await ctx.register(workerDevice({ module: `data:text/javascript,${encodeURIComponent(source)}`, options: { flag } }));
for (const name of ['PROMISE:0', 'LEAVING:0']) await ctx.register(promising(name));
const leaving = ctx.tensor(1, { device: 'LEAVING:0' }).ready();
const waits = {
  thread: ctx.tensor(1, { device: 'THREAD:0' }).ready(),
  promise: ctx.tensor(1, { device: 'PROMISE:0' }).ready(),
  setup: ctx.use({ name: 'slow', apiVersion: API_VERSION, setup: () => resumed }),
  unregister: Promise.all([leaving, ctx.unregister('LEAVING:0', { timeoutMs })]),
};
const outcomes = Object.entries(waits).map(([name, wait]) =>
  wait.then(
    () => `${name} ok`,
    ({ code }) => `${name} ${code}`,
  ),
);
setTimeout(() => console.log('waiting'), 150);
console.log((await Promise.all(outcomes)).join(', '));
