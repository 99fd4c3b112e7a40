// Runs busy.mjs in a worker of the program's own, beside a context on the main thread. A worker that waits is terminated.
import { Worker } from 'node:worker_threads';
import { createContext } from 'tensoryard';
import { matMul, mean, ones } from 'tensoryard/ops';

const ending = process.argv[2];
const ctx = await createContext();
const x = ones(ctx, [256, 256]);
const before = mean(matMul(x, x));

const worker = new Worker(new URL('busy.mjs', import.meta.url), { workerData: ending });
worker.on('message', console.log);
worker.on('error', ({ message }) => console.log(message));
if (ending === 'awaits' || ending === 'blocks') worker.once('message', () => void worker.terminate());
await new Promise((resolve) => worker.once('exit', resolve));
console.log(await before.array(), await mean(matMul(x, x)).array());
