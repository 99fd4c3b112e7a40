// Puts runs into the marked sections of the page. A section that the runs have no figures for stays as it is.
import { nameOf } from '../format.js';
import { RECORDED_APART, USUAL_ROWS } from '../rows.js';
import { renderLines, renderTables } from './tables.js';

/** The results of these rows, as one run. A later result replaces an earlier one of the same name. */
function merge(runs, rows) {
  const found = runs.flatMap(({ setting, results }) =>
    results.filter(({ row }) => rows.includes(row)).map((result) => ({ ...result, setting })),
  );
  // A row that was left out has no lines.
  const measured = found.filter(({ row, line }) => !RECORDED_APART.includes(row) || line !== undefined);
  const results = [...new Map(measured.map((result) => [nameOf(result), result])).values()];
  if (new Set(results.map(({ setting, hardware }) => `${setting} ${hardware}`)).size > 1)
    throw new Error(`The figures for ${rows.join(', ')} come from different machines or versions.`);
  return results.length > 0 ? { setting: results[0].setting, results } : undefined;
}

function replaceSection(page, name, text) {
  const section = new RegExp(`(<!-- ${name} -->)[^]*(<!-- end of ${name} -->)`);
  if (!section.test(page)) throw new Error(`The page has no section marked ${name}.`);
  return page.replace(section, (_, begin, end) => [begin, text, end].join('\n\n'));
}

/** Gives the new page, and the run of the usual rows if there is one. */
export function record(page, runs) {
  if (runs.some(({ trial }) => trial)) throw new Error('A run with --small or --stand-in measures nothing.');
  const usual = merge(runs, USUAL_ROWS);
  const apart = RECORDED_APART.map((row) => [row, merge(runs, [row])]).filter(([, run]) => run);
  if (!usual && apart.length === 0) throw new Error('It has no figures.');
  if (usual) {
    const failed = usual.results.filter(({ error }) => error).map(nameOf);
    const missing = [...USUAL_ROWS.filter((name) => !usual.results.some(({ row }) => row === name)), ...failed];
    if (missing.length > 0) throw new Error(`It has no figures for ${missing.join(', ')}.`);
    page = replaceSection(page, 'figures', renderTables(usual));
  }
  for (const [row, run] of apart) page = replaceSection(page, row, renderLines(run));
  return { page, usual };
}
