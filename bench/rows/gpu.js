// A product of 512 cubed and its way back to the host. Every library asks WebGPU for its high-performance adapter.
import { webgpuDevice, webgpuStatus } from 'tensoryard/devices/webgpu';
import { matMul } from 'tensoryard/ops';
import { assertClose, atMost, each, measure, sample } from '../measure.js';
import { webgpuPeer } from '../outside.js';
import { portableContext, upload } from '../sides.js';

const N = 512;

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
