// The devices that `tensoryard run --device` names.
import { parallelDevice, type ParallelHandle } from '../devices/parallel/index.js';
import { invalid, shortName, show, type Context, type ContextOptions } from '../index.js';

const indexOf = (type: string, name: string): number | undefined => {
  const match = new RegExp(`^/?(?:device:)?${type}(?::(\\d+))?$`, 'i').exec(shortName(name));
  return match ? Number(match[1] ?? 0) : undefined;
};

export function deviceNames(lists: readonly string[] = []): string[] {
  const names = lists.flatMap((list) => list.split(',')).map((name) => name.trim());
  if (names.includes('')) throw invalid(`--device ${show(lists.join())} has an empty name. Give one such as CPU:0.`);
  return names;
}

/** The settings, with as many CPU devices as the names need. */
export function withCpus(options: ContextOptions, names: readonly string[]): ContextOptions {
  const needed = Math.max(0, ...names.map((name) => indexOf('CPU', name) ?? 0)) + 1;
  return needed > (options.cpus ?? 1) ? { ...options, cpus: needed } : options;
}

export type GpuKind = 'cuda' | 'webgpu';

/** `GPU:n` is CUDA card n, modulo the number of cards. Without any card, it is WebGPU's default adapter. */
async function openGpu(ctx: Context, index: number, kind: GpuKind | undefined): Promise<unknown> {
  const name = `GPU:${index}`;
  const { cudaDevice, cudaStatus } = await import('../devices/cuda/index.js');
  const cards = kind === 'webgpu' ? [] : (await cudaStatus()).devices;
  if (cards.length > 0 || kind === 'cuda')
    return ctx.register(cudaDevice({ name, index: cards[index % cards.length]?.index }));
  const { webgpuDevice } = await import('../devices/webgpu/index.js');
  return ctx.register(webgpuDevice({ name }));
}

/** Opens the GPUs that no plugin has provided. One name gives that device, and several a parallel device over them. */
export async function openDevices(
  ctx: Context,
  names: readonly string[],
  gpu: GpuKind | undefined,
): Promise<string | ParallelHandle | null> {
  const components: string[] = [];
  for (const name of names) {
    const index = indexOf('GPU', name);
    if (index !== undefined && !ctx.listDevices().some((device) => shortName(device.name) === `GPU:${index}`))
      await openGpu(ctx, index, gpu);
    components.push(resolve(ctx, name));
  }
  return components.length > 1
    ? ctx.register(parallelDevice({ name: 'SHARDS:0', components }))
    : (components[0] ?? null);
}

function resolve(ctx: Context, name: string): string {
  try {
    return ctx.device(name, () => ctx.currentDevice().name);
  } catch {
    const known = ctx.listDevices().map((device) => shortName(device.name));
    throw invalid(
      `--device: there is no device ${show(name)}. Give CPU:n, GPU:n or one of ${known.join(', ')}; --plugin adds others.`,
    );
  }
}
