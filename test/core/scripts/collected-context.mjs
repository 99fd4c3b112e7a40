// A context is collected between the collection of its tensor and the turn in which that would be finalized.
import { setImmediate as turn, setTimeout as sleep } from 'node:timers/promises';
import { createContext } from 'tensoryard';

const held = { ctx: await createContext() };
held.tensor = held.ctx.tensor(1);
await turn();
await held.ctx.close();
await sleep(10);
held.tensor = undefined;
globalThis.gc();
held.ctx = undefined;
globalThis.gc();
await sleep(10);

const ctx = await createContext();
(() => void ctx.tensor(1))();
for (let tries = 0; tries < 50 && ctx.memory().tensors > 0; tries++) await sleep(10).then(() => globalThis.gc());
console.log(ctx.memory().tensors);
