// Runs each row in a process of its own, so that no row warms or spoils another's code.
import { fork } from 'node:child_process';
import { once } from 'node:events';
import { availableParallelism, cpus } from 'node:os';
import { fileURLToPath } from 'node:url';
import { parseArgs } from 'node:util';

const ROWS = {
  dispatch: ['overhead', 'dispatch'],
  wrapped: ['overhead', 'wrapped'],
  'fan-out': ['overhead', 'fanOut'],
  'matmul-1': ['matmul', 'matmul1'],
  scaling: ['matmul', 'scaling'],
};
const USAGE = `Usage: npm run bench -- [--json] [row ...]\nRows: ${Object.keys(ROWS).join(', ')}`;

async function runInChild(row) {
  const child = fork(fileURLToPath(import.meta.url), [row], { stdio: ['ignore', 2, 2, 'ipc'] });
  let result;
  child.on('message', (message) => (result = message));
  const [code] = await once(child, 'exit');
  if (!result) throw new Error(`Row ${row} ended with code ${code} and no result.`);
  return { row, ...result };
}

function print({ row, times, flops, targets }) {
  console.log(`\n${row}`);
  for (const [side, { median, min, max }] of Object.entries(times)) {
    const [scale, unit] = median < 0.1 ? [1000, 'us'] : [1, 'ms'];
    const [middle, least, most] = [median, min, max].map((ms) => (ms * scale).toPrecision(3));
    const rate = flops ? `  ${(flops / median / 1e6).toFixed(1)} GFLOP/s` : '';
    console.log(`  ${side.padEnd(18)}${middle.padStart(7)} ${unit}  (${least} to ${most})${rate}`);
  }
  for (const { ours, peer, ratio, limit, met } of targets) {
    console.log(`  ${met ? 'met   ' : 'MISSED'} ${ours} / ${peer} = ${ratio.toFixed(2)}, target at most ${limit.toFixed(2)}`);
  }
}

function parseCommandLine() {
  try {
    const options = { json: { type: 'boolean' }, help: { type: 'boolean' } };
    const { values, positionals } = parseArgs({ options, allowPositionals: true });
    const unknown = positionals.find((row) => !Object.hasOwn(ROWS, row));
    if (unknown) throw new Error(`There is no row '${unknown}'.`);
    return { ...values, rows: positionals.length > 0 ? positionals : Object.keys(ROWS) };
  } catch (error) {
    console.error(`${error.message}\n${USAGE}`);
    process.exit(2);
  }
}

const { json, help, rows } = parseCommandLine();
if (help) {
  console.log(USAGE);
} else if (process.send) {
  const [file, name] = ROWS[rows[0]];
  const module = await import(`./rows/${file}.js`);
  process.send(await module[name](), () => process.exit());
} else {
  const machine = `${cpus()[0].model}, ${availableParallelism()} cores, Node ${process.version}`;
  if (!json) console.log(`${machine}. Medians, with the least and the greatest.`);
  const results = [];
  for (const row of rows) {
    results.push(await runInChild(row));
    if (!json) print(results.at(-1));
  }
  if (json) console.log(JSON.stringify({ machine, results }, null, 2));
}
