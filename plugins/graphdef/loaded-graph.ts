// A frozen graph as a function from feeds to fetches.
import { randomInt } from 'node:crypto';
import { isMap } from 'node:util/types';
import { LruCache } from '../../kit/index.js';
import {
  checkValue,
  invalid,
  isTensor,
  isVariable,
  LIMITS,
  option,
  shortName,
  show,
  StatusError,
  statusOf,
  type Context,
  type Operand,
  type Tensor,
  type TracedFunction,
} from '../../sdk/index.js';
import { Body, outputOf, type Node, type Output } from './body.js';
import { atNode, prefixed } from './errors.js';
import { Execution } from './execute.js';
import { describePlaceholder, guardFixedBatch, toFeed, type GraphInputInfo } from './feeds.js';
import { checkHeap } from './heap.js';
import type { DeviceChooser } from './node-devices.js';
import type { ParsedGraph } from './parse.js';
import { isPlaceholder, Planner, type Plan } from './plan.js';

interface Program {
  readonly plan: Plan;
  readonly traced: TracedFunction<Tensor[], Tensor[]>;
  /** The devices on which it has proved untraceable, and runs op by op. */
  readonly eagerDevices: Set<string>;
}

/** Sets of feeds and fetches whose compiled graphs are kept. */
const MAX_PROGRAMS = 32;
/** Heap bytes for a node while it is traced and compiled. A graph with no room for that runs op by op. */
const TRACE_BYTES = 3000;
/**
 * The codes with which a trace fails when a shape or a branch depends on data, or the graph is too large. The graph then
 * runs op by op, where a failure with any other cause happens again.
 */
const UNTRACEABLE = ['FAILED_PRECONDITION', 'UNIMPLEMENTED', 'RESOURCE_EXHAUSTED'];
const NO_RESULT = /^(NoOp|Assert|Const|Placeholder.*)$/;
const FEEDS = option.rule(
  "an object such as { 'x:0': tensor }",
  (value) => option.object.accepts(value) && !isTensor(value) && !isVariable(value) && !isMap(value),
);

export class LoadedGraph implements Disposable {
  readonly inputs: readonly GraphInputInfo[];
  /** The first output of each node whose values no other node takes. */
  readonly outputs: readonly string[];
  readonly #ctx: Context;
  readonly #compiles: boolean;
  readonly #programs = new LruCache<string, Program>(MAX_PROGRAMS, ({ traced }) => traced.dispose());
  readonly #placeholders = new Map<Node, GraphInputInfo>();
  readonly #hasVersions: boolean;
  #parts: { readonly body: Body; readonly planner: Planner } | undefined;

