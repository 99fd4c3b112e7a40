// Work whose outputs are handed out before it is known how it will be done, as while a compiler is still thinking.
import { chain, ensure, settleAll, type Eventual, type Future } from '../base/async/future.js';
import { bytesOf, type TensorSpec } from '../base/shape.js';
import type { Driver } from '../core/driver.js';
import { disposeAll, TensorHandle } from '../core/handle.js';
import { Storage } from '../core/storage.js';
import { pendOn } from './produce.js';
import { copyTo } from './transfer.js';

/**
 * Pending tensors, which take the values that `run` gives once `ready` has settled, or are poisoned if either fails.
 * @param run Borrows handles of its own to the inputs, and hands over its results.
 */
export function runLater(
  op: string,
  device: Driver,
  ready: Future<unknown>,
  given: readonly TensorHandle[],
  specs: readonly (TensorSpec & { readonly device?: string })[],
  run: (inputs: readonly TensorHandle[]) => readonly TensorHandle[],
): TensorHandle[] {
  const { devices, scopes, placements } = device.runtime;
  const inputs = given.map((input) => input.share());
  const outputs = specs.map(
    ({ dtype, shape, device: name }) =>
      new TensorHandle(
        dtype,
        shape,
        new Storage(name ? devices.get(name) : device, bytesOf({ dtype, shape }), 'kernel', op),
      ),
  );
  const start = (): readonly TensorHandle[] => (ready.get(), placements.replay([], () => run(inputs)));
  const filling = ready.after(() =>
    scopes.runBare('silent', () => {
      const results = ensure(start, () => disposeAll(inputs)) as readonly TensorHandle[];
      return fillFrom(
        results,
        outputs.map(({ storage }) => storage),
      );
    }),
  );
  filling.openEnded = true;
  pendOn(device, outputs, filling);
  return outputs.slice();
}

/** Takes over `results`. */
function fillFrom(results: readonly TensorHandle[], outputs: readonly Storage[]): Eventual<void> {
  const moved: TensorHandle[] = [];
  const fill = (): Eventual<void> => {
    results.forEach((result, i) => {
      const { device, isVirtual, error } = result.storage;
      moved.push(
        error || (device === outputs[i].device && !isVirtual) ? result.share() : copyTo(result, outputs[i].device),
      );
    });
    disposeAll(results);
    return chain(settleAll(moved.map(({ storage }) => storage.pending)), () =>
      moved.forEach(({ storage }, i) =>
        storage.error ? (outputs[i].error = storage.error) : outputs[i].borrow(storage),
      ),
    );
  };
  return ensure(fill, () => disposeAll([...results, ...moved]));
}
