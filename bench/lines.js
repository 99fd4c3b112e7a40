// Measures a row of many lines. Each side is one process for the whole row, so a line that fails, crashes or hangs costs
// that side a new start, and the other lines nothing.
import { assertClose, atMost, fastest, measure } from './measure.js';
import { UsageError } from './options.js';
import { nodeProgram } from './outside.js';

/** About how many elements of a large result are compared. */
const COMPARED = 65_521;

/** As a share of the largest element. tf32 keeps 10 bits of each factor, so it would fail as float32. */
const TOLERANCE = { float32: 1e-4, tf32: 3e-3 };

/** An odd stride visits every column of an axis whose size is a power of two. */
const strideFor = (size) => Math.floor(size / COMPARED) | 1;

function check(name, ours, theirs, math) {
  const largest = theirs.reduce((most, value) => Math.max(most, Math.abs(value)), 0);
  try {
    assertClose(ours, theirs, TOLERANCE[math] * largest);
  } catch (cause) {
    throw new Error(`The result differs from that of ${name}: ${cause.message.split('\n')[0]}`, { cause });
  }
}

async function measureLine({ workload, math = 'float32', threads, limits }, sides, timing, timeout) {
  const task = workload();
  const wanted = ['tensoryard', 'PyTorch', ...Object.keys(limits).flatMap((peers) => peers.split(' or '))];
  const asked = Object.entries(sides).filter(([name, { program }]) => program && wanted.includes(name));
  // All must settle, or a late answer would be taken for the next line's.
  const outcomes = await Promise.allSettled(
    asked.map(([, { program, device }]) =>
      program.setUp(task, { device, math, threads, stride: strideFor(task.size) }, timeout),
    ),
  );
  const failure = outcomes.find(({ status }) => status === 'rejected');
  if (failure) throw failure.reason;
  const present = asked.filter((_, i) => outcomes[i].value);
  const [ours, ...theirs] = outcomes.map(({ value }) => value).filter(Boolean);
  if (!ours.every(Number.isFinite)) throw new Error('The result is not finite.');
  theirs.forEach((values, i) => check(present[i + 1][0], ours, values, math));

  const turns = Object.fromEntries(present.map(([name, { program }]) => [name, program.side(timeout)]));
  const figures = await measure(turns, timing);
  const targets = Object.entries(limits).map(([peers, limit]) =>
    atMost(figures, 'tensoryard', limit, fastest(figures, peers.split(' or '))),
  );
  const work = `${task.title}${theirs.length === 0 ? ' (unchecked: no peer has this device)' : ''}`;
  return { work, figures, flops: task.flops, targets };
}

/** A word picks the line of that name, or else every line whose name goes on from it after a hyphen. */
function select(lines, wanted) {
  if (!wanted) return lines;
  const names = lines.map(({ name }) => name);
  const picks = (word, { name }) => (names.includes(word) ? name === word : name.startsWith(`${word}-`));
  const unknown = wanted.find((word) => !lines.some((line) => picks(word, line)));
  if (unknown !== undefined) throw new UsageError(`There is no line '${unknown}'. Lines: ${names.join(', ')}`);
  return lines.filter((line) => wanted.some((word) => picks(word, line)));
}

/**
 * @param lines Each is `{ name, workload(), limits, math?, threads? }`. `limits` has, by a peer's name, the most of its
 *   time that ours may take. The key `a or b` is the faster of the two.
 * @param peers By name, `{ program, device }`. One with no program is absent. PyTorch does every line, and another peer
 *   those that have a limit for it.
 */
export async function* measureLines(lines, { device, peers, timing }, options) {
  const sides = { tensoryard: { program: nodeProgram('tensoryard-side.js'), device }, ...peers };
  try {
    for (const line of select(lines, options.lines)) {
      const result = await measureLine(line, sides, timing, options.timeout).catch(({ message }) => ({
        error: message,
        figures: {},
        targets: [],
      }));
      yield { line: line.name, ...result };
    }
  } finally {
    for (const { program } of Object.values(sides)) program?.stop();
  }
}
