// Heavy dependencies are optional peers, which only the subpath that needs them loads.
import { isThenable } from '../async/future.js';
import { StatusError, statusOf } from '../status.js';

/**
 * What `load` gives, be it a module or a promise of one. A failure names the command that installs `packages`.
 * @param user The function that needs them, for the error.
 */
export function loadPeer<T>(user: string, packages: string, load: () => T): T {
  const refuse = (cause: unknown): never => {
    const isMissing = /^(ERR_)?MODULE_NOT_FOUND$/.test(String((cause as { code?: unknown } | undefined)?.code));
    const what = isMissing ? 'is not installed' : `cannot be loaded (${statusOf(cause).message.split('\n')[0]})`;
    const remedy = `Run: npm install ${packages} (and if the program is bundled, mark tensoryard as external)`;
    throw new StatusError('FAILED_PRECONDITION', `${user} needs a package that ${what}. ${remedy}`, { cause });
  };
  try {
    const loaded = load();
    return isThenable(loaded) ? (Promise.resolve(loaded).catch(refuse) as T) : loaded;
  } catch (cause) {
    return refuse(cause);
  }
}
