// `npm test`: the quick tests or, given paths, every test under them, so that a slow file that is named is run.
import { spawnSync } from 'node:child_process';
import { parseCLI } from 'vitest/node';

const args = ['run', ...process.argv.slice(2)];
const { filter, options } = parseCLI(['vitest', ...args], { allowUnknownOptions: true });
// The parser has printed the help.
if (options.help) process.exit();
if (filter.length === 0 && !options.project) args.push('--project=quick-*');
const { status } = spawnSync(process.execPath, ['node_modules/vitest/vitest.mjs', ...args], { stdio: 'inherit' });
process.exitCode = status ?? 1;
