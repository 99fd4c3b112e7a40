// Issues a plan's ops, under a trace or eagerly.
import {
  invalid,
  isFloat,
  isNarrow,
  sizeOf,
  StatusError,
  statusOf,
  type Context,
  type Tensor,
} from '../../../sdk/index.js';
import { add, identity } from '../../../sdk/ops/index.js';
import { atNode, readInts, type Run, type Stored } from '../../importer/index.js';
import { Call, itemsOf, type Rule, type Runner } from './call.js';
import type { Constants } from './constants.js';
import type { Fused } from './fusions.js';
import type { Edge, Graph, Node } from './graph.js';
import { graphsOf, labelOf, lacksDtype, type Plan, type Planner, type Step } from './plan.js';
import { isFoldable } from './rules/index.js';
import { isSupported } from './stored-tensor.js';
import { arrange, tensorsIn, Value, type Item } from './value.js';

/** The most elements in an input whose values may be part of a trace's signature. */
const MAX_SPECIALIZED_ELEMENTS = 16;
/** A smaller matrix of weights is widened once, on the host. */
const MIN_NARROW_ELEMENTS = 1 << 12;

/** The inputs for whose values there is a trace each. */
export interface Specialization {
  /** An execution adds to them, and then fails. */
  readonly wanted: Set<Edge>;
  readonly values: ReadonlyMap<Edge, Value>;
}

/** The values of one run of a graph. Op by op, it frees each tensor that it has made once no value holds that. */
class Frame {
  readonly values = new Map<Edge, Item>();
  readonly #holders = new Map<Tensor, number>();

  constructor(readonly outer: Frame | undefined) {}

  find(edge: Edge): Item | undefined {
    return this.values.has(edge) ? this.values.get(edge) : this.outer?.find(edge);
  }

  holds(tensor: Tensor): boolean {
    return tensorsIn([...this.values.values()]).includes(tensor) || (this.outer?.holds(tensor) ?? false);
  }

  /** Gives a node's results their names, and returns those that got one. One output may be fed while another is needed. */
  name({ outputs }: Node, results: readonly Item[]): Item[] {
    return results.filter(
      (result, i) => outputs[i] && !this.values.has(outputs[i]) && this.values.set(outputs[i], result),
    );
  }

