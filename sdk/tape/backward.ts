// The backward pass over one tape.
import { onRejection } from '../base/async/future.js';
import { formatSpec, type TensorSpec } from '../base/shape.js';
import { invalid, show } from '../base/status.js';
import type { Driver } from '../core/driver.js';
import { checkTensor, disposeAll, type TensorHandle } from '../core/handle.js';
import type { Runtime } from '../core/runtime.js';
import { tidy } from '../core/scope.js';
import type { TapeNode } from '../core/tape-node.js';
import { isRagged } from '../dispatch/check.js';
import { dispatch } from '../dispatch/dispatcher.js';
import { alias, type Entry } from './entry.js';
import { land } from './gradients.js';
import type { TapeLog } from './recording.js';

export interface BackwardRequest {
  readonly targets: readonly TensorHandle[];
  readonly sources: readonly TensorHandle[];
  /** One per target; a missing one is ones. */
  readonly upstream: readonly (TensorHandle | undefined)[];
  /** Free each entry as soon as it has been used. */
  readonly consume: boolean;
}

/** The gradient of each source, or null. The results are new handles that nothing tracks. */
export function backward(
  runtime: Runtime,
  log: Pick<TapeLog, 'watched' | 'entries'>,
  { targets, sources, upstream, consume }: BackwardRequest,
): (TensorHandle | null)[] {
  const wanted = new Set(sources.flatMap(({ node }) => (node && log.watched.has(node) ? [node] : [])));
  const { path, dependent } = dependentsOf(wanted, log);
  const sums = new Sums(runtime);
  for (const entry of path) entry.pins++;
  try {
    targets.forEach((target, i) => {
      if (!target.node || !dependent.has(target.node)) return;
      onDevice(target.storage.device, () =>
        sums.add(target, upstream[i] ?? dispatch(runtime, 'OnesLike', [target], undefined)[0]),
      );
    });
    for (let entry; (entry = path.at(-1)); path.pop()) {
      if (entry.outputNodes.some((node) => sums.get(node))) propagate(entry, sums, dependent);
      for (const node of entry.outputNodes) if (node && !wanted.has(node)) sums.drop(node);
      entry.pins--;
      if (consume) entry.free();
      else entry.freeIfUnused();
    }
    return sources.map(({ node }) => (sums.get(node) ? alias(sums.get(node)!) : null));
  } finally {
    for (const entry of path) entry.pins--;
    for (const entry of path) entry.freeIfUnused();
    sums.clear();
  }
}

/** The entries and values that depend on `sources`. */
function dependentsOf(
  sources: ReadonlySet<TapeNode>,
  log: Pick<TapeLog, 'entries'>,
): { path: Entry[]; dependent: Set<TapeNode> } {
  const dependent = new Set(sources);
  const path: Entry[] = [];
  for (const entry of log.entries) {
    if (!entry.inputs.some(({ node }) => node && dependent.has(node))) continue;
    path.push(entry);
    for (const node of entry.outputNodes) if (node) dependent.add(node);
  }
  return { path, dependent };
}

/** The copies that a backward pass makes were not the program's choice, so no policy refuses them. */
function onDevice(device: Driver, fn: () => void): void {
  const { runtime } = device;
  if (device.state === 'closed') throw device.hooks.refusal('execute', 'The gradient');
  tidy(runtime, { request: runtime.devices.requestFor(device.name), copyPolicy: 'silent', interceptor: undefined }, fn);
}

function propagate(entry: Entry, sums: Sums, dependent: ReadonlySet<TapeNode>): void {
  const { inputs, op } = entry;
  const { device, name } = op;
  const { runtime } = device;
  const outputs = entry.openOutputs();
  try {
    onDevice(device, () => {
      const arrived = entry.outputNodes.map((node) => sums.get(node));
      const upstream = op.skipsZeros
        ? (arrived as TensorHandle[])
        : outputs.map(
            (output, i) => arrived[i] ?? dispatch(runtime, 'ZerosLike', [output], undefined, output.storage.device)[0],
          );
      const thunks = op.backward(inputs, outputs, upstream, arrived.map(Boolean));
      const returned: unknown = thunks;
      if (!Array.isArray(returned)) {
        onRejection(thunks, () => undefined);
        throw invalid(
          `the gradient of ${name} returned ${show(thunks)}. Return an array with a function, or null, for each input.`,
        );
      }
      const gradients = inputs.map(({ node }, i) => (node && dependent.has(node) ? thunks[i]?.() : undefined));
      for (const gradient of gradients) onRejection(gradient, () => undefined);
      gradients.forEach((result, i) => {
        if (!result) return;
        const what = `the gradient of input ${i} of ${name}`;
        const gradient = checkTensor(runtime, result, what);
        checkGradient(gradient, inputs[i], what);
        sums.add(inputs[i], gradient);
      });
    });
  } finally {
    disposeAll(outputs);
  }
}

export function checkGradient(gradient: TensorSpec, value: TensorHandle, what: string): void {
  const expected = { dtype: value.storage.cell?.dtype ?? value.dtype, shape: value.shape };
  const sameLengths =
    isRagged(gradient) || expected.shape.every((length, axis) => length < 0 || length === gradient.shape[axis]);
  if (gradient.dtype === expected.dtype && gradient.shape.length === expected.shape.length && sameLengths) return;
  throw invalid(`${what} is ${formatSpec(gradient)}. Give ${formatSpec(expected)}, like the value that it belongs to.`);
}

/** The gradient so far of each value, on that value's device. */
class Sums {
  readonly #sums = new Map<TapeNode | undefined, TensorHandle>();

  constructor(readonly runtime: Runtime) {}

  get(node: TapeNode | undefined): TensorHandle | undefined {
    return this.#sums.get(node);
  }

  add(value: TensorHandle, gradient: TensorHandle): void {
    const earlier = this.get(value.node);
    const landed = land(gradient, value);
    const sum = earlier
      ? dispatch(this.runtime, 'AddV2', [earlier, landed], undefined, value.storage.device)[0]
      : landed;
    // A sum that went through the scope's wrapper comes back to the value's own device.
    this.#sums.set(value.node, alias(land(sum, value)));
    earlier?.dispose();
  }

  drop(node: TapeNode): void {
    this.get(node)?.dispose();
    this.#sums.delete(node);
  }

  clear(): void {
    disposeAll([...this.#sums.values()]);
    this.#sums.clear();
  }
}
