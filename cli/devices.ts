// `tensoryard devices`: lists what a context with the user's plugins has, and the adapters that it could add.
import { webgpuStatus, type WebgpuStatus } from '../devices/webgpu/index.js';
import { createContext, shortName, type DeviceInfo } from '../index.js';
import { blasStatus, type BlasStatus } from '../plugins/blas/index.js';
import { print, table } from './output.js';
import { withSettings, type Settings, type SettingsFlags } from './settings.js';

export type DevicesFlags = SettingsFlags & { readonly adapters?: boolean };

/** A CPU device says what runs its matrix products. */
type Listing = DeviceInfo & { readonly blas?: BlasStatus };

async function devicesOf({ context }: Settings): Promise<Listing[]> {
  await using ctx = await createContext(context);
  const { blas: setting = 'auto' } = context;
  const blas: BlasStatus =
    setting === false
      ? { native: false, reason: "The settings have blas: false. Give 'auto' to use a native BLAS." }
      : blasStatus(setting === 'auto' ? {} : setting);
  return ctx.listDevices().map((device) => (device.type === 'CPU' ? { ...device, blas } : device));
}

function describeBlas(blas: BlasStatus): string {
  const subject = 'Matrix products and convolutions on CPU devices';
  if (blas.native) return `${subject}: native, by ${blas.path}${blas.build ? ` (${blas.build})` : ''}`;
  return `${subject}: portable WebAssembly. A native BLAS is two to three times as fast.\n${blas.reason}`;
}

function describeDevices(devices: readonly DeviceInfo[]): string {
  const rows = [
    ['DEVICE', 'KIND', 'STATE', 'FULL NAME'],
    ...devices.map(({ name, kind, state }) => [shortName(name), kind, state, name]),
  ];
  return table(rows);
}

function describeAdapters({ adapters, reason }: WebgpuStatus): string {
  if (adapters.length === 0) return `WebGPU adapters: none.\n${reason}`;
  const rows = adapters.map(({ index, name, backend, software, maxTensorBytes }) => [
    String(index),
    name,
    backend,
    software ? 'software' : 'hardware',
    `${Math.round(maxTensorBytes / 2 ** 20)} MiB`,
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

export async function listDevices(flags: DevicesFlags): Promise<void> {
  if (flags.adapters) return void (await print(flags.json, webgpuStatus, describeAdapters));
  // Another process looks for them meanwhile.
  const status = flags.json ? undefined : webgpuStatus();
  await print(
    flags.json,
    () => withSettings(flags, devicesOf),
    (devices) => `${describeDevices(devices)}\n\n${describeBlas(devices.find(({ blas }) => blas)!.blas!)}`,
  );
  if (status) console.log(`\n${describeAdapters(await status)}`);
}
