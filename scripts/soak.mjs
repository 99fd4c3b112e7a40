// `npm run soak`: the randomised and long-running tests, at many times their usual size and with a new seed.
import { spawnSync } from 'node:child_process';
import { randomInt } from 'node:crypto';
import { readdirSync, readFileSync } from 'node:fs';
import { join } from 'node:path';
import { parseArgs } from 'node:util';

const USAGE = 'Usage: npm run soak -- [--seed N] [--scale N (default 10)] [part of a test path ...]';

function readOptions() {
  try {
    const options = { seed: { type: 'string' }, scale: { type: 'string', default: '10' } };
    const { values, positionals: filters } = parseArgs({ options, allowPositionals: true });
    const { seed = String(randomInt(2 ** 30)), scale } = values;
    if (!/^\d{1,10}$/.test(seed)) throw new Error(`--seed is '${seed}'. Give a whole number.`);
    if (!/^\d{1,4}$/.test(scale) || scale < 2) throw new Error(`--scale is '${scale}'. Give a number from 2 to 9999.`);
    return { seed, scale, filters };
  } catch (error) {
    console.error(`${error.message}\n${USAGE}`);
    process.exit(2);
  }
}

const { seed, scale, filters } = readOptions();
// A test file takes part by using these settings. Each test has a time limit, which grows with the scale.
const files = readdirSync('test', { recursive: true })
  .map((path) => join('test', path))
  .filter((path) => path.endsWith('.test.ts') && readFileSync(path, 'utf8').includes('support/soak.js'))
  .filter((path) => filters.length === 0 || filters.some((filter) => path.includes(filter)));
if (files.length === 0) {
  console.error(`No soak test has ${filters.join(' or ')} in its path.\n${USAGE}`);
  process.exit(2);
}
const repeat = `To repeat this run: npm run soak -- --seed ${seed} --scale ${scale} ${filters.join(' ')}`.trim();
console.log(repeat);
const env = { ...process.env, TENSORYARD_SEED: seed, TENSORYARD_SOAK: scale };
const { status } = spawnSync(process.execPath, ['node_modules/vitest/vitest.mjs', 'run', ...files], {
  env,
  stdio: 'inherit',
});
if (status !== 0) console.error(repeat);
process.exitCode = status ?? 1;
