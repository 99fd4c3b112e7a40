// WebGPU without a card: a product beside other libraries, and the host's cost of a dispatch.
import { fileURLToPath } from 'node:url';
import { webgpuDevice, webgpuStatus } from 'tensoryard/devices/webgpu';
import { add, matMul, transpose } from 'tensoryard/ops';
import { assertClose, atMost, each, measure, sample, summary } from '../measure.js';
import { webgpuPeer } from '../outside.js';
import { portableContext, upload } from '../sides.js';

const N = 512;

/** A product and its way back to the host. Every library asks WebGPU for its high-performance adapter. */
export async function gpu() {
  const { reason } = await webgpuStatus();
  if (reason) {
    console.error(`Leaving out row gpu. ${reason}`);
    return { work: 'Not measured: there is no WebGPU adapter', figures: {}, targets: [] };
  }
  const ctx = await portableContext();
  const inputs = [sample([N, N], 1), sample([N, N], 2)];
  const task = { inputs, expected: await matMul(...upload(ctx, inputs)).data(), tolerance: 1e-3 };
  const device = await ctx.register(webgpuDevice());
  const [a, b] = upload(ctx, inputs, device);
  const multiply = () => ctx.tidy(() => matMul(a, b).data());
  assertClose(await multiply(), task.expected, task.tolerance);

  const peers = { 'jax-js': await webgpuPeer('jax-js', task), 'tfjs-webgpu': await webgpuPeer('tfjs-webgpu', task) };
  const figures = await measure({ WebGPU: each(multiply), ...peers }, { rounds: 11, turnMs: 150, pauseMs: 10 });
  const { description, software } = await device.adapter();
  return {
    work: `${N} cubed and read back, on ${description}${software ? ', a software adapter' : ''}`,
    figures,
    flops: 2 * N ** 3,
    targets: Object.keys(peers).map((peer) => atMost(figures, 'WebGPU', 1, peer)),
  };
}

const DISPATCHES = 500;
const LIMIT_MS = 0.01;

/** What the host spends on a dispatch. Nothing is computed, so there is no result to check. */
export async function nullBackend() {
  const ctx = await portableContext();
  const execArgv = ['--require', fileURLToPath(new URL('../programs/null-backend.cjs', import.meta.url))];
  const device = await ctx.register(webgpuDevice({ tiling: 'workgroup', execArgv }));
  const [x] = upload(ctx, [sample([2, 2], 1)], device);
  const chain = ctx.fn((y) => {
    for (let i = 0; i < DISPATCHES / 2; i++) y = matMul(transpose(y), x);
    return y;
  });
  const perDispatch = (dispatches, compute) => async (repeats) => {
    const [calls, start] = [Math.ceil(repeats / dispatches), performance.now()];
    for (let i = 0; i < calls; i++) compute().dispose();
    await ctx.sync();
    return { ms: ((performance.now() - start) * repeats) / (calls * dispatches) };
  };
  const figures = await measure({
    compiled: perDispatch(DISPATCHES, () => chain(x)),
    eager: perDispatch(1, () => add(x, x)),
  });
  figures.allowance = summary([LIMIT_MS], 'ms');
  return { figures, targets: [atMost(figures, 'compiled', 1, 'allowance')] };
}
