// Runs an op that wants four threads, and tells how much address space the context took before that.
import { readFileSync } from 'node:fs';
import { createContext } from 'tensoryard';
import { exp, sum, zeros } from 'tensoryard/ops';

let contextKib;
async function compute() {
  const ctx = await createContext({ threads: 4 });
  contextKib = Number(/VmSize:\s+(\d+)/.exec(readFileSync('/proc/self/status', 'utf8'))[1]);
  return sum(exp(zeros(ctx, [2e6]))).array();
}
const outcome = await compute().catch(({ code, message }) => `${code}: ${message}`);
console.log(JSON.stringify({ contextKib, outcome }));
