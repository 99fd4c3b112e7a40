// A context with the devices that the command line names.
import { createContext } from 'tensoryard';

async function clusterComponents(ctx, addresses) {
  const { connectCluster } = await import('tensoryard/devices/remote');
  await connectCluster(ctx, { worker: addresses });
  return ctx.listDevices().filter(({ name, type }) => name.startsWith('/job:worker/') && type === 'CPU');
}

/** Gives the context, and the devices that are to share each batch. */
export async function openDevices({ devices, cluster }) {
  const cpuIndices = devices.filter(({ type }) => type === 'CPU').map(({ index }) => index);
  const ctx = await createContext({ cpus: Math.max(0, ...cpuIndices) + 1 });
  const components = devices.map(({ type, index }) => `${type}:${index}`);
  for (const name of new Set(components.filter((component) => component.startsWith('GPU')))) {
    const { webgpuDevice } = await import('tensoryard/devices/webgpu');
    await ctx.register(webgpuDevice({ name }));
  }
  if (cluster) components.push(...(await clusterComponents(ctx, cluster)).map(({ name }) => name));
  return { ctx, components };
}
