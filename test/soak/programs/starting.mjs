// Closes so many contexts, each at another moment between the start of its threads and their first result.
import { setTimeout as sleep } from 'node:timers/promises';
import { createContext } from 'tensoryard';
import { exp, ones } from 'tensoryard/ops';

async function closeAfter(wait) {
  const ctx = await createContext({ threads: 1 });
  const start = performance.now();
  await wait(exp(ones(ctx, [1000, 1000])));
  const ms = performance.now() - start;
  await ctx.close({ timeoutMs: 1 });
  return ms;
}

const count = Number(process.argv[2]);
await closeAfter((result) => result.ready());
const startMs = await closeAfter((result) => result.ready());
for (let i = 0; i < count; i++) await closeAfter(() => sleep((startMs * i) / count));
console.log('done');
