// `tensoryard check`: runs the conformance kit on a module's device.
import { existsSync } from 'node:fs';
import { join } from 'node:path';
import { pathToFileURL } from 'node:url';
import { processDevice, workerDevice } from '../devices/worker/index.js';
import { invalid, show, type Device, type Eventually } from '../index.js';
import { checkDevice, formatReport, type CheckDeviceOptions } from '../testing/index.js';
import type { ModelFlags, ModelReport } from './check-model.js';
import { reportOfChild, reportToParent } from './check-process.js';
import { isChild } from './child.js';
import { importModule, locate, projectOf } from './modules.js';

import { EXIT_MISTAKE, print } from './output.js';
import { isPlugin, withSettings, type SettingsFlags } from './settings.js';

export interface CheckFlags extends SettingsFlags, ModelFlags {
  readonly export?: string;
  readonly options?: unknown;
  readonly worker?: boolean;
  readonly process?: boolean;
  readonly only?: readonly string[];
  readonly skip?: readonly string[];

  readonly verbose?: boolean;
}

type Factory = (options: unknown) => Eventually<Device>;

/** Of a project that `tensoryard new` wrote it takes the source, which needs no build. */
function moduleOf(specifier: string): string {
  const project = projectOf(specifier);
  const source = project && join(project, 'src', 'device.ts');
  return source && existsSync(source) ? pathToFileURL(source).href : locate(specifier);
}

/** A package from `tensoryard new` has its plugin as the default export, and its device as `createDevice`. */
async function exportIn({ default: first, createDevice }: Record<string, unknown>, options: unknown): Promise<string> {
  if (typeof createDevice !== 'function' || first === createDevice) return 'default';
  if (typeof first !== 'function') return 'createDevice';
  try {
    const made = await (first as Factory)(options);
    if (isPlugin(made)) return 'createDevice';
    await made.dispose?.();
  } catch {
    // The kit will meet the same failure, and report it.
  }
  return 'default';
}

async function factoryIn(specifier: string, flags: CheckFlags): Promise<() => Eventually<Device>> {
  const module = moduleOf(specifier);
  const exports = await importModule(module);
  const { options = {} } = flags;
  const name = flags.export ?? (await exportIn(exports, options));
  const factory = exports[name];
  if (typeof factory !== 'function') {
    const functions = Object.keys(exports).filter((key) => typeof exports[key] === 'function');
    throw invalid(
      `The ${name} export of ${specifier} is ${factory === undefined ? 'missing' : show(factory)}. ` +
        'Export a function that makes a new device each time, as in: export default () => defineDevice({ ... })' +
        (functions.length > 0 ? `, or choose one of ${functions.join(', ')} with --export.` : '.'),
    );
  }
  if (flags.process) return () => processDevice({ module, export: name, options });
  if (!flags.worker) return () => (factory as Factory)(options);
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

async function checkWithModel(specifier: string, flags: CheckFlags): Promise<void> {
  const { checkModel, formatModelReport } = await import('./check-model.js');
  const work = async (): Promise<ModelReport> => {
    const report = await withSettings(flags, async (settings) =>
      checkModel(await factoryIn(specifier, flags), flags, settings),
    );
    if (report.difference) process.exitCode = 1;
    return report;
  };
  await print(flags.json, work, formatModelReport);
}

export async function check(specifier: string, flags: CheckFlags): Promise<void> {
  if (flags.model !== undefined) return checkWithModel(specifier, flags);
  if (flags.input) throw invalid('--input feeds a model. Name one with --model.');
  if (isChild) {
    return reportToParent((onCheckFor) =>
      withSettings(flags, async ({ context, check: settings }) => {
        const timeoutMs = flags.timeout ?? settings.timeoutMs ?? 10_000;
        return checkDevice(await factoryIn(specifier, flags), {
          ...settings,
          context,
          only: flags.only ?? settings.only,
          skip: withSkips(settings.skip, flags.skip),
          tolerance: flags.tolerance ?? settings.tolerance,
          timeoutMs,
          onCheck: onCheckFor(timeoutMs),
        });
      }),
    );
  }
  const report = await reportOfChild(specifier, flags.json === true);
  if (report)
    console.log(flags.json ? JSON.stringify(report, null, 2) : formatReport(report, { verbose: flags.verbose }));
  process.exitCode = !report ? EXIT_MISTAKE : report.failures.length > 0 ? 1 : 0;
}
