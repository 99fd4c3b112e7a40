// Loads Dawn, and finds and opens its adapters.
/// <reference types="@webgpu/types" />
import { loadPeer, show, StatusError, statusOf } from '../../sdk/index.js';
import { uninterrupted } from '../worker/index.js';
import type { AdapterChoice, AdapterInfo, OpenAdapter } from './options.js';

export const NO_ADAPTER =
  'WebGPU finds no adapter. Install the driver of your GPU; on Linux that is a Vulkan driver and the Vulkan loader ' +
  "(libvulkan1). For a software adapter, install conda-forge's mesa-lavapipe and set VK_ICD_FILENAMES to its lvp_icd file.";

const DAWN_NEEDS =
  'On Linux, Dawn needs glibc 2.34 and GLIBCXX 3.4.30, as in Debian 12 or Ubuntu 22.04, and does not run on musl, as in Alpine.';

/** Using a device crashes the process once what `create` returned has been collected. */
function keepForever(instance: GPU): void {
  // A bundler would drop a list that is never read.
  Object.defineProperty(globalThis, Symbol('dawn'), { value: instance });
}

async function request(flags: string[], options?: GPURequestAdapterOptions): Promise<GPUAdapter | null> {
  const { create } = await loadPeer('webgpuDevice', 'webgpu@0.6', () => import('webgpu'), DAWN_NEEDS);
  const instance = uninterrupted(() => create(flags));
  keepForever(instance);
  return instance.requestAdapter(options);
}

type Named = Pick<AdapterInfo, 'index' | 'backend' | 'name' | 'hiddenBy'>;

/** Dawn has no call that lists adapters, but its error for an unknown name lists them. */
async function namesOfAdapters(): Promise<Named[]> {
  try {
    await request(['adapter=\u0001']);
    return [];
  } catch (error) {
    if (error instanceof StatusError) throw error;
    const listed = [...statusOf(error).message.matchAll(/backend: '(.*?)', name: '(.*)'/g)];
    const names = listed.map(([, backend, name]) => ({ backend, name })).filter(({ backend }) => backend !== 'null');
    return names.map((own, index) => {
      const first = names.findIndex(({ backend, name }) => backend === own.backend && name.includes(own.name));
      return first === index ? { index, ...own } : { index, ...own, hiddenBy: first };
    });
  }
}

const requestByName = ({ backend, name }: Named): Promise<GPUAdapter | null> =>
  request([`backend=${backend}`, `adapter=${name}`]);

export function describeAdapter({ info, limits }: GPUAdapter): OpenAdapter {
  const { vendor, description, isFallbackAdapter, architecture } = info;
  return {
    vendor,
    description,
    software:
      isFallbackAdapter || architecture === 'software' || /llvmpipe|swiftshader|basic render/i.test(description),
    // Kernels count elements in 32 bits.
    maxTensorBytes:
      Math.floor(Math.min(limits.maxStorageBufferBindingSize, limits.maxBufferSize, 2 ** 32 - 1) / 256) * 256,
  };
}

export async function listAdapters(): Promise<AdapterInfo[]> {
  const adapters: AdapterInfo[] = [];
  for (const named of await namesOfAdapters()) {
    const adapter = await requestByName(named);
    if (adapter) adapters.push({ ...named, ...describeAdapter(adapter) });
  }
  return adapters;
}

async function findAdapter(choice: AdapterChoice | undefined): Promise<GPUAdapter | null> {
  if (choice === undefined || choice === 'high-performance' || choice === 'low-power')
    return request([], { powerPreference: choice === 'low-power' ? 'low-power' : 'high-performance' });
  const names = await namesOfAdapters();
  if (names.length === 0) return null;
  const named =
    typeof choice === 'number'
      ? names[choice]
      : names.find(({ name }) => name.toLowerCase().includes(choice.toLowerCase()));
  if (!named) {
    const listed = names.map(({ index, name }) => `${index}: ${name}`).join('; ');
    throw new StatusError(
      'NOT_FOUND',
      `there is no adapter ${show(choice)}. Give the number or part of the name of one of these. ${listed}`,
    );
  }
  if (named.hiddenBy === undefined) return requestByName(named);
  throw new StatusError(
    'UNIMPLEMENTED',
    `Dawn picks adapters by name, and would take adapter ${named.hiddenBy} for ${show(choice)}. ` +
      'Have the driver show only the card that you want while the device opens: see "Identical cards" in docs/gpu.md.',
  );
}

const RAISED_LIMITS = [
  'maxBufferSize',
  'maxStorageBufferBindingSize',
  'maxStorageBuffersPerShaderStage',
  'maxComputeWorkgroupsPerDimension',
] as const;

/** A device with the adapter's own maxima for the limits that kernels meet, and with subgroups if it has them. */
export async function openAdapter(
  choice: AdapterChoice | undefined,
): Promise<{ adapter: GPUAdapter; device: GPUDevice }> {
  const adapter = await findAdapter(choice);
  if (!adapter) throw new StatusError('UNAVAILABLE', NO_ADAPTER);
  const requiredLimits = Object.fromEntries(RAISED_LIMITS.map((limit) => [limit, adapter.limits[limit]]));
  const requiredFeatures = (['subgroups'] as const).filter((feature) => adapter.features.has(feature));
  try {
    return { adapter, device: await adapter.requestDevice({ requiredLimits, requiredFeatures }) };
  } catch (cause) {
    const message = `${adapter.info.description} does not open: ${statusOf(cause).message} Check its driver, or choose another adapter.`;
    throw new StatusError('UNAVAILABLE', message, { cause });
  }
}

/** WebGPU's buffer usages, which Dawn leaves out of the global scope. */
export const Usage = { MAP_READ: 1, COPY_SRC: 4, COPY_DST: 8, UNIFORM: 64, STORAGE: 128 } as const;

const SCOPES = { 'out-of-memory': 'RESOURCE_EXHAUSTED', validation: 'INTERNAL', internal: 'INTERNAL' } as const;
const FILTERS = Object.keys(SCOPES) as GPUErrorFilter[];

/** Starts catching WebGPU's errors. The returned function stops that, and gives the error if there was one. */
export function catchErrors(device: GPUDevice): () => Promise<StatusError | undefined> {
  for (const filter of FILTERS.toReversed()) device.pushErrorScope(filter);
  return async () => {
    const errors = await Promise.all(FILTERS.map(() => device.popErrorScope()));
    const at = errors.findIndex(Boolean);
    return at < 0
      ? undefined
      : new StatusError(SCOPES[FILTERS[at]], `WebGPU ${FILTERS[at]} error: ${errors[at]!.message.trim()}`);
  };
}
