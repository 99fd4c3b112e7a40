// A graph's functions. Each is decoded when it is first called, so one that no fetch needs costs nothing.
import { asBuffer } from '../../formats/protobuf/index.js';
import { type FunctionDef } from '../../formats/tensorflow/index.js';
import { show } from '../../sdk/index.js';
import { codec } from './codec.js';

export class Library {
  readonly #functions = new Map<string, { readonly bytes: Uint8Array; decoded?: FunctionDef }>();

  /** @param functions The bytes of each FunctionDef. */
  constructor(functions: readonly Uint8Array[]) {
    for (const bytes of functions) {
      const { signature } = codec.decode<FunctionDef>('FunctionName', "a function's name", bytes);
      if (signature) this.#functions.set(signature.name, { bytes });
    }
  }

  has(name: string): boolean {
    return this.#functions.has(name);
  }

  get(name: string): FunctionDef | undefined {
    const found = this.#functions.get(name);
    return found && (found.decoded ??= codec.decode<FunctionDef>('FunctionDef', `function ${show(name)}`, found.bytes));
  }

  /** False if no function has a node of this op. */
  mayUse(op: string): boolean {
    // The field `op` of a NodeDef: its tag, its length and its text.
    const field = Buffer.concat([Buffer.of(0x12, op.length), Buffer.from(op)]);
    return [...this.#functions.values()].some(({ bytes }) => asBuffer(bytes).includes(field));
  }
}
