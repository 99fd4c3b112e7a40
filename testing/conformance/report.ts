// The result of `checkDevice`, and how it reads as text.
import { AssertionError } from 'node:assert';
import { checkOptions, checkValue, option, printable, type DType } from '../../sdk/index.js';

export interface CheckFailure {
  /** Such as `op/MatMul/float32/sample-0`. Give it to `only` to run that check again. */
  readonly id: string;
  readonly message: string;
  /** For an op, a gradient or a graph: statements that repeat the case, given a `ctx` that has the device. */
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
  /** With `coverage`, these account for every op. */
  readonly otherOps?: {
    /** Views and shapes, for which no device needs a kernel. */
    readonly sdk: readonly string[];
    /** Left out by `only`, without samples, or never reached. */
    readonly untried: readonly string[];
  };
}

/** A report in the making. Its lists grow as the run goes on. */
export type Progress = Pick<ConformanceReport, 'passed' | 'failures' | 'skips'>;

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

const countOps = (count: number): string => `${count} op${count === 1 ? '' : 's'}`;

/** Each op is counted once, under the best way in which the device runs it for some dtype. */
function coverageLines({ coverage, otherOps }: ConformanceReport, verbose: boolean): string[] {
  const counted = new Set<string>();
  const line = (title: string, names: readonly string[], describe = (name: string) => name): string => {
    const own = names.filter((name) => !counted.has(name) && counted.add(name));
    const listed = own.length > 0 && (verbose || own.length <= MAX_OPS);
    return `${title}: ${countOps(own.length)}${listed ? `: ${own.map(describe).join(', ')}` : ''}`;
  };
  const withDtypes = (title: string, ops: Coverage['native']): string =>
    line(title, Object.keys(ops), (name) => `${name} (${ops[name].join(', ')})`);
  const { sdk = [], untried = [] } = otherOps ?? {};
  const lines = [
    withDtypes('Native', coverage.native),
    withDtypes('Decomposed', coverage.decomposed),
    line('Done by the SDK', sdk),
    withDtypes('Fallback to the host', coverage.fallback),
    ...(untried.length > 0 ? [line('Not tried', untried)] : []),
  ];
  const partly = Object.keys(coverage.fallback).filter(
    (name) => Object.hasOwn(coverage.native, name) || Object.hasOwn(coverage.decomposed, name),
  );
  const which = verbose
    ? `: ${partly.map((name) => `${name} (${coverage.fallback[name].join(', ')})`).join(', ')}`
    : '';
  const note =
    partly.length > 0
      ? `. Of the native and decomposed ones, ${partly.length} fall back for some dtypes or attributes${which}`
      : '';
  return [...lines, `In all: ${countOps(counted.size)}${note}`];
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
  const { device = 'The device', passed, skipped, failures, skips } = report;
  const skipLines = groupBy(skips, ({ id, reason }) => (verbose ? id : reason)).map(
    ([{ id, reason }, ...others]) =>
      `Skipped ${id}${others.length > 0 ? ` and ${others.length} more` : ''}: ${printable(reason)}`,
  );
  return [
    ...(report.device === undefined ? [] : coverageLines(report, verbose)),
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
