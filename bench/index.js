// Runs each row in a process of its own, so that no row warms or spoils another's code.
import { fork } from 'node:child_process';
import { once } from 'node:events';
import { fileURLToPath } from 'node:url';
import { parseArgs } from 'node:util';
import { formatFigure, formatRate, rounded } from './format.js';
import { ROWS } from './rows.js';

const USAGE = `Usage: npm run bench -- [--json] [--python <a Python with TensorFlow>] [row ...]
Rows: ${Object.keys(ROWS).join(', ')}`;

async function runInChild(row, python) {
  const args = [row, ...(python === undefined ? [] : ['--python', python])];
  const child = fork(fileURLToPath(import.meta.url), args, {
    stdio: ['ignore', 2, 2, 'ipc'],
    execArgv: ['--expose-gc'],
  });
  let result;
  child.on('message', (message) => (result = message));
  const [code, signal] = await once(child, 'close');
  if (result) return { row, work: ROWS[row][0], ...result, targets: result.targets.filter(Boolean) };
  console.error(`Row ${row} ended with ${signal ?? `code ${code}`} and no result.`);
  process.exitCode = 1;
}

function print({ row, work, figures, flops, targets }) {
  console.log(`\n${row}: ${work}`);
  for (const [side, figure] of Object.entries(figures)) {
    const { value, spread } = formatFigure(figure);
    console.log(
      `  ${side.padEnd(24)}${value.padStart(10)}  ${(spread && `(${spread})`).padEnd(20)}${formatRate(flops, figure)}`.trimEnd(),
    );
  }
  for (const { ours, peer, ratio, limit, met } of targets) {
    console.log(
      `  ${met ? 'met   ' : 'MISSED'} ${ours} / ${peer} = ${rounded(ratio)}, target at most ${rounded(limit)}`,
    );
  }
}

function parseCommandLine() {
  try {
    const options = { json: { type: 'boolean' }, python: { type: 'string' }, help: { type: 'boolean' } };
    const { values, positionals } = parseArgs({ options, allowPositionals: true });
    const unknown = positionals.find((row) => !Object.hasOwn(ROWS, row));
    if (unknown) throw new Error(`There is no row '${unknown}'.`);
    return { ...values, rows: positionals.length > 0 ? positionals : Object.keys(ROWS) };
  } catch (error) {
    console.error(`${error.message}\n${USAGE}`);
    process.exit(2);
  }
}

// Otherwise TensorFlow may ask a cloud's metadata service where it is.
process.env.NO_GCE_CHECK ??= 'true';

const { json, python, help, rows } = parseCommandLine();
if (help) {
  console.log(USAGE);
} else if (process.send) {
  const [, file, name] = ROWS[rows[0]];
  const module = await import(`./rows/${file}.js`);
  process.send(await module[name]({ python }), () => process.exit());
} else {
  const { describeSetting } = await import('./setting.js');
  const setting = describeSetting(python);
  if (!json) console.log(`${setting}\nMedians, with the least and the greatest.`);
  const results = [];
  for (const row of rows) {
    const result = await runInChild(row, python);
    if (result) results.push(result);
    if (result && !json) print(result);
  }
  if (json) console.log(JSON.stringify({ setting, results }, null, 2));
}
