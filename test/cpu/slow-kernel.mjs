// A kernel for any float32 op of one input. It sleeps on one thread for as many milliseconds as the first element says,
// and then fails if the second is not zero. Otherwise it fills its output with that thread's id.
import { threadId } from 'node:worker_threads';
import { threadedKernel } from 'tensoryard/devices/cpu';
import { sizeOf, StatusError } from 'tensoryard/sdk';

export default threadedKernel({
  cost: () => 1e9,
  plan({ inputs: [input], outputs: [output] }, machine) {
    // A plan may read its inputs.
    const [milliseconds, fault] = machine.view('float32', input.address, 2);
    const run = () => {
      Atomics.wait(new Int32Array(new SharedArrayBuffer(4)), 0, 0, milliseconds);
      if (fault !== 0) throw new StatusError('OUT_OF_RANGE', `fault ${fault}.`);
      machine.view('float32', output.address, sizeOf(output.shape)).fill(threadId);
    };
    return [{ units: 1, run }];
  },
});