  /** @param own The tensors among them that are new. */
  retain(items: readonly Item[], own: readonly Tensor[]): void {
    for (const tensor of own) this.#holders.set(tensor, 0);
    for (const tensor of tensorsIn(items))
      if (this.#holders.has(tensor)) this.#holders.set(tensor, this.#holders.get(tensor)! + 1);
  }

  release(items: readonly (Item | undefined)[]): void {
    for (const tensor of tensorsIn(items)) {
      const holders = this.#holders.get(tensor) ?? 0;
      if (holders > 1) this.#holders.set(tensor, holders - 1);
      else if (this.#holders.delete(tensor)) tensor.dispose();
    }
  }
}

/** One run. Its caller's `tidy` frees what a failure leaves behind. */
export class Execution implements Runner {
  readonly isTraced: boolean;
  readonly #run: Run;
  /** The weights that it has borrowed. */
  readonly #uploads = new Set<Tensor>();
  #frame: Frame | undefined;
  #draws = 0;

  constructor(
    readonly ctx: Context,
    readonly planner: Planner,
    readonly constants: Constants,
    readonly specialization: Specialization,
    run: Run,
  ) {
    this.#run = run;
    this.isTraced = run.isTraced;
  }

  /** Returns new handles. */
  runMain(plan: Plan): Tensor[] {
    const { ctx } = this;
    const { feeds } = this.#run;
    const results = this.#runPlan(
      plan,
      plan.feeds.map((edge, i) => this.specialization.values.get(edge) ?? new Value(feeds[i])),
    );
    const taken = new Set(feeds);
    return results.map((item, i) => {
      if (!(item instanceof Value))
        throw new StatusError(
          'UNIMPLEMENTED',
          `${plan.fetches[i].name} is ${lacksDtype('a sequence or an optional, which')}`,
        );
      const tensor = item.known ? this.upload(ctx, item.known) : arrange(item.tensor!, item.order, undefined);
      const isOwn = !taken.has(tensor) && !this.#uploads.has(tensor);
      taken.add(tensor);
      return isOwn ? tensor : ctx.device(tensor.device, () => identity(tensor));
    });
  }

  run(graph: Graph, inputs: readonly Item[]): Item[] {
    if (inputs.length !== graph.inputs.length)
      throw invalid(`it gives ${inputs.length} values to a graph of ${graph.inputs.length} inputs.`);
    return this.#runPlan(this.planner.planOf(graph), inputs);
  }

  sizeOf(graph: Graph): number {
    return this.planner.planOf(graph).size;
  }

  isBorrowed(tensor: Tensor): boolean {
    return this.#uploads.has(tensor) || this.#frame!.holds(tensor);
  }

  upload(ctx: Context, stored: Stored): Tensor {
    const tensor = this.constants.tensorOf(ctx, stored);
    if (ctx === this.ctx && this.constants.isKept(stored)) this.#uploads.add(tensor);
    return tensor;
  }

  seed(): Tensor {
    return add(this.#run.seed!, [0, this.#draws++]);
  }

  read(tensor: Tensor, edge: Edge | undefined): number[] {
    if (tensor.context === this.ctx) this.specialize(edge);
    return readInts(tensor);
  }

  specialize(edge: Edge | undefined): void {
    const { wanted } = this.specialization;
    const inputs = edge && this.isTraced ? this.#smallInputsBehind(edge) : undefined;
    if (!inputs?.some((input) => !wanted.has(input))) return;
    for (const input of inputs) wanted.add(input);
    throw new StatusError('ABORTED', 'it needs the values of an input.');
  }

  /** The model's inputs that the edge's values depend on. Undefined unless they are all small, and no floats. */
  #smallInputsBehind(start: Edge): Edge[] | undefined {
    const [found, edges] = [[] as Edge[], new Set([start])];
    for (const edge of edges) {
      const item = this.#frame!.find(edge);
      const value = item instanceof Value ? item : undefined;
      if (value ? value.known : edge.stored) continue;
      if (this.planner.fed.has(edge)) {
        if (isFloat(value!.dtype) || value!.dtype === 'string' || sizeOf(value!.shape) > MAX_SPECIALIZED_ELEMENTS)
          return undefined;
        found.push(edge);
      } else if (!edge.node || edge.node.op.startsWith('Random')) return undefined;
      else {
        const captures = graphsOf(edge.node).flatMap((graph) => this.planner.planOf(graph).captures);
        for (const input of [...edge.node.inputs, ...captures]) if (input) edges.add(input);
      }
    }
    return found;
  }

  /** Borrows the inputs. The results' new tensors belong to the current `tidy`. */
  #runPlan({ feeds, steps, fetches }: Plan, inputs: readonly (Item | undefined)[]): Item[] {
    const frame = (this.#frame = new Frame(this.#frame));
    try {
      feeds.forEach((edge, i) => frame.values.set(edge, inputs[i]!));
      for (const step of steps) {
        try {
          if (this.isTraced) frame.name(step.node, this.#runStep(step));
          else this.#runAndFree(step, frame, feeds);
        } catch (error) {
          throw atNode(step.node, error instanceof StatusError ? error : notAsDefined(error));
        }
      }
      return fetches.map((edge) => this.#itemOf(edge));
    } finally {
      this.#frame = frame.outer;
    }
  }

  #itemOf(edge: Edge): Item {
    const item = this.#frame!.find(edge);
    if (item !== undefined) return item;
    const { dtype } = edge.stored!.spec;
    if (!isSupported(dtype)) throw new StatusError('UNIMPLEMENTED', lacksDtype(dtype));
    return new Value(this.constants.keep(edge.stored!));
  }

  #runStep({ node, rule }: Step): Item[] {
    if (typeof rule === 'string') throw new StatusError('UNIMPLEMENTED', `${labelOf(node)} cannot run. ${rule}`);
    const inputs = node.inputs.map((edge) => edge && this.#itemOf(edge));
    const results = this.#fold(node, rule, inputs) ?? this.#apply(node, rule, inputs);
    if (node.outputs.slice(results.length).some(Boolean))
      throw invalid(`it has ${node.outputs.length} outputs, but ${node.op} gives ${results.length}.`);
    return results.map((result, i) => (node.outputs[i] ? result : null));
  }

  #runAndFree(step: Step, frame: Frame, feeds: readonly Edge[]): void {
    let results!: Item[];
    const made = this.ctx.tidy(() => tensorsIn((results = this.#runStep(step))), { spareDevices: true });
    const own = made.filter((tensor) => !this.isBorrowed(tensor));
    frame.retain(frame.name(step.node, results), own);
    const ended = step.frees.filter((edge) => edge.node && !feeds.includes(edge));
    frame.release(ended.map((edge) => frame.values.get(edge)));
    for (const edge of ended) frame.values.delete(edge);
  }

  #apply(node: Node, rule: Rule, inputs: readonly (Item | undefined)[]): Item[] {
    const results = rule(new Call(this.ctx, this, node, inputs));
    return results === undefined ? this.#runPlan(this.planner.unfused(node as Fused), inputs) : itemsOf(results);
  }

  /** Computes a node of known inputs on the host. */
  #fold(node: Node, rule: Rule, inputs: readonly (Item | undefined)[]): Item[] | undefined {
    if (!inputs.every((input) => input === undefined || (input instanceof Value && input.known))) return undefined;
    if (!isFoldable(node.op) || staysNarrow(node, inputs[0] as Value)) return undefined;
    const stored = (inputs as (Value | undefined)[]).flatMap((input) => input?.known ?? []);
    const compute = (ctx: Context): Tensor[] => {
      const call = new Call(ctx, this, node, inputs);
      return itemsOf(rule(call)!).map((item) => call.tensorOf(item as Value));
    };
    return this.constants.fold(node, '', stored, compute)?.map((each) => new Value(each));
  }
}

/** A product reads narrow weights where they lie, so the node that widens them is left to the device. */
function staysNarrow({ op }: Node, x: Value | undefined): boolean {
  if (!x || (op !== 'Cast' && op !== 'DequantizeLinear')) return false;
  return x.rank === 2 && (isNarrow(x.dtype) || x.dtype === 'uint8') && sizeOf(x.shape) >= MIN_NARROW_ELEMENTS;
}

function notAsDefined(cause: unknown): StatusError {
  const message = `its inputs or attributes are not as ONNX defines them (${statusOf(cause).message}).`;
  return new StatusError('INVALID_ARGUMENT', message, { cause });
}