  /** @internal Programs call `loadGraph`. */
  constructor(ctx: Context, graph: ParsedGraph, deviceOf: DeviceChooser, compiles: boolean) {
    const body = new Body(graph.node);
    const planner = new Planner(ctx, graph.library, deviceOf);
    const nodes = [...body.nodes.values()];
    for (const node of nodes) {
      if (node.def.op === 'Const') checkConstant(planner, node);
      if (isPlaceholder(node) || node.def.op === 'PlaceholderWithDefault')
        this.#placeholders.set(node, describePlaceholder(node, graph.versions?.producer ?? 0));
    }
    const used = new Set(nodes.flatMap(({ inputs }) => inputs.map(({ node }) => node)));
    const ends = nodes.filter((node) => !used.has(node) && !NO_RESULT.test(node.def.op));
    const awaited = new Set(nodes.flatMap(({ controls }) => controls));
    this.outputs = Object.freeze(ends.filter((node) => !awaited.has(node)).map((node) => outputOf(node).name));
    this.inputs = Object.freeze([...this.#placeholders.values()]);
    this.#ctx = ctx;
    this.#compiles = compiles;
    this.#hasVersions = Boolean(graph.versions);
    this.#parts = { body, planner };
  }

  /**
   * Runs the nodes that the fetches need, and returns at once. Any output of any node can be fed or fetched, as
   * `node:1`, or as `node` for its first.
   * @param fetches Default: `outputs`.
   */
  run(feeds: Readonly<Record<string, Operand>> = {}, fetches: readonly string[] = this.outputs): Tensor[] {
    const ctx = this.#ctx;
    checkValue('run', 'the feeds', feeds, FEEDS);
    checkValue('run', 'the list of fetches', fetches, option.listOf(option.string));
    try {
      const names = Object.keys(feeds).sort();
      const program = this.#programFor(names, fetches);
      // The compiled graphs have captured those uploads.
      if (this.#parts!.planner.dropFailedUploads()) for (const { traced } of this.#programs.values()) traced.dispose();
      return ctx.tidy(
        () => {
          const values = names.map((name) => feeds[name]);
          const scope = ctx.currentDevice();
          // As an op does, an unscoped graph runs where its first input that is not in host memory lives.
          const device = (scope.requested ? undefined : firstDeviceOf(values)) ?? scope.name;
          const run = (): Tensor[] => this.#runOn(device, program, values);
          return device === scope.name ? run() : ctx.device(device, run);
        },
        { spareDevices: true },
      );
    } catch (cause) {
      throw prefixed('run', cause);
    }
  }

  /** Frees the weights on every device, and the compiled graphs. */
  dispose(): void {
    this.#programs.clear();
    this.#placeholders.clear();
    this.#parts?.planner.dispose();
    this.#parts = undefined;
  }

  [Symbol.dispose](): void {
    this.dispose();
  }

  #runOn(device: string, program: Program, values: readonly Operand[]): Tensor[] {
    const inputs = program.plan.feeds.map(({ node }) => this.#placeholders.get(node));
    const feeds = program.plan.feeds.map((output, i) => toFeed(this.#ctx, output, inputs[i], values[i]));
    return guardFixedBatch(inputs, feeds, () => this.#call(device, program, [...feeds]));
  }

  #call(device: string, { plan, traced, eagerDevices }: Program, args: Tensor[]): Tensor[] {
    if (plan.isRandom) args.push(this.#ctx.tensor(Int32Array.of(randomInt(2 ** 31), randomInt(2 ** 30))));
    if (!this.#compiles || eagerDevices.has(device)) return this.#execute(plan, args);
    try {
      return traced(...args);
    } catch (error) {
      const { code } = statusOf(error);
      if (!UNTRACEABLE.includes(code)) throw error;
      const results = this.#execute(plan, args);
      // A device that is full now may have room for the next run.
      if (code !== 'RESOURCE_EXHAUSTED' || !(error as StatusError).device) eagerDevices.add(device);
      return results;
    }
  }

  #execute(plan: Plan, args: readonly Tensor[]): Tensor[] {
    return new Execution(this.#ctx, args[plan.feeds.length]).runChecked(plan, args.slice(0, plan.feeds.length));
  }

  #programFor(feeds: readonly string[], fetches: readonly string[]): Program {
    if (!this.#parts) throw new StatusError('FAILED_PRECONDITION', 'the graph was disposed. Load it again.');
    const programs = this.#programs;
    const key = JSON.stringify([feeds, fetches]);
    let program = programs.get(key);
    if (!program) {
      const fed = feeds.map((name) => this.#find(name, 'feed'));
      if (new Set(fed.map(({ name }) => name)).size < fed.length)
        throw invalid(`two of the feeds ${show(feeds)} name one tensor. Give it once.`);
      const plan = this.#parts.planner.plan(
        fed,
        fetches.map((name) => this.#find(name, 'fetch')),
      );
      const loadedGraph = (...args: Tensor[]): Tensor[] => {
        checkHeap('its trace', Math.min(plan.size, LIMITS.graphNodes) * TRACE_BYTES);
        return this.#execute(plan, args);
      };
      program = programs.set(key, { plan, traced: this.#ctx.fn(loadedGraph), eagerDevices: new Set() });
    }
    return program;
  }

  #find(name: string, use: 'feed' | 'fetch'): Output {
    const output = this.#parts!.body.find(name);
    if (output && (output.index === 0 || !this.#placeholders.has(output.node))) return output;
    const choices =
      use === 'feed' ? `inputs are ${show(this.inputs.map(({ name }) => name))}` : `outputs are ${show(this.outputs)}`;
    const hint = this.#hasVersions ? '' : ' The file has no version at its end, so it may be truncated.';
    throw new StatusError('NOT_FOUND', `there is no ${show(name)} to ${use}. The graph's ${choices}.${hint}`);
  }
}

function firstDeviceOf(values: readonly Operand[]): string | undefined {
  const devices = values.flatMap((value) => (isTensor(value) || isVariable(value) ? value.device : []));
  return devices.find((device) => shortName(device) !== 'CPU:0');
}

/** A dtype that we lack matters only if a fetch needs the node. */
function checkConstant(planner: Planner, node: Node): void {
  try {
    planner.constantOf(node);
  } catch (error) {
    if (statusOf(error).code !== 'UNIMPLEMENTED') throw atNode(node, error);
  }
}
