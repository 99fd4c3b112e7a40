// A context with the devices that the command line names.
import { createContext } from 'tensoryard';

async function clusterComponents(ctx, addresses) {
  const { connectCluster } = await import('tensoryard/devices/remote');
  await connectCluster(ctx, { worker: addresses });
  return ctx.listDevices().filter(({ name, type }) => name.startsWith('/job:worker/') && type === 'CPU');
}

/** A way to open the nth card, by CUDA or else by WebGPU. Devices share when there are too few. */
async function gpuOpener(kind) {
  const { cudaDevice, cudaStatus } = await import('tensoryard/devices/cuda');
  const { devices } = kind === 'webgpu' ? { devices: [] } : await cudaStatus();
  if (devices.length > 0 || kind === 'cuda')
    return (n) => cudaDevice({ name: `GPU:${n}`, index: devices[n % devices.length]?.index });
  const { webgpuDevice, webgpuStatus } = await import('tensoryard/devices/webgpu');
  // With only software adapters, each takes the default.
  const cards = (await webgpuStatus()).adapters.filter(({ software, hiddenBy }) => !software && hiddenBy === undefined);
  return (n) => webgpuDevice({ name: `GPU:${n}`, adapter: cards[n % cards.length]?.index });
}

/** Gives the context, and the devices that are to share each batch. */
export async function openDevices({ devices, gpu, cluster }) {
  const [cpus, gpus] = ['CPU', 'GPU'].map((wanted) =>
    devices.filter(({ type }) => type === wanted).map(({ index }) => index),
  );
  const ctx = await createContext({ cpus: Math.max(0, ...cpus) + 1 });
  const openGpu = gpus.length > 0 && (await gpuOpener(gpu));
  for (const index of new Set(gpus)) await ctx.register(openGpu(index));
  const components = devices.map(({ type, index }) => `${type}:${index}`);
  if (cluster) components.push(...(await clusterComponents(ctx, cluster)).map(({ name }) => name));
  return { ctx, components };
}
