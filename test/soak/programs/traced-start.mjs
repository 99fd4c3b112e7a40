// Starts a thread with the Node options of this process, and lives long enough to pass on its warnings.
import { setTimeout as sleep } from 'node:timers/promises';
import { createContext } from 'tensoryard';
import { workerDevice } from 'tensoryard/devices/worker';

const ctx = await createContext();
const module = new URL('../../parallel/array-device.mjs', import.meta.url);
const device = await ctx.register(workerDevice({ module, execArgv: process.execArgv }));
await ctx.tensor(1, { device }).data();
await sleep(100);
