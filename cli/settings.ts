// What the settings file and `--plugin` ask for. Nothing is ever found by scanning.
import { existsSync } from 'node:fs';
import { dirname, resolve } from 'node:path';
import { fileURLToPath } from 'node:url';
import { isDeepStrictEqual } from 'node:util';
import {
  API_VERSION,
  checkOptions,
  checkValue,
  invalid,
  MODULE_REF,
  option,
  show,
  StatusError,
  statusOf,
  type ContextOptions,
  type Device,
  type ModuleRef,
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

export const isPlugin = (value: unknown): value is Plugin =>
  option.object.accepts(value) && 'setup' in (value as object);

/** A plugin from a plugin, or from a factory of a plugin or a device. */
async function asPlugin(label: string, given: unknown, options: unknown): Promise<Plugin> {
  if (isPlugin(given)) {
    if (options === undefined) return given;
    throw invalid(
      `${label} is a finished plugin, so it takes no options. Leave them out, or export a function of them.`,
    );
  }
  if (typeof given !== 'function') {
    throw invalid(`${label} is ${show(given)}. Give a plugin, or a function that makes a plugin or a device.`);
  }
  const make = async (): Promise<unknown> => await (given as (options: unknown) => unknown)(options ?? {});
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

/** `acme`, or with options `acme={"lanes":4}`. */
function parsePluginFlag(text: string): ModuleRef {
  const at = text.indexOf('={');
  if (at < 0) return { module: text };
  try {
    return { module: text.slice(0, at), options: JSON.parse(text.slice(at + 1)) };
  } catch (error) {
    throw invalid(
      `--plugin ${show(text)}: ${statusOf(error).message}. Give the options as JSON, as in acme='{"lanes":4}'.`,
    );
  }
}

const isModuleRef = (item: unknown): item is ModuleRef =>
  option.object.accepts(item) && !isPlugin(item) && 'module' in (item as object);

async function exportOf({ module, export: name = 'default' }: ModuleRef, folder: string | undefined): Promise<unknown> {
  const specifier = String(module).startsWith('file:') ? fileURLToPath(module) : String(module);
  const found = (await importModule(locate(specifier, folder)))[name];
  if (found === undefined) throw invalid(`${specifier} has no ${name} export. Export a plugin.`);
  return found;
}

export async function loadSettings(flags: SettingsFlags): Promise<Settings & { readonly file?: string }> {
  const named = flags.config ?? (existsSync(CONFIG_FILE) && CONFIG_FILE);
  const file = named === false ? undefined : resolve(named);
  const { plugins: listed = [], check = {}, ...context } = file === undefined ? {} : await readConfig(file);
  const plugins: Plugin[] = [];
  // A module that is named twice, by whatever path, gives the same export, and is used once for each set of options.
  const seen: { given: unknown; options: unknown }[] = [];
  const add = async (item: unknown, label: string, folder?: string): Promise<void> => {
    const ref = typeof item === 'string' ? { module: item } : isModuleRef(item) ? item : undefined;
    if (ref) checkOptions(label, ref, MODULE_REF);
    const entry = { given: ref ? await exportOf(ref, folder) : item, options: ref?.options };
    if (seen.some(({ given, options }) => given === entry.given && isDeepStrictEqual(options, entry.options))) return;
    // Plugins need names of their own, and one that is made of a device's factory is named by this.
    const uses = seen.filter(({ given }) => given === entry.given).length;
    seen.push(entry);
    const name = (ref ? String(ref.module) : label) + (uses > 0 ? ` (${uses + 1})` : '');
    plugins.push(await asPlugin(name, entry.given, entry.options));
  };
  for (const [i, item] of (listed as unknown[]).entries()) await add(item, `plugins[${i}] of ${file}`, dirname(file!));
  for (const text of flags.plugin ?? []) await add(parsePluginFlag(text), '--plugin');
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
