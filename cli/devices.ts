// `tensoryard devices`: lists what a context with the user's plugins has.
import { createContext, shortName, type DeviceInfo } from '../index.js';
import { print } from './output.js';
import { withSettings, type Settings, type SettingsFlags } from './settings.js';

export type DevicesFlags = SettingsFlags;

async function devicesOf({ context }: Settings): Promise<DeviceInfo[]> {
  await using ctx = await createContext(context);
  return ctx.listDevices();
}

function table(devices: readonly DeviceInfo[]): string {
  const rows = [
    ['DEVICE', 'KIND', 'STATE', 'FULL NAME'],
    ...devices.map(({ name, kind, state }) => [shortName(name), kind, state, name]),
  ];
  const widths = rows[0].map((_, column) => Math.max(...rows.map((row) => row[column].length)));
  return rows
    .map((row) =>
      row
        .map((cell, column) => cell.padEnd(widths[column] + 2))
        .join('')
        .trimEnd(),
    )
    .join('\n');
}

export async function listDevices(flags: DevicesFlags): Promise<void> {
  await print(flags.json, () => withSettings(flags, devicesOf), table);
}
