// Getting work to another process.
import { connectCluster, startLocalCluster } from 'tensoryard/devices/remote';
import { atMost, measure } from '../measure.js';
import { outsideSide, programPath } from '../outside.js';
import { portableContext } from '../sides.js';
import { chainSide } from './transport.js';

const CHAIN = 4000;

export async function remote({ python }) {
  if (python === undefined) {
    console.error('Leaving out row remote, which needs TensorFlow for its servers. Name a Python with --python.');
    return { work: 'Not measured: no Python with TensorFlow was named', figures: {}, targets: [] };
  }
  const step = new Float32Array([1, 2, 3, 4]);
  const expected = step.map((value) => value * (CHAIN + 1));
  // A server has one client, so each side gets its own.
  const [ours, theirs] = await Promise.all([0, 1].map(() => startLocalCluster({ python, tasks: 1 })));
  const ctx = await portableContext();
  const increment = ctx.tensor(step, { device: (await connectCluster(ctx, ours.spec)).devices[0] });
  const sides = {
    tensoryard: chainSide(increment, CHAIN, expected),
    'TensorFlow client': await outsideSide(
      python,
      [programPath('tensorflow_client.py'), theirs.spec.worker[0], String(CHAIN)],
      { inputs: [{ shape: [4], values: step }], expected, tolerance: 0 },
    ),
  };
  const figures = await measure(sides, { rounds: 7, turnMs: 300, pauseMs: 50 });
  return { figures, targets: [atMost(figures, 'tensoryard', 1 / 8, 'TensorFlow client')] };
}
