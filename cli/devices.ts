// `tensoryard devices`: lists what a context with the user's plugins has.
import { createContext, shortName, type DeviceInfo } from '../index.js';
import { blasStatus, type BlasStatus } from '../plugins/blas/index.js';
import { print, table } from './output.js';
import { withSettings, type Settings, type SettingsFlags } from './settings.js';

export type DevicesFlags = SettingsFlags;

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

export async function listDevices(flags: DevicesFlags): Promise<void> {
  await print(
    flags.json,
    () => withSettings(flags, devicesOf),
    (devices) => `${describeDevices(devices)}\n\n${describeBlas(devices.find(({ blas }) => blas)!.blas!)}`,
  );
}
