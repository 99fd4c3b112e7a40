// Writes the figures and the chart of docs/performance.md from a run's JSON, given as a file or on standard input.
import { createReadStream, readFileSync, writeFileSync } from 'node:fs';
import { text } from 'node:stream/consumers';
import { fileURLToPath } from 'node:url';
import { format, resolveConfig } from 'prettier';
import { ROWS } from '../rows.js';
import { renderChart } from './chart.js';
import { renderTables } from './tables.js';

const PAGE = fileURLToPath(new URL('../../docs/performance.md', import.meta.url));
const CHART = new URL('../../docs/performance.svg', import.meta.url);
const GENERATED = /(<!-- figures -->)[^]*(<!-- end of figures -->)/;

async function readRun(file) {
  try {
    const run = JSON.parse(await text(file === undefined ? process.stdin : createReadStream(file)));
    const missing = Object.keys(ROWS).filter((name) => !run.results.some(({ row }) => row === name));
    if (missing.length > 0) throw new Error(`It has no figures for ${missing.join(', ')}.`);
    return run;
  } catch (error) {
    console.error(`The run cannot be used: ${error.message}\nGive the output of: npm run -s bench -- --json`);
    process.exit(2);
  }
}

const run = await readRun(process.argv[2]);
const page = readFileSync(PAGE, 'utf8').replace(GENERATED, (_, begin, end) =>
  [begin, renderTables(run), end].join('\n\n'),
);
writeFileSync(PAGE, await format(page, { ...(await resolveConfig(PAGE)), filepath: PAGE }));
writeFileSync(CHART, renderChart(run));
