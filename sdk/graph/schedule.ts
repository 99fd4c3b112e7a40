// Runs a graph's pieces in order, and frees each value after its last use.
import { StatusError } from '../base/status.js';
import { HOST_VALUE, type Graph, type GraphInput, type Piece } from '../contract/graph.js';
import type { TensorHandle } from '../core/handle.js';
import type { Runtime } from '../core/runtime.js';
import { setValue, Storage, type Cell } from '../core/storage.js';
import { runPiece, viewOf, type RunnablePiece } from './pieces.js';

/** What a graph may write over: the variables that it assigns, its own values, and the inputs at these positions. */
export interface Donation {
  readonly inputs: ReadonlySet<number>;
}

/** A variable that lets go of the value `id`, which the graph has read from it, because the graph is about to assign it. */
interface Handover {
  readonly handle: number;
  readonly id: number;
}

interface Stage {
  readonly piece: RunnablePiece;
  /** The values that no later piece needs. */
  readonly lastUses: readonly number[];
  readonly handovers: readonly Handover[];
}

const endsOf = (piece: Piece): Pick<Graph, 'outputs'> & { inputs: readonly GraphInput[] } =>
  'node' in piece ? piece.node : piece.graph;

export class Schedule {
  readonly #stages: Stage[] = [];

  /** @param constants Borrowed. */
  constructor(
    readonly runtime: Runtime,
    readonly graph: Graph,
    readonly constants: ReadonlyMap<number, TensorHandle>,
    readonly donation: Donation | undefined,
  ) {}

  get pieces(): RunnablePiece[] {
    return this.#stages.map(({ piece }) => piece);
  }

  /** @param prepare Gets each piece with the positions of the inputs that it may be donated. */
  plan(
    pieces: readonly Piece[],
    prepare: (piece: Piece, donations: ReadonlySet<number> | undefined) => RunnablePiece,
  ): this {
    const { graph, constants, donation } = this;
    const lastUse = new Map<number, number>();
    pieces
      .map(endsOf)
      .forEach(({ inputs, outputs }, i) => [...outputs, ...inputs].forEach(({ id }) => lastUse.set(id, i)));
    const borrowed = graph.inputs.filter((_, i) => !donation?.inputs.has(i));
    for (const { id } of [{ id: HOST_VALUE }, ...borrowed, ...graph.outputs]) lastUse.delete(id);
    for (const id of constants.keys()) lastUse.delete(id);
    const lastUses = pieces.map((): number[] => []);
    for (const [id, i] of lastUse) lastUses[i].push(id);
    const replaced = donation && replacedReads(pieces);

    pieces.forEach((piece, i) => {
      const { inputs } = endsOf(piece);
      const isKernel = !('node' in piece) || piece.node.kind === 'kernel';
      const positions =
        donation && isKernel ? soleUses(inputs).filter((k) => lastUse.get(inputs[k].id) === i) : undefined;
      const handovers = (positions ?? []).flatMap((k) => {
        const read = replaced!.get(inputs[k].id);
        return read && read.assignedAt > i ? { handle: read.handle, id: inputs[k].id } : [];
      });
      this.#stages.push({ piece: prepare(piece, positions && new Set(positions)), lastUses: lastUses[i], handovers });
    });
    return this;
  }

  /** Borrows the inputs, or disposes of those that are donated, and hands over the outputs. */
  run(inputs: readonly TensorHandle[]): TensorHandle[] {
    const { graph, constants } = this;
    const given = new Map(graph.inputs.map(({ id }, i) => [id, inputs[i]]));
    const made = new Map<number, TensorHandle>();
    for (const i of this.donation?.inputs ?? []) {
      made.set(graph.inputs[i].id, inputs[i].share());
      inputs[i].dispose();
    }
    const valueOf = (id: number): TensorHandle => made.get(id) ?? given.get(id) ?? constants.get(id)!;
    const emptied: Emptied[] = [];
    try {
      for (const { piece, lastUses, handovers } of this.#stages) {
        for (const { handle, id } of handovers) {
          const cell = valueOf(handle).storage.cell!;
          if (cell.value?.storage !== valueOf(id).storage) continue;
          emptied.push({ cell, id, old: cell.value });
          setValue(cell, undefined);
        }
        runPiece(this.runtime, piece, valueOf).forEach((output, k) => made.set(piece.outputs[k].id, output));
        for (const id of lastUses) {
          made.get(id)!.dispose();
          made.delete(id);
        }
      }
      return graph.outputs.map((output) => viewOf(valueOf(output.id), output));
    } catch (error) {
      for (const each of emptied) refill(each, made.has(each.id), error);
      throw error;
    } finally {
      for (const tensor of made.values()) tensor.dispose();
    }
  }

  dispose(): void {
    for (const { piece } of this.#stages.splice(0)) piece.dispose?.();
  }
}

interface Emptied {
  readonly cell: Cell;
  readonly id: number;
  readonly old: NonNullable<Cell['value']>;
}

/** After a failed run. A piece that throws has written nothing, so only a value that an earlier one took is lost. */
function refill({ cell, old: { storage, shape } }: Emptied, isIntact: boolean, cause: unknown): void {
  if (cell.value) return;
  if (isIntact) return setValue(cell, { storage: storage.retain(), shape });
  const lost = new Storage(storage.device, storage.bytes, 'kernel');
  const message = "The variable's value was donated to a call that then failed. Assign it, or restore a checkpoint.";
  lost.error = new StatusError('FAILED_PRECONDITION', message, { cause });
  setValue(cell, { storage: lost, shape });
}

/** Positions of the inputs whose value is given only once. */
function soleUses(inputs: readonly GraphInput[]): number[] {
  const positions = new Map<number, number>();
  inputs.forEach(({ id }, i) => positions.set(id, positions.has(id) ? -1 : i));
  return [...positions.values()].filter((i) => i >= 0);
}

/** The values read from a variable whose next use is an assignment. */
function replacedReads(pieces: readonly Piece[]): Map<number, { handle: number; assignedAt: number }> {
  const replaced = new Map<number, { handle: number; assignedAt: number }>();
  const reads = new Map<number, number>();
  pieces.forEach((piece, i) => {
    const node = 'node' in piece && piece.node.kind === 'variable' ? piece.node : undefined;
    for (const { id: handle, dtype } of endsOf(piece).inputs) {
      if (dtype !== 'resource') continue;
      // A custom device's handle may stand for any variable.
      if (!node) reads.clear();
      if (node?.name === 'AssignVariableOp' && reads.has(handle))
        replaced.set(reads.get(handle)!, { handle, assignedAt: i });
      if (node?.name === 'ReadVariableOp') reads.set(handle, node.outputs[0].id);
      else reads.delete(handle);
    }
  });
  return replaced;
}
