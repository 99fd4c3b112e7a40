// An ONNX model as a function from named inputs to named outputs.
import {
  allocate,
  checkValue,
  formatSpec,
  invalid,
  option,
  show,
  StatusError,
  type Context,
  type Operand,
  type Tensor,
} from '../../../sdk/index.js';
import {
  feedsRule,
  guardFixedBatch,
  prefixed,
  Program,
  programCache,
  readInts,
  runPlaced,
  toFeed,
  type GraphInputInfo,
  type Run,
} from '../../importer/index.js';
import type { Constants } from './constants.js';
import { Execution } from './execute.js';
import { describe, storedOf, type Edge, type Graph } from './graph.js';
import { lacksDtype, Planner, type Plan } from './plan.js';
import { isSupported } from './stored-tensor.js';
import { Value } from './value.js';

const FEEDS = feedsRule('input');

/** A program whose traces are specialized to the values of those small inputs that decide a branch or a shape. */
class ModelProgram extends Program<Plan> {
  readonly #specialization: { readonly wanted: Set<Edge>; readonly values: Map<Edge, Value> };

  constructor(ctx: Context, planner: Planner, plan: Plan, constants: Constants, compiles: boolean) {
    const specialization = { wanted: new Set<Edge>(), values: new Map<Edge, Value>() };
    super(ctx, plan, compiles, (run: Run) => new Execution(ctx, planner, constants, specialization, run).runMain(plan));
    this.#specialization = specialization;
  }

  override run(device: string, feeds: Tensor[]): Tensor[] {
    const { wanted, values } = this.#specialization;
    for (;;) {
      values.clear();
      for (const edge of wanted) {
        const value = knownOf(feeds[this.plan.feeds.indexOf(edge)]);
        if (value) values.set(edge, value);
      }
      const { size } = wanted;
      try {
        return super.run(device, feeds, [...wanted].map((edge) => values.get(edge)?.data.join() ?? '?').join(' '));
      } catch (error) {
        if (wanted.size === size) throw error;
      }
    }
  }
}

/** Undefined if it cannot be read now, as when the model is itself inside a trace. */
function knownOf(tensor: Tensor): Value | undefined {
  try {
    const { dtype, shape } = tensor;
    const numbers = readInts(tensor);
    if (!numbers.every(Number.isSafeInteger)) return undefined;
    const data = allocate(dtype, numbers.length);
    numbers.forEach((number, i) => (data[i] = dtype === 'int64' ? BigInt(number) : number));
    return new Value(storedOf({ dtype, shape, data }));
  } catch {
    return undefined;
  }
}

export class OnnxModel implements Disposable {
  /** What `run` must be given. */
  readonly inputs: readonly GraphInputInfo[];
  readonly outputs: readonly string[];
  /** The initializers. `run` may be given a tensor or a variable in place of any. */
  readonly weights: readonly GraphInputInfo[];
  /** What the exporter noted, such as the names of classes. */
  readonly metadata: Readonly<Record<string, string>>;
  readonly #ctx: Context;
  readonly #compiles: boolean;
  readonly #programs = programCache<ModelProgram>();
  readonly #declared: ReadonlyMap<string, GraphInputInfo>;
  #parts: { readonly graph: Graph; readonly constants: Constants } | undefined;

  /** @internal Programs call `loadOnnx`. */
  constructor(
    ctx: Context,
    graph: Graph,
    constants: Constants,
    metadata: Readonly<Record<string, string>>,
    compiles: boolean,
  ) {
    const listed = graph.proto.input.map(describe);
    this.inputs = Object.freeze(listed.filter((_, i) => !graph.inputs[i].stored));
    this.outputs = Object.freeze(graph.outputs.map(({ name }) => name));
    const stored = [...graph.edges.values()].filter((edge) => edge.stored);
    this.weights = Object.freeze(
      stored.map(({ name, stored }) => Object.freeze({ name, ...stored!.spec, optional: true })),
    );
    this.metadata = Object.freeze(metadata);
    this.#declared = new Map([...this.weights, ...listed].map((info) => [info.name, info]));
    this.#ctx = ctx;
    this.#compiles = compiles;
    this.#parts = { graph, constants };
    this.#programFor(this.inputs.map(({ name }) => name).sort(), this.outputs);
  }

