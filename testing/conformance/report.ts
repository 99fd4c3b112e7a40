// The result of `checkDevice`, and how it reads as text.
import { AssertionError } from 'node:assert';
import { checkOptions, checkValue, option, printable, type DType } from '../../sdk/index.js';

export interface CheckFailure {
  /** Such as `op/MatMul/float32/sample-0`. Give it to `only` to run that check again. */
  readonly id: string;
  readonly message: string;
  /** For an op or a gradient: statements that repeat the case, given a `ctx` that has the device. */
  readonly code?: string;
}

export interface SkippedCheck {
  readonly id: string;
  readonly reason: string;
}

/** Dtypes by op name. An op that is done in two ways, depending on its attributes, is under both. */
export interface Coverage {
  /** By one of the device's kernels. */
  readonly native: Readonly<Record<string, readonly DType[]>>;
  /** On the device, as other ops. */
  readonly decomposed: Readonly<Record<string, readonly DType[]>>;
  /** On CPU:0. */
  readonly fallback: Readonly<Record<string, readonly DType[]>>;
}

/** Plain data. */
export interface ConformanceReport {
  /** Undefined if it could not be opened. */
  readonly device: string | undefined;
  readonly passed: number;
  readonly skipped: number;
  readonly failures: readonly CheckFailure[];
  readonly skips: readonly SkippedCheck[];
  readonly coverage: Coverage;
}

export interface FormatOptions {
  /** Lists every failure, skip and op. */
  readonly verbose?: boolean;
}

const MAX_FAILURES = 10;
const MAX_OPS = 12;
const REPORT = option.rule('the awaited result of checkDevice', (value) =>
  Array.isArray((value as Partial<ConformanceReport> | null | undefined)?.failures),
);

const indent = (text: string): string => `    ${text.split('\n').map(printable).join('\n    ')}`;

function groupBy<T>(items: readonly T[], keyOf: (item: T) => string): T[][] {
  const groups = new Map<string, T[]>();
  for (const item of items) {
    const key = keyOf(item);
    if (!groups.get(key)?.push(item)) groups.set(key, [item]);
  }
  return [...groups.values()];
}

function coverageLine(title: string, ops: Coverage['native'], verbose: boolean): string {
  const names = Object.keys(ops);
  const listed = verbose || names.length <= MAX_OPS ? names.map((op) => `${op} (${ops[op].join(', ')})`) : [];
  return `${title}: ${names.length} op${names.length === 1 ? '' : 's'}${listed.length > 0 ? `: ${listed.join(', ')}` : ''}`;
}

function failureLines(failures: readonly CheckFailure[], verbose: boolean): string[] {
  // One bug fails many cases of its op, and the first is the smallest.
  const groups = groupBy(failures, ({ id }) =>
    verbose
      ? id
      : id
          .replace(/^gradient/, 'op')
          .split('/', 2)
          .join('/'),
  );
  const shown = verbose ? groups : groups.slice(0, MAX_FAILURES);
  const lines = shown.flatMap(([{ id, message, code }, ...others]) => [
    '',
    `FAIL ${id}${others.length > 0 ? ` (and ${others.length} more like it)` : ''}`,
    indent(message),
    ...(code === undefined ? [] : ['', indent(code)]),
  ]);
  const rest = groups.slice(shown.length).map(([{ id }]) => id);
  return rest.length > 0 ? [...lines, '', `Also failing: ${rest.join(', ')}`] : lines;
}

export function formatReport(report: ConformanceReport, options?: FormatOptions): string {
  checkOptions('formatReport', options, { verbose: option.boolean });
  const verbose = options?.verbose ?? false;
  checkValue('formatReport', 'the report', report, REPORT);
  const { device = 'The device', passed, skipped, failures, skips, coverage } = report;
  const skipLines = groupBy(skips, ({ id, reason }) => (verbose ? id : reason)).map(
    ([{ id, reason }, ...others]) =>
      `Skipped ${id}${others.length > 0 ? ` and ${others.length} more` : ''}: ${printable(reason)}`,
  );
  const titles = { native: 'Native', decomposed: 'Decomposed', fallback: 'Fallback to the host' };
  const kinds = report.device === undefined ? [] : (Object.keys(titles) as (keyof Coverage)[]);
  return [
    ...kinds.map((kind) => coverageLine(titles[kind], coverage[kind], verbose)),
    ...skipLines,
    ...failureLines(failures, verbose),
    '',
    `${device}: ${passed} passed, ${failures.length} failed, ${skipped} skipped`,
  ].join('\n');
}

/** Throws the report as text if any check failed. */
export function assertConforms(report: ConformanceReport): void {
  checkValue('assertConforms', 'the report', report, REPORT);
  if (report.failures.length === 0) return;
  throw new AssertionError({ message: formatReport(report), stackStartFn: assertConforms });
}
