// Writes the figures and the chart of docs/performance.md from the JSON of runs, given as files or on standard input.
import { readFileSync, writeFileSync } from 'node:fs';
import { text } from 'node:stream/consumers';
import { fileURLToPath } from 'node:url';
import { format, resolveConfig } from 'prettier';
import { renderChart } from './chart.js';
import { record } from './sections.js';

const PAGE = fileURLToPath(new URL('../../docs/performance.md', import.meta.url));
const CHART = new URL('../../docs/performance.svg', import.meta.url);

async function recordRuns(files) {
  try {
    const texts = files.length > 0 ? files.map((file) => readFileSync(file, 'utf8')) : [await text(process.stdin)];
    const runs = texts.map((json) => JSON.parse(json));
    return record(readFileSync(PAGE, 'utf8'), runs);
  } catch (error) {
    console.error(`The run cannot be used: ${error.message}\nGive the output of: npm run -s bench -- --json`);
    process.exit(2);
  }
}

const { page, usual } = await recordRuns(process.argv.slice(2));
writeFileSync(PAGE, await format(page, { ...(await resolveConfig(PAGE)), filepath: PAGE }));
if (usual) writeFileSync(CHART, renderChart(usual));