  /**
   * Runs the nodes that the outputs need, and returns at once. Any value of the graph can be fed or fetched by its name.
   * @param fetches Default: `outputs`.
   */
  run(
    feeds: Readonly<Record<string, Operand>> = {},
    fetches: readonly string[] = this.outputs,
  ): Record<string, Tensor> {
    const ctx = this.#ctx;
    checkValue('run', 'feeds', feeds, FEEDS);
    checkValue('run', 'the list of fetches', fetches, option.listOf(option.string));
    try {
      const [names, unique] = [Object.keys(feeds).sort(), [...new Set(fetches)]];
      const program = this.#programFor(names, unique);
      // The compiled graphs have captured those uploads.
      if (this.#parts!.constants.kept.dropFailedUploads())
        for (const each of this.#programs.values()) each.dropTraces();
      const [values, inputs] = [names.map((name) => feeds[name]), names.map((name) => this.#declared.get(name))];
      const results = runPlaced(ctx, values, (device) => {
        const tensors = names.map((name, i) => checkEven(name, toFeed(ctx, name, values[i], inputs[i])));
        return guardFixedBatch(inputs, tensors, 'export it with a dynamic batch axis', () =>
          program.run(device, tensors),
        );
      });
      return Object.fromEntries(unique.map((name, i) => [name, results[i]]));
    } catch (cause) {
      throw prefixed('run', cause);
    }
  }

  /** Frees the weights on every device, and the compiled graphs. */
  dispose(): void {
    this.#programs.clear();
    this.#parts?.constants.dispose();
    this.#parts = undefined;
  }

  [Symbol.dispose](): void {
    this.dispose();
  }

  #programFor(feeds: readonly string[], fetches: readonly string[]): ModelProgram {
    if (!this.#parts) throw new StatusError('FAILED_PRECONDITION', 'the model was disposed. Load it again.');
    const key = JSON.stringify([feeds, fetches]);
    const known = this.#programs.get(key);
    if (known) return known;
    const { graph, constants } = this.#parts;
    const planner = new Planner(this.#ctx, new Set(feeds.map((name) => this.#find(name, 'feed'))));
    const outputs = graph.proto.output.filter(({ type }) => type).map(describe);
    for (const [what, infos, names] of [
      ['input', this.inputs, feeds],
      ['output', outputs, fetches],
    ] as const) {
      for (const { name, dtype } of infos)
        if (!isSupported(dtype) && dtype !== 'undefined' && names.includes(name))
          planner.refuse(what, name, lacksDtype(dtype));
    }
    const plan = planner.plan(
      graph,
      fetches.map((name) => this.#find(name, 'fetch')),
    );
    return this.#programs.set(key, new ModelProgram(this.#ctx, planner, plan, constants, this.#compiles));
  }

  #find(name: string, use: 'feed' | 'fetch'): Edge {
    const edge = this.#parts!.graph.edges.get(name);
    if (edge) return edge;
    const choices =
      use === 'feed' ? `inputs are ${show(this.inputs.map(({ name }) => name))}` : `outputs are ${show(this.outputs)}`;
    throw new StatusError('NOT_FOUND', `there is no ${show(name)} to ${use}. The model's ${choices}.`);
  }
}

/** Shape arithmetic is done once for all the parts of a parallel tensor. */
function checkEven(name: string, feed: Tensor): Tensor {
  if (!feed.shape.includes(-1)) return feed;
  throw invalid(
    `the parts of feed ${show(name)} differ in shape: it is ${formatSpec(feed)}. Give equal parts, or use shardedInference or a mesh.`,
  );
}
