// A traced graph, optimised, cut into pieces and ready to run.
import { StatusError } from '../base/status.js';
import { type Graph, type GraphNode, type PrintableGraph } from '../contract/graph.js';
import { compilesNode } from '../core/compiler.js';
import { disposeAll, type TensorHandle } from '../core/handle.js';
import type { Runtime } from '../core/runtime.js';
import type { Cell } from '../core/storage.js';
import type { GraphBuilder } from './builder.js';
import { prepareControl, regionOf, type ControlNode } from './control.js';
import { fuseCasts } from './passes/cast-fusion.js';
import { mergeCommonSubexpressions } from './passes/common-subexpressions.js';
import { foldConstants } from './passes/constant-folding.js';
import { removeDeadCode } from './passes/dead-code.js';
import { fuse } from './passes/fusion.js';
import { partition } from './passes/partition.js';
import { foldTransposes } from './passes/transposes.js';
import { unfuse } from './passes/unfuse.js';
import { OptimizedGraph } from './print.js';
import { prepareNode, runPiece, type RunnablePiece } from './pieces.js';
import { Schedule, type Donation } from './schedule.js';
import { compileCustom, compilePhysical } from './stretch.js';
import { idsUsedBy } from './uses.js';

export interface ExecutableOptions {
  readonly fuses: boolean;
  readonly donation?: Donation;
  /** It is in a branch, which may never be taken. */
  readonly inBranch?: boolean;
}

export class Executable {
  readonly graph: PrintableGraph;
  readonly #runtime: Runtime;
  readonly #constants = new Map<number, TensorHandle>();
  /** Those that outlived the trace. A gradient's graph has none, if it takes their values as inputs. */
  readonly #variables: readonly Cell[];
  readonly #schedule: Schedule | undefined;
  /** Those of its control nodes. */
  readonly #regions: Executable[] = [];
  #holders = 1;

