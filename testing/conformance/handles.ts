// Finds the timers, threads and sockets that a piece of work leaves holding the process open.
import { AsyncLocalStorage, createHook } from 'node:async_hooks';
import { setTimeout as sleep } from 'node:timers/promises';
import { awakeClock } from '../../kit/index.js';

interface Handle {
  readonly kind: string;
  hasRef(): boolean | undefined;
}

const KINDS: Readonly<Record<string, string>> = {
  Timeout: 'a timer',
  WORKER: 'a worker thread',
  PROCESSWRAP: 'a child process',
  TCPWRAP: 'a socket',
  TCPSERVERWRAP: 'a server',
};

/** What `work` started and has not stopped, `graceMs` after its end. Concurrent tasks' handles do not count. */
export async function watchHandles(graceMs: number, work: () => Promise<void>): Promise<string[]> {
  const inside = new AsyncLocalStorage<true>();
  const handles = new Map<number, Handle>();
  const hook = createHook({
    init(id, type, _trigger, resource: Partial<Handle>) {
      if (!Object.hasOwn(KINDS, type) || !inside.getStore()) return;
      handles.set(id, { kind: KINDS[type], hasRef: () => resource.hasRef?.() });
    },
    destroy: (id) => void handles.delete(id),
  }).enable();
  try {
    await inside.run(true, work);
    const open = (): Handle[] => [...handles.values()].filter((handle) => handle.hasRef());
    const end = awakeClock() + graceMs;
    while (open().length > 0 && awakeClock() < end) await sleep(10);
    return open().map(({ kind }) => kind);
  } finally {
    hook.disable();
    inside.disable();
  }
}
