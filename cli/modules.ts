// Finds and imports the modules that users name, TypeScript included.
import { existsSync, readFileSync, statSync } from 'node:fs';
import { dirname, isAbsolute, join, resolve } from 'node:path';
import { fileURLToPath, pathToFileURL } from 'node:url';
import { resolve as resolveImport } from 'import-meta-resolve';
import { StatusError, statusOf } from '../index.js';

/** What `import` would find from a file in `folder`, which matters when the command is installed elsewhere. */
function findPackage(name: string, folder: string): string | undefined {
  try {
    return resolveImport(name, pathToFileURL(join(folder, 'index.js')).href);
  } catch {
    return undefined;
  }
}

function packageNameIn(folder: string): string | undefined {
  try {
    return (JSON.parse(readFileSync(join(folder, 'package.json'), 'utf8')) as { name?: string }).name;
  } catch {
    return undefined;
  }
}

/** The folder of the package that `specifier` is the path of, or of the working directory's if it is that one's name. */
export function projectOf(specifier: string): string | undefined {
  if (packageNameIn(resolve(specifier)) !== undefined) return resolve(specifier);
  return packageNameIn(process.cwd()) === specifier ? process.cwd() : undefined;
}

/** The URL of a file, given from `folder` as in a shell; failing that, of a package. */
export function locate(specifier: string, folder = process.cwd()): string {
  const path = resolve(folder, specifier);
  if (existsSync(path) && statSync(path).isFile()) return pathToFileURL(path).href;
  const found = isAbsolute(specifier) || specifier.startsWith('.') ? undefined : findPackage(specifier, folder);
  if (found !== undefined) return found;
  const name = packageNameIn(path);
  const entry = name === undefined ? undefined : findPackage(name, path);
  if (entry !== undefined) return entry;
  const what = existsSync(path) ? 'is a folder' : 'does not exist';
  const remedy = 'Give the path of a module, or the name of an installed package.';
  throw new StatusError('NOT_FOUND', `${path} ${what}. ${remedy}`);
}

export async function importModule(url: string): Promise<Record<string, unknown>> {
  const isTypeScript = /\.[cm]?ts$/.test(url);
  // Importing the project's own tsx registers a TypeScript loader.
  const loader = isTypeScript
    ? (findPackage('tsx', process.cwd()) ?? findPackage('tsx', dirname(fileURLToPath(url))))
    : undefined;
  try {
    if (loader) await import(loader);
    return (await import(url)) as Record<string, unknown>;
  } catch (cause) {
    let remedy = '';
    if (isTypeScript && !loader) remedy = ' To load TypeScript, run: npm install --save-dev tsx';
    // Node says neither the file nor the line of a syntax error in an import.
    else if (!isTypeScript && cause instanceof SyntaxError)
      remedy = '. A module must be JavaScript in UTF-8; node --check FILE shows the line.';
    else if (/\.(onnx|pb)$/.test(url)) remedy = '. To check a model, run: tensoryard check DEVICE_MODULE --model FILE';
    const message = `${url} cannot be loaded: ${statusOf(cause).message}${remedy}`;
    throw new StatusError('INVALID_ARGUMENT', message, { cause });
  }
}
