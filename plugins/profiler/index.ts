// tensoryard/plugins/profiler: times each op on the thread where it ran.
import { fileURLToPath } from 'node:url';
import {
  API_VERSION,
  checkOptions,
  checkValue,
  definePlugin,
  option,
  StatusError,
  statusOf,
  type Context,
  type DeviceProperties,
  type Plugin,
  type Span,
} from '../../sdk/index.js';
import { replaceFile } from './file.js';
import { formatTable, Totals, type ProfileRow } from './table.js';
import { chromeTrace, type ChromeTrace } from './trace.js';

export type { ChromeTrace, ProfileRow };

export interface ProfilerOptions {
  /** Spans kept for the trace. The table counts all. Default: a million. */
  readonly maxSpans?: number;
}

/** Ops on other threads are reported some time after they ran, so await `ctx.sync()` before reading the results. */
export interface Profiler extends Plugin {
  /** One row per op and device, the slowest first. */
  rows(): ProfileRow[];
  /** The rows as text. */
  table(): string;
  /** For chrome://tracing and Perfetto: a lane for each device and thread. */
  trace(): ChromeTrace;
  /** The path holds its old file until the new one is whole. Calls land in their order. */
  writeTrace(path: string | URL): Promise<void>;
  /** Forgets all so far, as after a warm-up. */
  clear(): void;
  /** Ends the timing, and its cost. What was collected stays. */
  stop(): void;
}

const PATH = option.rule('a path or a file URL', (path) => typeof path === 'string' || path instanceof URL);

/** A plugin that profiles from `ctx.use` on. */
export function profiler(options?: ProfilerOptions): Profiler {
  checkOptions('profiler', options, { maxSpans: option.integer(0, 2 ** 26) });
  const { maxSpans = 1_000_000 } = options ?? {};
  const stops: (() => void)[] = [];
  let spans: Span[] = [];
  let dropped = 0;
  let totals = new Totals();
  let written = Promise.resolve();
  /** Read at a device's first span, since it may be gone when the trace is made. */
  const properties = new Map<string, DeviceProperties>();
  const take = (ctx: Context, span: Span): void => {
    if (!properties.has(span.device))
      properties.set(span.device, ctx.listDevices().find(({ name }) => name === span.device)?.properties ?? {});
    totals.add(span);
    if (spans.length < maxSpans) spans.push(span);
    else dropped++;
  };
  return definePlugin<Profiler>({
    name: 'profiler',
    apiVersion: API_VERSION,
    setup: (host) => stops.push(host.observeSpans((span) => take(host.context, span))),
    rows: () => totals.rows(),
    table: () => formatTable(totals.rows()),
    trace: () => chromeTrace(spans, dropped, properties),
    async writeTrace(path) {
      checkValue('writeTrace', 'the path', path, PATH);
      try {
        const file = typeof path === 'string' ? path : fileURLToPath(path);
        const bytes = Buffer.from(JSON.stringify(chromeTrace(spans, dropped, properties)));
        const writing = written.then(() => replaceFile(file, bytes));
        written = writing.catch(() => undefined);
        await writing;
      } catch (cause) {
        const { code, message } = statusOf(cause);
        // The file system's own sentences already say what to do.
        const text = message.endsWith('.') ? message : `${message}. Give the path of a file in a writable folder.`;
        throw new StatusError(code === 'NOT_FOUND' ? code : 'FAILED_PRECONDITION', `writeTrace: ${text}`, { cause });
      }
    },
    clear() {
      [spans, dropped, totals] = [[], 0, new Totals()];
      properties.clear();
    },
    stop: () => stops.splice(0).forEach((stop) => stop()),
  });
}
