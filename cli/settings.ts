// What the settings file and `--plugin` ask for. Nothing is ever found by scanning.
import { existsSync } from 'node:fs';
import { dirname, resolve } from 'node:path';
import {
  API_VERSION,
  checkValue,
  invalid,
  option,
  show,
  StatusError,
  statusOf,
  type ContextOptions,
  type Device,
  type Plugin,
} from '../index.js';
import type { CheckDeviceOptions } from '../testing/index.js';
import { importModule, locate } from './modules.js';

export const CONFIG_FILE = 'tensoryard.config.mjs';

export interface SettingsFlags {
  readonly plugin?: readonly string[];
  /** False after `--no-config`. */
  readonly config?: string | false;
  readonly json?: boolean;
}

export interface Settings {
  readonly context: ContextOptions;
  readonly check: CheckDeviceOptions;
}

const isPlugin = (value: unknown): value is Plugin => option.object.accepts(value) && 'setup' in (value as object);

/** A plugin from a plugin, or from a factory of a plugin or a device. */
async function asPlugin(label: string, given: unknown): Promise<Plugin> {
  if (isPlugin(given)) return given;
  if (typeof given !== 'function') {
    throw invalid(`${label} is ${show(given)}. Give a plugin, or a function that makes a plugin or a device.`);
  }
  const make = async (): Promise<unknown> => await (given as (options: object) => unknown)({});
  const first = await make().catch((cause: unknown) => {
    throw new StatusError(statusOf(cause).code, `${label} failed: ${statusOf(cause).message}`, { cause });
  });
  if (isPlugin(first)) return first;
  // A device belongs to one context, so each later one gets a new device.
  const unused = [first];
  const setup: Plugin['setup'] = (host) => host.registerDevice((unused.pop() ?? make()) as Device);
  return { name: label, apiVersion: API_VERSION, setup };
}

async function readConfig(path: string): Promise<Record<string, unknown>> {
  const { default: config } = await importModule(locate(path));
  const rule = option.rule('an object such as { plugins: [] }', (value) => option.object.accepts(value));
  checkValue(path, 'its default export', config, rule);
  const { plugins = [], check = {} } = config as Record<string, unknown>;
  checkValue(path, 'plugins', plugins, option.array);
  checkValue(path, 'check', check, option.object);
  return config as Record<string, unknown>;
}

async function loadSettings(flags: SettingsFlags): Promise<Settings & { readonly file?: string }> {
  const named = flags.config ?? (existsSync(CONFIG_FILE) && CONFIG_FILE);
  const file = named === false ? undefined : resolve(named);
  const { plugins: listed = [], check = {}, ...context } = file === undefined ? {} : await readConfig(file);
  const plugins: Plugin[] = [];
  // A module that is named twice, by whatever path, gives the same export and is used once.
  const seen = new Set<unknown>();
  const add = async (item: unknown, label: string, folder?: string): Promise<void> => {
    const given = typeof item === 'string' ? (await importModule(locate(item, folder))).default : item;
    if (seen.has(given)) return;
    seen.add(given);
    if (typeof item === 'string' && given === undefined)
      throw invalid(`${item} has no default export. Export a plugin.`);
    plugins.push(await asPlugin(typeof item === 'string' ? item : label, given));
  };
  for (const [i, item] of (listed as unknown[]).entries()) await add(item, `plugins[${i}] of ${file}`, dirname(file!));
  for (const module of flags.plugin ?? []) await add(module, module);
  return { context: { ...context, plugins }, check: check as CheckDeviceOptions, file };
}

/** Runs a command's work with its settings. The SDK's message about a bad option does not know the file, so this adds it. */
export async function withSettings<T>(flags: SettingsFlags, work: (settings: Settings) => Promise<T>): Promise<T> {
  const settings = await loadSettings(flags);
  try {
    return await work(settings);
  } catch (cause) {
    if (settings.file === undefined || !(cause instanceof StatusError)) throw cause;
    throw new StatusError(cause.code, `${statusOf(cause).message} (Settings were read from ${settings.file}.)`, {
      cause,
    });
  }
}
