// Heavy dependencies are optional peers, which only the subpath that needs them loads.
import { isAbsolute } from 'node:path';
import { isThenable } from './async/future.js';
import { StatusError, statusOf } from './status.js';

const IF_BUNDLED = 'if the program is bundled, mark tensoryard as external';

/** What the loaders of Linux, macOS and Windows say of a library that does not suit the system. */
const NATIVE_FAULT = /GLIBC|CXXABI|shared (object|library)|Error relocating|ELF|dlopen|Win32|native .*module/;

/**
 * What `load` gives, be it a module or a promise of one. If `packages` are missing, the error names the command that
 * installs them. If they are there and cannot load, it gives the cause.
 * @param user The function that needs them, for the error.
 * @param requirements A sentence on what their native code needs of the system, for when that code does not load.
 */
export function loadPeer<T>(user: string, packages: string, load: () => T, requirements?: string): T {
  const refuse = (cause: unknown): never => {
    throw new StatusError('FAILED_PRECONDITION', `${user} needs ${explain(packages, cause, requirements)}`, { cause });
  };
  try {
    const loaded = load();
    return isThenable(loaded) ? (Promise.resolve(loaded).catch(refuse) as T) : loaded;
  } catch (cause) {
    return refuse(cause);
  }
}

function explain(packages: string, cause: unknown, requirements: string | undefined): string {
  // An error of Node's loader is no `Error` in a test runner's realm.
  const { code, message = statusOf(cause).message } = Object(cause) as { code?: unknown; message?: unknown };
  const [reason] = String(message).split('\n');
  const names = packages.split(' ').map((name) => name.replace(/(?!^)@.*/, ''));
  const failed = `${names.join(' and ')}, which is installed but cannot be loaded: ${reason.replace(/\.$/, '')}.`;
  const system = `${process.platform}-${process.arch}`;
  const remedy = requirements ?? 'Use a system that it supports, or a version of it that supports this one.';

  const notInstalled = `a package that is not installed. Run: npm install ${packages} (and ${IF_BUNDLED})`;
  // A CommonJS bundle has no `import.meta.url` to look for it from.
  if (code === 'ERR_INVALID_ARG_VALUE' && reason.includes("'filename'")) return notInstalled;
  if (/^(ERR_)?MODULE_NOT_FOUND$/.test(String(code))) {
    const missing = /^Cannot find \w+ '(.*?)'/.exec(reason)?.[1];
    if (missing === undefined || names.some((name) => missing === name || missing.startsWith(`${name}/`)))
      return notInstalled;
    if (missing.endsWith('.node')) return `${failed} It has no native code for ${system} there. ${remedy}`;
    const part = isAbsolute(missing) || missing.startsWith('.') ? 'A file of it' : 'A package that it needs';
    return `${failed} ${part} is missing, so remove node_modules and reinstall, or ${IF_BUNDLED}.`;
  }
  if (code === 'ERR_DLOPEN_FAILED' || NATIVE_FAULT.test(reason))
    return `${failed} Its native code does not run on this system (${system}). ${remedy}`;
  return `${failed} Check that it supports Node ${process.versions.node}, and ${IF_BUNDLED}.`;
}
