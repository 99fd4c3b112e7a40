// Terminates workers at moments around their first product that is large enough for a native BLAS.
import { once } from 'node:events';
import { setTimeout as sleep } from 'node:timers/promises';
import { isMainThread, parentPort, Worker } from 'node:worker_threads';

if (isMainThread) {
  const native = new Set();
  let terminated = 0;
  for (; terminated < 12; terminated++) {
    const worker = new Worker(new URL(import.meta.url));
    native.add((await once(worker, 'message'))[0]);
    await sleep(3 * terminated);
    await worker.terminate();
  }
  console.log(JSON.stringify({ terminated, native: [...native] }));
} else {
  const { createContext } = await import('tensoryard');
  const { matMul } = await import('tensoryard/ops');
  const { blasStatus } = await import('tensoryard/plugins/blas');
  const ctx = await createContext();
  const x = ctx.tensor(new Float32Array(300 * 300), { shape: [300, 300] });
  parentPort.postMessage(blasStatus().native);
  for (;;) ctx.tidy(() => matMul(x, x).dataSync());
}
