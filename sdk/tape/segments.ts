// Cuts a tape into segments, such that a gradient which reaches any op of one has come through that segment's outputs.
// Each op is then differentiated once however many results need it, and a result that is no target adds nothing.
import { disposeAll, type TensorHandle } from '../core/handle.js';
import type { TapeNode } from '../core/tape-node.js';
import type { Entry } from './entry.js';
import type { TapeLog } from './recording.js';

export interface Segment {
  /** In program order. */
  readonly entries: Set<Entry>;
  /** The watched values that it takes from outside, each once. Borrowed from the entries. */
  readonly inputs: readonly TensorHandle[];
  /** Outputs of its last op. They are the caller's. */
  readonly outputs: readonly TensorHandle[];
}

interface Draft {
  /** Last first. */
  readonly entries: Entry[];
  readonly outputs: TensorHandle[];
}

/** Stands for the user of a value that is a result, or that several segments take. */
const MANY = Symbol();

/** The segments that lead to `results`, in program order. */
export function segmentsOf({ entries, watched }: TapeLog, results: readonly TensorHandle[]): Segment[] {
  const users = new Map<TapeNode | undefined, Draft | typeof MANY>();
  for (const { node } of results) if (node) users.set(node, MANY);
  const drafts: Draft[] = [];
  for (const entry of [...entries].reverse()) {
    const { flow } = entry.op;
    const [user, ...others] = new Set(entry.outputNodes.flatMap((node) => users.get(node) ?? []));
    if (!user || flow === 'stops') continue;
    // An op without a gradient gets its own segment, so that it fails only the gradients that need it.
    const homes = user !== MANY && others.length === 0 && flow !== 'refuses' ? [user] : [];
    if (homes.length === 0) {
      const outputs = entry.openOutputs();
      const used = outputs.filter(({ node }) => users.has(node));
      disposeAll(outputs.filter(({ node }) => !users.has(node)));
      for (const outputs of flow === 'selects' ? used.map((output) => [output]) : [used])
        homes.push(drafts[drafts.push({ entries: [], outputs }) - 1]);
    }
    for (const home of homes) {
      home.entries.push(entry);
      for (const { node } of entry.inputs) {
        const isOnlyUser = (users.get(node) ?? home) === home && flow !== 'refuses';
        if (node) users.set(node, isOnlyUser ? home : MANY);
      }
    }
  }
  // A value behind an op that stops gradients comes from no segment, and leads nowhere.
  const stopped = new Set([...entries].flatMap((entry) => (entry.op.flow === 'stops' ? entry.outputNodes : [])));
  return drafts.reverse().map(({ entries, outputs }) => {
    const inside = new Set(entries.flatMap(({ outputNodes }) => outputNodes));
    const inputs = new Map<TapeNode, TensorHandle>();
    for (const input of entries.flatMap((entry) => entry.inputs)) {
      const { node } = input;
      if (node && watched.has(node) && !inside.has(node) && !stopped.has(node)) inputs.set(node, input);
    }
    return { entries: new Set(entries.reverse()), inputs: [...inputs.values()], outputs };
  });
}
