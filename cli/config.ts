// tensoryard/config: the command's settings file, for programs.
import { fileURLToPath } from 'node:url';
import { checkValue, option, type ContextOptions } from '../index.js';
import { loadSettings } from './settings.js';

const isFile = (file: unknown): boolean =>
  file === undefined || (typeof file === 'string' && file !== '') || (file instanceof URL && file.protocol === 'file:');

/**
 * The options for `createContext` that a settings file gives, with its plugins loaded.
 * @param file It must exist. Default: `tensoryard.config.mjs` in the working directory, if there is one.
 */
export async function loadConfig(file?: string | URL): Promise<ContextOptions> {
  checkValue('loadConfig', 'the file', file, option.rule('a path or a file: URL', isFile));
  return (await loadSettings({ config: file instanceof URL ? fileURLToPath(file) : file })).context;
}
