// What a tape keeps of one op, and for how long.
import type { InputGradients } from '../contract/op.js';
import type { Tensor } from '../contract/tensor.js';
import type { Driver } from '../core/driver.js';
import { disposeAll, type TensorHandle } from '../core/handle.js';
import { TapeNode } from '../core/tape-node.js';

export function nodeOf(tensor: TensorHandle): TapeNode {
  tensor.node ??= new TapeNode();
  if (tensor.guard) tensor.guard.node = tensor.node;
  return tensor.node;
}

/** Another handle that tapes take for the same value. */
export function alias(tensor: TensorHandle, node = tensor.node): TensorHandle {
  const handle = tensor.share();
  handle.node = node;
  if (node) node.uses++;
  return handle;
}

/** The gradients of an op's inputs. `inputs` starts with those that can have one. */
export type Backward = (
  inputs: readonly TensorHandle[],
  outputs: readonly TensorHandle[],
  upstream: readonly Tensor[],
  arrived: readonly boolean[],
) => InputGradients;

/** An op as tapes see it. */
export interface TapedOp {
  readonly name: string;
  /** Where the op ran, and so where its gradient runs. */
  readonly device: Driver;
  readonly backward: Backward;
  /**
   * - `stops`: no input gets a gradient.
   * - `refuses`: asking for an input's gradient is an error.
   * - `selects`: what an input gets depends on which outputs have a gradient, and not only on its values.
   */
  readonly flow?: 'stops' | 'refuses' | 'selects';
  /** `backward` gets nothing, rather than zeros, for an output that has no gradient. */
  readonly skipsZeros?: boolean;
}

/** Entries that wait to be freed. Freeing one can end the use of another, down a chain too long for the stack. */
const doomed: Entry[] = [];

export class Entry {
  readonly inputs: readonly TensorHandle[];
  /** Undefined for an output that cannot have a gradient. */
  readonly outputNodes: readonly (TapeNode | undefined)[];
  /** Backward passes that still need it. */
  pins = 0;
  onFree: (() => void) | undefined;
  // These do not count as uses, or no entry would ever be unused.
  readonly #outputs: readonly TensorHandle[];
  /** The output last found in use. Starting there keeps the release of a long list linear. */
  #lastUsed = 0;

  constructor(
    readonly entries: Set<Entry>,
    readonly op: TapedOp,
    inputs: readonly TensorHandle[],
    outputs: readonly TensorHandle[],
  ) {
    this.inputs = inputs.map((input) => alias(input));
    this.outputNodes = outputs.map(({ node }) => node);
    this.#outputs = outputs.map((output) => output.share());
    for (const node of this.outputNodes) node?.producers.push(this);
    entries.add(this);
  }

  /** New handles to the outputs. */
  openOutputs(): TensorHandle[] {
    return this.#outputs.map((output, i) => alias(output, this.outputNodes[i]));
  }

  freeIfUnused(): void {
    const nodes = this.outputNodes;
    for (let looked = 0; looked < nodes.length; looked++) {
      if (nodes[this.#lastUsed]?.uses) return;
      this.#lastUsed = (this.#lastUsed + 1) % nodes.length;
    }
    this.free();
  }

  free(): void {
    if (this.pins > 0 || !this.entries.delete(this)) return;
    this.onFree?.();
    if (doomed.push(this) > 1) return;
    for (const entry of doomed) disposeAll([...entry.inputs, ...entry.#outputs]);
    doomed.length = 0;
  }
}
