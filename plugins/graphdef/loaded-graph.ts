// A frozen graph as a function from feeds to fetches.
import { isTaping } from '../../kit/index.js';
import {
  checkValue,
  invalid,
  isTensor,
  isVariable,
  option,
  show,
  StatusError,
  statusOf,
  type Context,
  type Operand,
  type Tensor,
} from '../../sdk/index.js';
import {
  atNode,
  feedsRule,
  guardFixedBatch,
  prefixed,
  Program,
  programCache,
  runPlaced,
  toFeed,
  type GraphInputInfo,
  type Run,
} from '../importer/index.js';
import { Body, outputOf, type Node, type Output } from './body.js';
import { Execution } from './execute.js';
import { describePlaceholder, dtypeOfFeed } from './placeholders.js';
import type { DeviceChooser } from './node-devices.js';
import type { ParsedGraph } from './parse.js';
import { isPlaceholder, Planner } from './plan.js';
import type { Plan } from './steps.js';

const NO_RESULT = /^(NoOp|Assert|Const|Placeholder.*)$/;

/** Freezing leaves a placeholder of this name for each variable of a loop or a cond. */
const LEFT_OVER = /(^|\/)unused_control_flow_input(_\d+)?$/;

const FEEDS = feedsRule("'x:0'");

export class LoadedGraph implements Disposable {
  readonly inputs: readonly GraphInputInfo[];
  /** The first output of each node whose values no other node takes. */
  readonly outputs: readonly string[];
  readonly #ctx: Context;
  readonly #compiles: boolean;
  readonly #programs = programCache<Program<Plan>>();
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
    const ends = nodes.filter((node) => !used.has(node) && !NO_RESULT.test(node.def.op) && !body.frames.has(node));
    const awaited = new Set(nodes.flatMap(({ controls }) => controls));
    this.outputs = Object.freeze(ends.filter((node) => !awaited.has(node)).map((node) => outputOf(node).name));
    const isLeftOver = (node: Node): boolean => LEFT_OVER.test(node.name) && !used.has(node);
    this.inputs = Object.freeze([...this.#placeholders].flatMap(([node, info]) => (isLeftOver(node) ? [] : info)));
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
    checkValue('run', 'feeds', feeds, FEEDS);
    checkValue('run', 'the list of fetches', fetches, option.listOf(option.string));
    try {
      const names = Object.keys(feeds).sort();
      const values = names.map((name) => feeds[name]);
      const program = this.#programFor(names, fetches, values.some(isTaped));
      // The compiled graphs have captured those uploads.
      if (this.#parts!.planner.weights.dropFailedUploads())
        for (const each of this.#programs.values()) each.dropTraces();
      return runPlaced(ctx, values, (device) => this.#runOn(device, program, values));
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

  #runOn(device: string, program: Program<Plan>, values: readonly Operand[]): Tensor[] {
    const inputs = program.plan.feeds.map(({ node }) => this.#placeholders.get(node));
    const feeds = program.plan.feeds.map((output, i) =>
      toFeed(this.#ctx, output.name, values[i], inputs[i], inputs[i]?.dtype ?? dtypeOfFeed(output, values[i])),
    );
    return guardFixedBatch(inputs, feeds, 'freeze it with None for the batch size', () => program.run(device, feeds));
  }

  /** @param taped A loop that a tape forces to run op by op may still be compiled for other runs. */
  #programFor(feeds: readonly string[], fetches: readonly string[], taped: boolean): Program<Plan> {
    if (!this.#parts) throw new StatusError('FAILED_PRECONDITION', 'the graph was disposed. Load it again.');
    const programs = this.#programs;
    const key = JSON.stringify([feeds, fetches, taped]);
    let program = programs.get(key);
    if (!program) {
      const fed = feeds.map((name) => this.#find(name, 'feed'));
      if (new Set(fed.map(({ name }) => name)).size < fed.length)
        throw invalid(`two of the feeds ${show(feeds)} name one tensor. Give it once.`);
      const plan = this.#parts.planner.plan(
        this.#parts.body.frames,
        fed,
        fetches.map((name) => this.#find(name, 'fetch')),
      );
      const execute = ({ feeds, seed }: Run): Tensor[] => new Execution(this.#ctx, plan, seed).runChecked(feeds);
      program = programs.set(key, new Program(this.#ctx, plan, this.#compiles, execute));
    }
    return program;
  }

  #find(name: string, use: 'feed' | 'fetch'): Output {
    const { body } = this.#parts!;
    const output = body.find(name);
    if (output && body.frames.has(output.node))
      throw invalid(`${show(name)} is inside a loop. Choose a tensor before its Enter, or after its Exit, to ${use}.`);
    if (output && (output.index === 0 || !this.#placeholders.has(output.node))) return output;
    const choices =
      use === 'feed' ? `inputs are ${show(this.inputs.map(({ name }) => name))}` : `outputs are ${show(this.outputs)}`;
    const hint = this.#hasVersions ? '' : ' The file has no version at its end, so it may be truncated.';
    throw new StatusError('NOT_FOUND', `there is no ${show(name)} to ${use}. The graph's ${choices}.${hint}`);
  }
}

function isTaped(feed: Operand): boolean {
  return isVariable(feed) ? isTaping(feed.handle) : isTensor(feed) && isTaping(feed);
}

/** A dtype that we lack matters only if a fetch needs the node. */
function checkConstant(planner: Planner, node: Node): void {
  try {
    planner.constantOf(node);
  } catch (error) {
    if (statusOf(error).code !== 'UNIMPLEMENTED') throw atNode(node, error);
  }
}
