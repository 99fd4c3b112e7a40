// What a whole process costs: the time to its first result, and its memory over a long run.
import assert from 'node:assert/strict';
import { execFileSync } from 'node:child_process';
import { atMost, each, measure, summary } from '../measure.js';
import { programPath } from '../outside.js';

const outputOf = (...args) => execFileSync(process.execPath, args, { encoding: 'utf8' });

export async function start() {
  const side = (...args) => each(() => assert.equal(outputOf(...args), '4,6\n'));
  const figures = await measure({
    tensoryard: side(programPath('start-tensoryard.js')),
    'tfjs-wasm': side(programPath('start-tfjs.cjs')),
    'Node alone': side('--print', 'String([1 + 3, 2 + 4])'),
  });
  return { figures, targets: [atMost(figures, 'tensoryard', 1, 'tfjs-wasm')] };
}

/** The most that counts as flat. The collector alone moves resident memory by a few per cent. */
const FLAT = 1.05;

export function memory() {
  const figures = {};
  const targets = ['ops', 'training'].flatMap((loop) => {
    const { warm, end, peak, live } = JSON.parse(outputOf(programPath('resident.js'), loop));
    const sizes = { warm, end, peak, allowed: 1.5 * live + 150 };
    for (const [name, size] of Object.entries(sizes)) figures[`${loop}: ${name}`] = summary([size], 'MB');
    return [
      atMost(figures, `${loop}: end`, FLAT, `${loop}: warm`),
      atMost(figures, `${loop}: peak`, 1, `${loop}: allowed`),
    ];
  });
  return { figures, targets };
}
