// Code that threads load for themselves, since closures cannot cross threads.
import { createRequire } from 'node:module';
import { isAbsolute, resolve } from 'node:path';
import { pathToFileURL } from 'node:url';
import { isMainThread } from 'node:worker_threads';
import { option } from '../base/options.js';
import { invalid, show, StatusError, statusOf } from '../base/status.js';

export interface ModuleRef {
  /** A URL, a path from the working directory, or a package name. */
  readonly module: string | URL;
  /** Default: `default`. A function is taken as a factory, and called with `options`. */
  readonly export?: string;
  /** Reaches each thread by structured clone. */
  readonly options?: unknown;
}

/** A reference that means the same on every thread. */
export interface ResolvedModule extends ModuleRef {
  readonly module: string;
  /** For a package name: the URL that it is looked up from. */
  readonly from?: string;
}

export const MODULE_REF = {
  module: option.required(
    option.rule(
      'a URL, a path or a package name',
      (value) => value instanceof URL || (typeof value === 'string' && value !== ''),
    ),
  ),
  export: option.string,
  options: option.any,
};

export function resolveModule(ref: ModuleRef): ResolvedModule {
  try {
    return { ...locate(String(ref.module)), export: ref.export, options: structuredClone(ref.options) };
  } catch (error) {
    throw invalid(
      `The options for ${String(ref.module)} cannot be sent to a thread: ${statusOf(error).message} Give plain data.`,
    );
  }
}

function locate(specifier: string): Pick<ResolvedModule, 'module' | 'from'> {
  if (isAbsolute(specifier) || /^\.\.?[\\/]/.test(specifier)) return { module: pathToFileURL(specifier).href };
  return URL.canParse(specifier) ? { module: specifier } : { module: specifier, from: pathToFileURL('index.js').href };
}

/** What `import` would find from there. A package that is not there is looked for beside this one. */
async function findPackage(name: string, from: string): Promise<string> {
  const { resolve: resolveImport } = await import('import-meta-resolve');
  try {
    return resolveImport(name, from);
  } catch {
    return name;
  }
}

interface Tsx {
  register(): unknown;
  tsImport(specifier: string, parent: string): Promise<unknown>;
}

let tsxRegistered = false;

/** TypeScript is loaded by `tsx` if the project has it. Its `--import` form does not reach worker threads. */
async function importAny(module: string): Promise<unknown> {
  const api = /^file:.*\.[cm]?ts$/.test(module) ? (findTsx(module) ?? findTsx(resolve('index.js'))) : undefined;
  if (!api) return import(module);
  const tsx = (await import(api)) as Tsx;
  // The main thread is the program's, so its loader is left as it is.
  if (isMainThread) return tsx.tsImport(module, import.meta.url);
  if (!tsxRegistered) tsx.register();
  tsxRegistered = true;
  return import(module);
}

function findTsx(from: string): string | undefined {
  try {
    // Only the ES module build of its API can register a loader.
    return pathToFileURL(
      createRequire(from)
        .resolve('tsx/esm/api')
        .replace(/\.cjs$/, '.mjs'),
    ).href;
  } catch {
    return undefined;
  }
}

/** The export, or what its factory makes of the options. */
export async function loadModule({
  module,
  from,
  export: name = 'default',
  options,
}: ResolvedModule): Promise<unknown> {
  let exports: Record<string, unknown>;
  try {
    exports = (await importAny(from ? await findPackage(module, from) : module)) as Record<string, unknown>;
  } catch (cause) {
    const { code } = (cause ?? {}) as { code?: string };
    const remedy = code === 'ERR_UNKNOWN_FILE_EXTENSION' ? ' To load TypeScript, run: npm install --save-dev tsx' : '';
    const status = code === 'ERR_MODULE_NOT_FOUND' ? 'NOT_FOUND' : 'INVALID_ARGUMENT';
    throw new StatusError(status, `${module} cannot be loaded: ${statusOf(cause).message}${remedy}`, { cause });
  }
  const found = exports[name];
  if (found === undefined)
    throw invalid(`${module} has no export ${show(name)}. It has ${show(Object.keys(exports))}.`);
  return typeof found === 'function' ? await (found as (options: unknown) => unknown)(options) : found;
}
