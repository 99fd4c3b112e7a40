// A stranger's queue device. Its driver finishes ops late and out of order, and knows nothing of failed inputs.
import { setImmediate as nextTurn } from 'node:timers/promises';
import { allocate, defineDevice, sizeOf } from 'tensoryard/sdk';
import { FailureTracker, SUCCEEDED } from 'tensoryard/kit';

export const OPS = ['AddV2', 'FloorDiv', 'GatherV2', 'Neg', 'SparseSoftmaxCrossEntropyWithLogits'];

export default function outOfOrder() {
  let failures;
  let launches = 0;

  /** A failed op leaves zeros, on which the next one computes. */
  async function launch({ reference }, { inputs, attrs, outputs }, buffers) {
    for (let turns = (launches++ * 7) % 5; turns >= 0; turns--) await nextTurn();
    for (const { payload } of inputs) await payload?.written;
    const values = inputs.map((input) => ({ ...input, data: input.value ?? input.payload.data }));
    reference({ inputs: values, attrs, outputs }).forEach((data, i) => buffers[i].set(data));
  }

  return defineDevice({
    name: 'LATE:0',
    dtypes: ['float32', 'int32'],
    open: (host) => void (failures = new FailureTracker(host)),
    copyIn: ({ data }) => ({ data, outcome: SUCCEEDED }),
    copyOut: (payload) => failures.ready(payload).then(() => payload.data),
    supports: ({ name }) => OPS.includes(name),
    execute(op, host) {
      const buffers = op.outputs.map(({ dtype, shape }) => allocate(dtype, sizeOf(shape)));
      const done = launch(host.record(op.name), op, buffers);
      const outcome = failures.track(op, done);
      return buffers.map((data) => ({ data, outcome, written: done.catch(() => undefined) }));
    },
    ready: (payload) => failures.ready(payload),
    sync: () => failures.sync(),
  });
}
