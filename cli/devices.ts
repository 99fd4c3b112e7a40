// `tensoryard devices`: lists what a context with the user's plugins has, and the GPUs that it could add.
import { cudaStatus, type CudaStatus } from '../devices/cuda/index.js';
import { webgpuStatus, type WebgpuStatus } from '../devices/webgpu/index.js';
import { createContext, printable, shortName, type DeviceInfo } from '../index.js';
import { blasStatus, machineCodeStatus, type BlasStatus, type MachineCodeStatus } from '../plugins/blas/index.js';
import { print, table } from './output.js';
import { withSettings, type Settings, type SettingsFlags } from './settings.js';

export type DevicesFlags = SettingsFlags & { readonly adapters?: boolean; readonly cards?: boolean };

/** A CPU device says what runs its matrix products. */
type Listing = DeviceInfo & { readonly machineCode?: MachineCodeStatus; readonly blas?: BlasStatus };

async function devicesOf({ context }: Settings): Promise<Listing[]> {
  await using ctx = await createContext(context);
  const { blas: setting = 'auto' } = context;
  const options = setting === 'auto' ? {} : setting;
  const reason = "The settings have blas: false. Give 'auto' to use machine code or a native BLAS.";
  const products: Pick<Listing, 'machineCode' | 'blas'> = options
    ? { machineCode: machineCodeStatus(options), blas: blasStatus(options) }
    : { machineCode: { instructions: undefined, reason }, blas: { native: false, reason } };
  return ctx.listDevices().map((device) => (device.type === 'CPU' ? { ...device, ...products } : device));
}

function describeProducts(devices: readonly Listing[]): string {
  const { machineCode, blas } = devices.find(({ blas }) => blas) as Required<Listing>;
  const subject = 'Matrix products and convolutions on CPU devices';
  const library = blas.native
    ? [`native, by ${blas.path}${blas.build ? ` (${blas.build})` : ''}`, ...(blas.passedOver ?? [])].join('\n')
    : 'portable WebAssembly';
  if (machineCode.instructions) return `${subject}: ${machineCode.instructions} machine code. In float64: ${library}`;
  if (blas.native) return `${subject}: ${library}\n${machineCode.reason}`;
  const reasons = new Set([machineCode.reason, blas.reason]);
  return [`${subject}: ${library}. Native code is two to three times as fast.`, ...reasons].join('\n');
}

function describeProperties({ name, properties = {} }: DeviceInfo): string[] {
  const described = Object.entries(properties).flatMap(([key, value]) => {
    if (value === undefined) return [];
    return key === 'memoryBytes' && typeof value === 'number' ? `memory: ${formatBytes(value)}` : `${key}: ${value}`;
  });
  return described.length > 0 ? [printable(`${shortName(name)} has ${described.join(', ')}`)] : [];
}

const formatBytes = (bytes: number): string =>
  bytes < 2 ** 20 ? `${bytes} bytes` : `${Math.round(bytes / 2 ** 20)} MiB`;

function describeDevices(devices: readonly DeviceInfo[]): string {
  const rows = [
    ['DEVICE', 'KIND', 'STATE', 'FULL NAME'],
    ...devices.map(({ name, kind, state }) => [shortName(name), kind, state, name]),
  ];
  return [table(rows), devices.flatMap(describeProperties).join('\n')].filter(Boolean).join('\n\n');
}

function describeAdapters({ adapters, reason }: WebgpuStatus): string {
  if (adapters.length === 0) return `WebGPU adapters: none.\n${reason}`;
  const rows = adapters.map(({ index, name, backend, software, maxTensorBytes }) => [
    String(index),
    name,
    backend,
    software ? 'software' : 'hardware',
    formatBytes(maxTensorBytes),
  ]);
  const header = ['ADAPTER', 'NAME', 'BACKEND', 'KIND', 'LARGEST TENSOR'];
  const notes = adapters
    .filter(({ hiddenBy }) => hiddenBy !== undefined)
    .map(
      ({ index, hiddenBy }) =>
        `Dawn cannot tell adapter ${index} from ${hiddenBy}: see "Identical cards" in docs/gpu.md.`,
    );
  return ['WebGPU adapters, for webgpuDevice({ adapter }):', table([header, ...rows]), ...notes].join('\n');
}

function describeCards({ devices, reason }: CudaStatus): string {
  if (devices.length === 0) return `CUDA cards: none.\n${reason}`;
  const rows = devices.map(({ index, name, memoryBytes, computeCapability }) => [
    String(index),
    name,
    formatBytes(memoryBytes),
    computeCapability,
  ]);
  return `CUDA cards, for cudaDevice({ index }):\n${table([['CARD', 'NAME', 'MEMORY', 'CAPABILITY'], ...rows])}`;
}

export async function listDevices(flags: DevicesFlags): Promise<void> {
  if (flags.adapters) return print(flags.json, webgpuStatus, describeAdapters);
  if (flags.cards) return print(flags.json, cudaStatus, describeCards);
  // Child processes look for the GPUs while the devices are listed.
  const gpus = flags.json ? [] : [cudaStatus().then(describeCards), webgpuStatus().then(describeAdapters)];
  await print(
    flags.json,
    () => withSettings(flags, devicesOf),
    (devices) => `${describeDevices(devices)}\n\n${describeProducts(devices)}`,
  );
  for (const listing of gpus) console.log(`\n${await listing}`);
}
