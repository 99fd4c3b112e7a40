// The command line of the benchmark.
import { parseArgs } from 'node:util';
import { ROWS, USUAL_ROWS, WITH_LINES } from './rows.js';

export const USAGE = `Usage: npm run bench -- [option ...] [row[:line,...] ...]
  --python <python>    A Python with TensorFlow. TENSORYARD_TORCH_PYTHON names one with PyTorch.
  --threads <n,...>    Runs row threads at each count. Rows matmul, conv, train and gpt then pick its lines.
  --json               Prints JSON at the end, and the figures to standard error.
  --save <file>        Writes JSON to the file after each result.
  --timeout <seconds>  How long a side of a line may take to answer. Default: 120.
  --small              Checks the results of lines at small sizes. Its times mean nothing.
  --stand-in           Puts a CPU in the card's place, in rows cuda and webgpu.
Rows: ${Object.keys(ROWS).join(', ')}`;

export class UsageError extends Error {}

const SWEPT = ['matmul', 'conv', 'train', 'gpt'];
const [text, flag] = [{ type: 'string' }, { type: 'boolean' }];
const OPTIONS = {
  ...{ python: text, threads: text, save: text, timeout: { ...text, default: '120' } },
  ...{ json: flag, small: flag, 'stand-in': flag, help: flag },
};

function wholeNumber(option, word) {
  if (/^[1-9]\d{0,5}$/.test(word)) return Number(word);
  throw new UsageError(`--${option} takes whole numbers above 0, not '${word}'.`);
}

function parseRow(word) {
  const [, row, lines] = /^([^:]*)(?::(.*))?$/s.exec(word);
  if (!Object.hasOwn(ROWS, row)) throw new UsageError(`There is no row '${row}'.`);
  if (lines !== undefined && !WITH_LINES.includes(row)) throw new UsageError(`Row ${row} has no lines to pick from.`);
  return { row, lines: lines?.split(',') };
}

function chooseRows(words, sweep) {
  if (!sweep) return (words.length > 0 ? words : USUAL_ROWS).map(parseRow);
  const [lines, others] = [true, false].map((swept) => words.filter((word) => SWEPT.includes(word) === swept));
  const rows = others.map(parseRow);
  if (lines.length === 0 && rows.some(({ row }) => row === 'threads')) return rows;
  return [...rows, { row: 'threads', lines: lines.length > 0 ? lines : undefined }];
}

export function parseCommandLine() {
  const { values, positionals } = parseArgs({ options: OPTIONS, allowPositionals: true });
  const threads = values.threads?.split(',').map((word) => wholeNumber('threads', word));
  const timeout = wholeNumber('timeout', values.timeout);
  return { ...values, threads, timeout, rows: chooseRows(positionals, threads !== undefined) };
}
