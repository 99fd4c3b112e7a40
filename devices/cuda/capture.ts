// Records nodes as a CUDA graph. They are spread over several streams, so that independent ones run side by side.
import { C } from './api.js';
import type { Driver } from './driver.js';
import { resultOf } from './native.js';

const STREAMS = 6;

/** A node follows the last one that it depends on, if nothing else does yet. Otherwise it takes the stream that has been idle longest. */
function assignStreams(dependencies: readonly ReadonlySet<number>[]): { stream: number; waitsFor: number[] }[] {
  const tails = new Array<number>(STREAMS).fill(-1);
  const streams: number[] = [];
  return dependencies.map((earlier, node) => {
    const latest = new Array<number>(STREAMS).fill(-1);
    for (const other of earlier) latest[streams[other]] = Math.max(latest[streams[other]], other);
    const followed = Math.max(...tails.map((tail, stream) => (tail === latest[stream] ? tail : -1)));
    const stream = tails.indexOf(followed >= 0 ? followed : Math.min(...tails));
    [streams[node], tails[stream]] = [stream, node];
    return { stream, waitsFor: latest.filter((other, its) => other >= 0 && its !== stream) };
  });
}

/**
 * A graph that is ready to launch. Nothing runs now.
 * @param streams Filled on first use. Libraries remember the last stream that they were given, so the caller keeps them.
 * @param dependencies For each node, the earlier ones that it must follow.
 */
export function capture(
  cu: Driver,
  streams: number[],
  dependencies: readonly ReadonlySet<number>[],
  issue: (node: number, stream: number) => void,
): number {
  const places = assignStreams(dependencies);
  const [events, graph] = [[] as number[], new BigUint64Array(1)];
  const record = (stream: number): number => {
    events.push(resultOf(cu.cuEventCreate, C.CU_EVENT_DISABLE_TIMING));
    cu.cuEventRecord(events.at(-1), stream);
    return events.at(-1)!;
  };
  try {
    while (streams.length < STREAMS) streams.push(resultOf(cu.cuStreamCreate, C.CU_STREAM_NON_BLOCKING));
    const [origin, ...others] = streams;
    // Under a stricter mode, what other devices' threads do meanwhile would fail.
    cu.cuStreamBeginCapture_v2(origin, C.CU_STREAM_CAPTURE_MODE_RELAXED);
    try {
      const start = record(origin);
      for (const other of others) cu.cuStreamWaitEvent(other, start, 0);
      const awaited = new Set(places.flatMap(({ waitsFor }) => waitsFor));
      const ends = new Map<number, number>();
      places.forEach(({ stream, waitsFor }, node) => {
        for (const earlier of waitsFor) cu.cuStreamWaitEvent(streams[stream], ends.get(earlier), 0);
        issue(node, streams[stream]);
        if (awaited.has(node)) ends.set(node, record(streams[stream]));
      });
      for (const other of others) cu.cuStreamWaitEvent(origin, record(other), 0);
    } catch (error) {
      cu.raw.cuStreamEndCapture(origin, graph);
      throw error;
    }
    cu.cuStreamEndCapture(origin, graph);
    return resultOf(cu.cuGraphInstantiateWithFlags, graph[0], 0);
  } finally {
    if (graph[0]) cu.raw.cuGraphDestroy(graph[0]);
    for (const event of events) cu.raw.cuEventDestroy_v2(event);
  }
}
