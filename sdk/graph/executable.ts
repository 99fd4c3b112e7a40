// A traced graph, optimised, cut into pieces and ready to run.
import { StatusError } from '../base/status.js';
import { HOST_VALUE, type Graph, type GraphNode, type Piece, type PrintableGraph } from '../contract/graph.js';
import { disposeAll, type TensorHandle } from '../core/handle.js';
import type { Runtime } from '../core/runtime.js';
import type { Cell } from '../core/storage.js';
import type { GraphBuilder } from './builder.js';
import { fuseCasts } from './passes/cast-fusion.js';
import { mergeCommonSubexpressions } from './passes/common-subexpressions.js';
import { foldConstants } from './passes/constant-folding.js';
import { removeDeadCode } from './passes/dead-code.js';
import { fuse } from './passes/fusion.js';
import { partition } from './passes/partition.js';
import { OptimizedGraph } from './print.js';
import { prepareNode, runPiece, compileStretch, viewOf, type RunnablePiece } from './pieces.js';
import { idsUsedBy } from './uses.js';

export class Executable {
  readonly graph: PrintableGraph;
  readonly #runtime: Runtime;
  readonly #constants: Map<number, TensorHandle>;
  /** Those that outlived the trace. A gradient's graph has none, if it takes their values as inputs. */
  readonly #variables: readonly Cell[];
  readonly #pieces: RunnablePiece[] = [];
  #holders = 1;
  /** For each piece, the values that no later one needs. */
  readonly #lastUses: number[][];

  /** @param traced Made of the builder's values. */
  constructor(builder: GraphBuilder, traced: Graph, fuses: boolean) {
    const runtime = (this.#runtime = builder.runtime);
    const constants = (this.#constants = new Map<number, TensorHandle>());
    for (const id of idsUsedBy(traced))
      if (builder.constants.has(id)) constants.set(id, builder.constants.get(id)!.share());
    const usesVariables = traced.nodes.some(({ inputs }) => inputs.some(({ dtype }) => dtype === 'resource'));
    this.#variables = usesVariables ? [...builder.variables].filter(({ disposed }) => !disposed) : [];
    try {
      const graph = this.#optimise(traced, builder, fuses);
      const pieces = partition(graph, (node) => compiles(runtime, node));
      for (const piece of pieces) this.#pieces.push(prepare(runtime, piece));
      const lastUse = new Map<number, number>();
      this.#pieces.forEach((piece, i) => [...piece.outputs, ...piece.inputs].forEach(({ id }) => lastUse.set(id, i)));
      for (const { id } of graph.outputs) lastUse.set(id, -1);
      for (const [id, tensor] of constants) if (!lastUse.has(id) && constants.delete(id)) tensor.dispose();
      const borrowed = new Set([HOST_VALUE, ...constants.keys(), ...graph.inputs.map(({ id }) => id)]);
      this.#lastUses = this.#pieces.map(() => []);
      for (const [id, i] of lastUse) if (i >= 0 && !borrowed.has(id)) this.#lastUses[i].push(id);
      const described = [...constants].map(([id, tensor]) => ({
        id,
        dtype: tensor.dtype,
        shape: tensor.shape,
        device: tensor.device,
        tensor,
        scalar: builder.scalars.get(id),
      }));
      this.graph = new OptimizedGraph(graph, described, pieces);
    } catch (error) {
      this.dispose();
      throw error;
    }
  }

  /** Borrows the inputs, and hands over the outputs. */
  run(inputs: readonly TensorHandle[]): TensorHandle[] {
    if (this.#variables.some(({ disposed }) => disposed)) {
      const message = 'ctx.fn: a variable that the function uses was disposed. Make a new one, and call ctx.fn again.';
      throw new StatusError('FAILED_PRECONDITION', message);
    }
    const { graph } = this;
    const given = new Map(graph.inputs.map(({ id }, i) => [id, inputs[i]]));
    const made = new Map<number, TensorHandle>();
    const valueOf = (id: number): TensorHandle => made.get(id) ?? given.get(id) ?? this.#constants.get(id)!;
    try {
      this.#pieces.forEach((piece, i) => {
        runPiece(this.#runtime, piece, valueOf).forEach((output, k) => made.set(piece.outputs[k].id, output));
        for (const id of this.#lastUses[i]) {
          made.get(id)!.dispose();
          made.delete(id);
        }
      });
      return graph.outputs.map((output) => viewOf(valueOf(output.id), output));
    } finally {
      for (const tensor of made.values()) tensor.dispose();
    }
  }

  /** It then takes one more `dispose`. */
  retain(): this {
    this.#holders++;
    return this;
  }

  dispose(): void {
    if (--this.#holders > 0) return;
    for (const piece of this.#pieces.splice(0)) piece.dispose?.();
    disposeAll([...this.#constants.values()]);
    this.#constants.clear();
  }

  #optimise(traced: Graph, builder: GraphBuilder, fuses: boolean): Graph {
    const runtime = this.#runtime;
    const constants = this.#constants;
    const evaluate = (node: GraphNode): void => {
      runPiece(runtime, prepareNode(runtime, node), (id) => constants.get(id)!).forEach((output, i) =>
        constants.set(node.outputs[i].id, output),
      );
    };
    const lean = fuseCasts(mergeCommonSubexpressions(removeDeadCode(traced)), {
      mayFuse: ({ device }) => {
        const { physical } = runtime.devices.get(device);
        return fuses && physical.fuses === true && physical.fusesCasts === true;
      },
      accepts: (node) => compiles(runtime, node),
      newId: () => builder.newId(),
    });
    return fuse(
      foldConstants(lean, (id) => constants.has(id), evaluate),
      {
        recordOf: (op) => runtime.ops.find(op)?.record,
        scalarOf: (id) => builder.scalars.get(id),
        mayFuse: ({ device }) => fuses && runtime.devices.get(device).physical.fuses === true,
        accepts: (node) => compiles(runtime, node),
      },
    );
  }
}

function compiles({ devices }: Runtime, node: GraphNode): boolean {
  const device = devices.get(node.device);
  if (!device.definition.compile || node.kind !== (device.isCustom ? 'custom' : 'kernel')) return false;
  const { physical } = device;
  return physical.compiles
    ? device.hooks.ask('compiles', () => physical.compiles!(node), node.name) === true
    : !node.kernel;
}

function prepare(runtime: Runtime, piece: Piece): RunnablePiece {
  return 'node' in piece
    ? prepareNode(runtime, piece.node)
    : compileStretch(runtime.devices.get(piece.device), piece.graph);
}
