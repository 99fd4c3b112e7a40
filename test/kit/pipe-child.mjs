// The other end of `pipe-device.mjs`: a program that knows nothing of the package, and reads a command from each line.
import { createInterface } from 'node:readline';

const KERNELS = {
  Neg: ([x]) => x.map((value) => -value | 0),
  AddV2: ([x, y]) => x.map((value, i) => (value + y[i]) | 0),
  FloorDiv([x, y]) {
    if (y.includes(0)) throw new Error('division by zero.');
    return x.map((value, i) => Math.floor(value / y[i]) | 0);
  },
};

/** By id: `{ value }` or `{ failure }`. */
const tensors = new Map();
const calls = new Map();
const counts = { described: 0, repeated: 0, batches: [] };

function run(slot, ids, first, call) {
  if (call) calls.set(slot, call);
  counts[call ? 'described' : 'repeated']++;
  const op = calls.get(slot);
  const inputs = ids.map((id) => tensors.get(id));
  try {
    tensors.set(
      first,
      inputs.find(({ failure }) => failure) ?? { value: KERNELS[op](inputs.map(({ value }) => value)) },
    );
  } catch ({ message }) {
    tensors.set(first, { failure: { id: first, code: 'INVALID_ARGUMENT', message, op } });
    return tensors.get(first);
  }
}

const HANDLERS = {
  run,
  upload: (id, value) => void tensors.set(id, { value }),
  download: (id) => tensors.get(id),
  counts: () => ({ value: { ...counts, live: tensors.size } }),
  release() {},
  sync() {},
  exit: () => void process.stdin.destroy(),
};

createInterface(process.stdin).on('line', (line) => {
  const [released, [kind, ...args]] = JSON.parse(line);
  if (released.length > 0) counts.batches.push(released.length);
  for (const id of released)
    if (!tensors.delete(id)) throw new Error(`${id} was released twice, or before it was made.`);
  console.log(JSON.stringify(HANDLERS[kind](...args) ?? {}));
});
