// Time by op and device.
import { printable, shortName, type Span } from '../../sdk/index.js';

export interface ProfileRow {
  readonly op: string;
  readonly device: string;
  readonly calls: number;
  /** Elapsed time. An op that threads share counts once. */
  readonly totalMs: number;
  readonly maxMs: number;
}

export class Totals {
  readonly #rows = new Map<string, ProfileRow>();

  add({ op, device, start, end, helps }: Span): void {
    if (helps) return;
    const key = `${device} ${op}`;
    const { calls, totalMs, maxMs } = this.#rows.get(key) ?? { calls: 0, totalMs: 0, maxMs: 0 };
    this.#rows.set(key, {
      op,
      device,
      calls: calls + 1,
      totalMs: totalMs + end - start,
      maxMs: Math.max(maxMs, end - start),
    });
  }

  rows(): ProfileRow[] {
    return [...this.#rows.values()].sort((a, b) => b.totalMs - a.totalMs);
  }
}

const HEADINGS = ['op', 'device', 'calls', 'total ms', 'mean ms', 'max ms', 'share'];

export function formatTable(rows: readonly ProfileRow[]): string {
  const all = rows.reduce((sum, { totalMs }) => sum + totalMs, 0) || 1;
  const cells = rows.map(({ op, device, calls, totalMs, maxMs }) => [
    printable(op),
    shortName(device),
    String(calls),
    ...[totalMs, totalMs / calls, maxMs].map((ms) => ms.toFixed(3)),
    `${((100 * totalMs) / all).toFixed(1)}%`,
  ]);
  const lines = [HEADINGS, ...cells];
  const widths = HEADINGS.map((_, column) => lines.reduce((most, line) => Math.max(most, line[column].length), 0));
  const pad = (cell: string, column: number): string =>
    column < 2 ? cell.padEnd(widths[column]) : cell.padStart(widths[column]);
  return lines.map((line) => line.map(pad).join('  ')).join('\n');
}
