// Runs each row in a process of its own, so that no row warms or spoils another's code.
import { fork } from 'node:child_process';
import { once } from 'node:events';
import { writeFileSync } from 'node:fs';
import { fileURLToPath } from 'node:url';
import { promisify } from 'node:util';
import { formatFigure, formatRate, nameOf, rounded } from './format.js';
import { parseCommandLine, USAGE, UsageError } from './options.js';
import { ROWS } from './rows.js';

async function runInChild(options, onResult) {
  const child = fork(fileURLToPath(import.meta.url), [JSON.stringify(options)], {
    stdio: ['ignore', 2, 2, 'ipc'],
    execArgv: ['--expose-gc'],
  });
  const { row } = options;
  child.on('message', (result) =>
    onResult({ row, work: ROWS[row][0], ...result, targets: result.targets.filter(Boolean) }),
  );
  const [code, signal] = await once(child, 'close');
  if (code === 0) return;
  console.error(`Row ${row} ended with ${signal ?? `code ${code}`}.`);
  process.exitCode = 1;
}

async function runRow(options) {
  const [, file, name] = ROWS[options.row];
  const outcome = await (await import(`./rows/${file}.js`))[name](options);
  for await (const result of outcome[Symbol.asyncIterator] ? outcome : [outcome])
    await promisify(process.send).call(process, result);
  process.exit();
}

function describe(result) {
  const { work, figures, flops, targets, error } = result;
  if (error) return `\n${nameOf(result)}: FAILED\n${error.replace(/^/gm, '  ')}`;
  const sides = Object.entries(figures).map(([side, figure]) => {
    const { value, spread } = formatFigure(figure);
    return `  ${side.padEnd(24)}${value.padStart(10)}  ${(spread && `(${spread})`).padEnd(20)}${formatRate(flops, figure)}`.trimEnd();
  });
  const verdicts = targets.map(
    ({ ours, peer, ratio, limit, met }) =>
      `  ${met ? 'met   ' : 'MISSED'} ${ours} / ${peer} = ${rounded(ratio)}, target at most ${rounded(limit)}`,
  );
  return [`\n${nameOf(result)}: ${work}`, ...sides, ...verdicts].join('\n');
}

async function runRows({ rows, json, save, help, ...options }) {
  if (help) return console.log(USAGE);
  const { describeSetting } = await import('./setting.js');
  const run = {
    setting: describeSetting(
      options.python,
      rows.map(({ row }) => row),
    ),
    trial: options.small ?? options['stand-in'],
    results: [],
  };
  const print = json ? console.error : console.log;
  const record = () => save !== undefined && writeFileSync(save, `${JSON.stringify(run, null, 2)}\n`);
  record();
  print(`${run.setting}\nMedians, with the least and the greatest.`);
  for (const row of rows) {
    await runInChild({ ...options, ...row }, (result) => {
      run.results.push(result);
      if (result.error) process.exitCode = 1;
      print(describe(result));
      record();
    });
  }
  if (json) console.log(JSON.stringify(run, null, 2));
}

// Otherwise TensorFlow may ask a cloud's metadata service where it is.
process.env.NO_GCE_CHECK ??= 'true';

try {
  await (process.send ? runRow(JSON.parse(process.argv[2])) : runRows(parseCommandLine()));
} catch (error) {
  if (!(error instanceof UsageError || error.code?.startsWith?.('ERR_PARSE_ARGS'))) throw error;
  console.error(process.send ? error.message : `${error.message}\n${USAGE}`);
  process.exit(2);
}
