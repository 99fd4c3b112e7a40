// A context with the devices that the command line names.
import { createContext } from 'tensoryard';

async function clusterComponents(ctx, addresses) {
  const { connectCluster } = await import('tensoryard/devices/remote');
  await connectCluster(ctx, { worker: addresses });
  return ctx.listDevices().filter(({ name, type }) => name.startsWith('/job:worker/') && type === 'CPU');
}

/** `GPU:n` takes the nth card, and they share when there are too few. With only software adapters, each takes the default. */
async function addGpus(ctx, indices) {
  const { webgpuDevice, webgpuStatus } = await import('tensoryard/devices/webgpu');
  const cards = (await webgpuStatus()).adapters.filter(({ software, hiddenBy }) => !software && hiddenBy === undefined);
  for (const index of new Set(indices))
    await ctx.register(webgpuDevice({ name: `GPU:${index}`, adapter: cards[index % cards.length]?.index }));
}

/** Gives the context, and the devices that are to share each batch. */
export async function openDevices({ devices, cluster }) {
  const [cpus, gpus] = ['CPU', 'GPU'].map((wanted) =>
    devices.filter(({ type }) => type === wanted).map(({ index }) => index),
  );
  const ctx = await createContext({ cpus: Math.max(0, ...cpus) + 1 });
  if (gpus.length > 0) await addGpus(ctx, gpus);
  const components = devices.map(({ type, index }) => `${type}:${index}`);
  if (cluster) components.push(...(await clusterComponents(ctx, cluster)).map(({ name }) => name));
  return { ctx, components };
}
