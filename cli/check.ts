// `tensoryard check`: runs the conformance kit on a module's device.
import { workerDevice } from '../devices/worker/index.js';
import { invalid, show, type Device, type Eventually } from '../index.js';
import { checkDevice, formatReport, type CheckDeviceOptions, type ConformanceReport } from '../testing/index.js';
import { importModule, locate } from './modules.js';
import { print } from './output.js';
import { withSettings, type Settings, type SettingsFlags } from './settings.js';

export interface CheckFlags extends SettingsFlags {
  readonly export?: string;
  readonly options?: unknown;
  readonly worker?: boolean;
  readonly only?: readonly string[];
  readonly skip?: readonly string[];
  readonly tolerance?: number;
  readonly timeout?: number;
  readonly verbose?: boolean;
}

async function factoryIn(specifier: string, flags: CheckFlags): Promise<() => Eventually<Device>> {
  const module = locate(specifier);
  const { export: name = 'default', options = {} } = flags;
  const exports = await importModule(module);
  const factory = exports[name];
  if (typeof factory !== 'function') {
    const functions = Object.keys(exports).filter((key) => typeof exports[key] === 'function');
    throw invalid(
      `The ${name} export of ${specifier} is ${factory === undefined ? 'missing' : show(factory)}. ` +
        'Export a function that makes a new device each time, as in: export default () => defineDevice({ ... })' +
        (functions.length > 0 ? `, or choose one of ${functions.join(', ')} with --export.` : '.'),
    );
  }
  if (!flags.worker) return () => (factory as (options: unknown) => Eventually<Device>)(options);
  return () => workerDevice({ module, export: name, options });
}

function withSkips(
  listed: CheckDeviceOptions['skip'] = [],
  patterns: readonly string[] = [],
): CheckDeviceOptions['skip'] {
  if (patterns.length === 0) return listed;
  if (Array.isArray(listed)) return [...(listed as string[]), ...patterns];
  return {
    ...(listed as Record<string, string>),
    ...Object.fromEntries(patterns.map((each) => [each, `--skip ${each}`])),
  };
}

export async function check(specifier: string, flags: CheckFlags): Promise<void> {
  const run = async ({ context, check: settings }: Settings): Promise<ConformanceReport> =>
    checkDevice(await factoryIn(specifier, flags), {
      ...settings,
      context,
      only: flags.only ?? settings.only,
      skip: withSkips(settings.skip, flags.skip),
      tolerance: flags.tolerance ?? settings.tolerance,
      timeoutMs: flags.timeout ?? settings.timeoutMs,
    });
  const format = (report: ConformanceReport): string => formatReport(report, { verbose: flags.verbose });
  const report = await print(flags.json, () => withSettings(flags, run), format);
  if (report && report.failures.length > 0) process.exitCode = 1;
}
