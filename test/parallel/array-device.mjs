// A plugin device on plain arrays and the reference kernels, which can be made to fail. It also runs in workers.
import { isMainThread } from 'node:worker_threads';
import { defineDevice, runReference, StatusError } from 'tensoryard/sdk';

const FAULTS = {
  throw() {
    throw new StatusError('ABORTED', 'injected fault');
  },
  die(host) {
    if (isMainThread) throw host.lost('injected fault');
    process.exit(1);
  },
  /** Only for a device in a process of its own. */
  crash: () => process.kill(process.pid, 'SIGKILL'),
  stall() {
    if (isMainThread) return new Promise(() => {});
    Atomics.wait(new Int32Array(new SharedArrayBuffer(4)), 0, 0);
  },
};

/**
 * `fault` strikes once: at the first op named `at`, or if that is a number, after so many ops.
 * `live` counts its payloads, on the thread that made it.
 */
export default function arrayDevice({ name = 'ARRAY:0', async = false, dtypes, fault, at, live = { count: 0 } } = {}) {
  const answer = (value) => (async ? Promise.resolve(value) : value);
  const store = (data) => (live.count++, { data: data.slice() });
  let ops = 0;
  return defineDevice({
    name,
    dtypes,
    copyIn: ({ data }) => answer(store(data)),
    copyOut: ({ data }) => answer(data),
    execute(op, host) {
      if (fault && (at === ops++ || at === op.name)) {
        at = undefined;
        return FAULTS[fault](host);
      }
      const inputs = op.inputs.map(({ payload }) => payload?.data);
      return answer(runReference(host.record(op.name), op, inputs).map(store));
    },
    release: () => void live.count--,
  });
}