  /** @param traced Made of the builder's values. */
  constructor(builder: GraphBuilder, traced: Graph, options: ExecutableOptions) {
    const runtime = (this.#runtime = builder.runtime);
    const constants = this.#constants;
    for (const id of idsUsedBy(traced))
      if (builder.constants.has(id)) constants.set(id, builder.constants.get(id)!.share());
    const usesVariables = traced.nodes.some(({ inputs }) => inputs.some(({ dtype }) => dtype === 'resource'));
    this.#variables = usesVariables ? [...builder.variables].filter(({ disposed }) => !disposed) : [];
    try {
      const unfused = mergeCommonSubexpressions(removeDeadCode(traced));
      const optimised = this.#optimise(unfused, builder, options);
      const used = new Set(idsUsedBy(optimised));
      for (const [id, tensor] of constants) if (!used.has(id) && constants.delete(id)) tensor.dispose();
      const regions = new Map<GraphNode, Executable[]>();
      const nodes = optimised.nodes.map((node) => {
        if (!node.regions) return node;
        const executables = node.regions.map(
          (_, k) => this.#regions[this.#regions.push(new Executable(builder, ...regionOf(node, k, options))) - 1],
        );
        const shown = { ...node, traced: node.regions, regions: executables.map(({ graph }) => graph) };
        regions.set(shown, executables);
        return shown;
      });
      const graph = { ...optimised, nodes };
      const pieces = partition(graph, (node) => compiles(runtime, node));
      this.#schedule = new Schedule(runtime, graph, constants, options.donation);
      this.#schedule.plan(pieces, (piece, donations) => {
        if (!('node' in piece))
          return this.#compile(
            piece.device,
            options.fuses ? piece.graph : { ...piece.graph, keepsNodes: true },
            unfused,
            donations,
          );
        return regions.has(piece.node)
          ? prepareControl(runtime, piece.node as ControlNode, regions.get(piece.node)!)
          : prepareNode(runtime, piece.node, donations);
      });
      const runnable = this.#schedule.pieces;
      const shown = pieces.map((piece, i) => ('node' in piece ? piece : withDeclined(piece, runnable[i])));
      const described = [...constants].map(([id, tensor]) => ({
        id,
        dtype: tensor.dtype,
        shape: tensor.shape,
        device: tensor.device,
        tensor,
        scalar: builder.scalars.get(id),
      }));
      this.graph = new OptimizedGraph(graph, described, shown);
    } catch (error) {
      this.dispose();
      throw error;
    }
  }

  /** Borrows the inputs, or disposes of those that are donated, and hands over the outputs. */
  run(inputs: readonly TensorHandle[]): TensorHandle[] {
    if (this.#variables.some(({ disposed }) => disposed)) {
      const message = 'ctx.fn: a variable that the function uses was disposed. Make a new one, and call ctx.fn again.';
      throw new StatusError('FAILED_PRECONDITION', message);
    }
    return this.#schedule!.run(inputs);
  }

  /** It then takes one more `dispose`. */
  retain(): this {
    this.#holders++;
    return this;
  }

  dispose(): void {
    if (--this.#holders > 0) return;
    this.#schedule?.dispose();
    for (const region of this.#regions.splice(0)) region.dispose();
    disposeAll([...this.#constants.values()]);
    this.#constants.clear();
  }

  #compile(name: string, graph: Graph, unfused: Graph, donations: ReadonlySet<number> | undefined): RunnablePiece {
    const runtime = this.#runtime;
    const device = runtime.devices.get(name);
    let uncompiled: Schedule | undefined;
    const runUncompiled = (inputs: readonly TensorHandle[]): TensorHandle[] => {
      uncompiled ??= new Schedule(runtime, graph, new Map(), undefined).plan(
        unfuse(graph, unfused).map((node) => ({ node })),
        (piece) => prepareNode(runtime, (piece as { node: GraphNode }).node),
      );
      return uncompiled.run(inputs);
    };
    const stretch = {
      device,
      graph: donations ? { ...graph, donates: true } : graph,
      donations,
      constants: this.#constants,
      runUncompiled,
    };
    return device.isCustom ? compileCustom(stretch) : compilePhysical(stretch);
  }

  #optimise(unfused: Graph, builder: GraphBuilder, { fuses, inBranch }: ExecutableOptions): Graph {
    const runtime = this.#runtime;
    const constants = this.#constants;
    const evaluate = (node: GraphNode): void => {
      runPiece(runtime, prepareNode(runtime, node), (id) => constants.get(id)!).forEach((output, i) =>
        constants.set(node.outputs[i].id, output),
      );
    };
    const lean = fuseCasts(unfused, {
      mayFuse: ({ device }) => {
        const { physical } = runtime.devices.get(device);
        return fuses && physical.fuses === true && physical.fusesCasts === true;
      },
      accepts: (node) => compiles(runtime, node),
      newId: () => builder.newId(),
    });
    // An index or a divisor can make an op fail, which must not happen before its branch is taken.
    const isFoldable = (id: number): boolean =>
      constants.has(id) && !(inBranch && /^int(32|64)$/.test(constants.get(id)!.dtype));
    const folded = foldConstants(lean, isFoldable, evaluate);
    return fuse(fuses ? foldTransposes(folded, (node) => takesProduct(runtime, node)) : folded, {
      recordOf: (op) => runtime.ops.find(op)?.record,
      scalarOf: (id) => builder.scalars.get(id),
      mayFuse: ({ device }) => fuses && runtime.devices.get(device).physical.fuses === true,
      accepts: (node) => compiles(runtime, node),
    });
  }
}

function compiles({ devices }: Runtime, node: GraphNode): boolean {
  const device = devices.get(node.device);
  if (!device.definition.compile || node.regions || node.kind !== (device.isCustom ? 'custom' : 'kernel')) return false;
  return compilesNode(device, node);
}

/** Whether a device that fuses would run this product by the kernel that the node names. */
function takesProduct(runtime: Runtime, node: GraphNode): boolean {
  const device = runtime.devices.get(node.device);
  if (!device.physical.fuses || node.kernel === 'function') return false;
  const runner = device.runners.select(node, node.outputs[0].dtype);
  const isSame = typeof runner === 'string' ? device.compiler && !node.kernel : runner.kernel === node.kernel;
  return Boolean(isSame) && compiles(runtime, node);
}

/** A compiler may decline much later. Not a closure of the constructor, which would keep the builder, and so the traced function. */
function withDeclined<Shown extends object>(piece: Shown, runnable: { readonly declined?: string }): Shown {
  return Object.defineProperty({ ...piece }, 'declined', { get: () => runnable.declined });
}
