// Spans in the Trace Event format. A device is shown as a process, with a lane for each of its threads.
import { shortName, type DeviceProperties, type Span } from '../../sdk/index.js';

export interface TraceEvent {
  /** `X` is a span, and `M` names or labels a lane. */
  readonly ph: 'X' | 'M';
  readonly name: string;
  readonly pid: number;
  readonly tid: number;
  /** Microseconds since the first span. */
  readonly ts?: number;
  readonly dur?: number;
  readonly args?: { readonly name: string; readonly labels?: string };
}

export interface ChromeTrace {
  readonly traceEvents: readonly TraceEvent[];
  readonly otherData: {
    readonly droppedSpans: number;
    /** The `properties` of the devices that have spans, by their full names. */
    readonly devices: Readonly<Record<string, DeviceProperties>>;
  };
}

export function chromeTrace(
  spans: readonly Span[],
  droppedSpans: number,
  properties: ReadonlyMap<string, DeviceProperties>,
): ChromeTrace {
  const origin = spans.reduce((first, { start }) => Math.min(first, start), Infinity);
  const names: TraceEvent[] = [];
  const ids = new Map<string, number>();
  const idOf = (key: string, name: (id: number) => TraceEvent): number => {
    if (!ids.has(key)) names.push(name(ids.set(key, ids.size + 1).size));
    return ids.get(key)!;
  };
  const events = spans.map(({ op, device, thread, start, end }): TraceEvent => {
    const pid = idOf(device, (pid) => ({
      ph: 'M',
      name: 'process_name',
      pid,
      tid: 0,
      args: { name: shortName(device) },
    }));
    const tid = idOf(`${device} ${thread}`, (tid) => ({
      ph: 'M',
      name: 'thread_name',
      pid,
      tid,
      args: { name: thread },
    }));
    return { ph: 'X', name: op, pid, tid, ts: (start - origin) * 1000, dur: (end - start) * 1000 };
  });
  const described = [...properties].filter(([device]) => ids.has(device));
  const labels = described
    .filter(([, each]) => labelsOf(each) !== '')
    .map(([device, each]): TraceEvent => ({
      ph: 'M',
      name: 'process_labels',
      pid: ids.get(device)!,
      tid: 0,
      args: { name: shortName(device), labels: labelsOf(each) },
    }));
  return {
    traceEvents: [...names, ...labels, ...events],
    otherData: { droppedSpans, devices: Object.fromEntries(described) },
  };
}

/** What viewers show beside a process's name. */
function labelsOf(properties: DeviceProperties): string {
  return Object.entries(properties)
    .flatMap(([name, value]) => (value === undefined ? [] : `${name}: ${value}`))
    .join(', ');
}
