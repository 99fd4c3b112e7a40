// The steps from some feeds to some fetches, or the list of all that is unsupported on the way.
import { nameOfType, RECORDS } from '../../formats/tensorflow/index.js';
import {
  bytesOf,
  invalid,
  LIMITS,
  show,
  StatusError,
  statusOf,
  type Attrs,
  type Context,
  type TensorSpec,
} from '../../sdk/index.js';
import { atNode, checkHeap, Constant, Weights } from '../importer/index.js';
import { isMerge, isSwitch, outputOf, type Frames, type Joined, type Node, type Output, type Part } from './body.js';
import { sidesOf, type CondNode } from './conds.js';
import { joinLoops, type LoopNode } from './frames.js';
import { calledBy, functionBodyOf, liveVariables, type FunctionBody } from './functions.js';
import type { Library } from './library.js';
import { findListOp } from './lists/ops.js';
import { attrsOf } from './node-attrs.js';
import type { DeviceChooser } from './node-devices.js';
import { orderOf } from './order.js';
import { checkNodeCount } from './parse.js';
import { isVariableOp, remedyFor, VARIABLES } from './remedies.js';
import { findRewrite, isRandom } from './rewrites/index.js';
import {
  calleesOf,
  certainSteps,
  isRefused,
  loopAction,
  refuse,
  type Action,
  type Plan,
  type PlannedNode,
} from './steps.js';
import { StoredTensor } from './stored-tensor.js';

/** A step's action, with its inputs and results if those are not the node's. */
type Planned = Pick<PlannedNode, 'action'> & Partial<Pick<PlannedNode, 'inputs' | 'gives'>>;

/** Where a part is. */
interface Place {
  /** Those of the graph or function that it is in. */
  readonly loops: Joined<LoopNode>;
  readonly inFunction: boolean;
  /** The calls, branches and loops around it. */
  readonly depth: number;
}

/** Ops that may be given a list or an array, and pass it on. */
const COPIES = new Set(['Identity', 'IdentityN', 'RefIdentity', 'Snapshot', 'StopGradient']);
const MAX_DEPTH = 100;
/** Heap bytes for a step and for each of its inputs, while it is planned and run. */
const PLAN_BYTES = { step: 500, input: 100 };
/** A Const may give one value for a whole tensor, so a small file can claim any amount. */
const MAX_CONSTANT_BYTES = 2 ** 32;

/** A plugin may define an op of its own under the name of a standard composite one. */
export function isPluginOp(ctx: Context, op: string): boolean {
  const [record, standard] = [ctx.findOp(op), RECORDS.get(op)];
  return record !== undefined && (!standard || (standard.composite === true && record !== standard));
}

export const isPlaceholder = ({ def }: Node): boolean => /^Placeholder(V2)?$/.test(def.op);

export class Planner {
  readonly weights = new Weights<Node>();
  readonly #attrs = new Map<Node, Attrs>();
  readonly #functions = new Map<string, FunctionBody>();
  #constantBytes = 0;
  /** For the plan that is being made: its functions, by their names and what is wanted of them. */
  #calls = new Map<string, Plan>();
  #unfed: Node[] = [];
  /** The functions that are being planned, one inside another. */
  readonly #open = new Set<FunctionBody>();

  constructor(
    readonly ctx: Context,
    readonly library: Library,
    readonly deviceOf: DeviceChooser,
  ) {}

  plan(frames: Frames, feeds: readonly Output[], fetches: readonly Output[]): Plan {
    [this.#calls, this.#unfed] = [new Map<string, Plan>(), []];
    const part = { feeds, fetches, targets: [] };
    const plan = this.#plan(part, { loops: joinLoops(frames, part), inFunction: false, depth: 0 });
    if (plan.isRefused) refuse('the fetches need unsupported ops.', certainSteps(plan));
    if (this.#unfed.length === 0) return plan;
    const names = new Set(this.#unfed.map((node) => outputOf(node).name));
    throw invalid(`the fetches need ${show([...names])}. Feed each of these placeholders.`);
  }

  /** Cached by node, so that plans share their uploads. */
  constantOf(node: Node): Constant {
    let constant = this.weights.get(node);
    if (constant) return constant;
    const { value } = node.def.attr;
    if (value?.value !== 'tensor') throw invalid('it has no value.');
    constant = new Constant(new StoredTensor(value), this.deviceOf(node.def));
    this.#countBytes(constant);
    this.weights.set(node, constant);
    return constant;
  }

  dispose(): void {
    this.weights.dispose();
    this.#attrs.clear();
    this.#functions.clear();
  }

  #countBytes<T extends { readonly spec: TensorSpec }>(constant: T): T {
    if (this.#constantBytes + bytesOf(constant.spec) > MAX_CONSTANT_BYTES)
      throw new StatusError(
        'RESOURCE_EXHAUSTED',
        'with it the constants claim over 4 GiB, the limit. Split the model.',
      );
    this.#constantBytes += bytesOf(constant.spec);
    return constant;
  }

  /** Cached by node, so that plans share their lists and tensors. */
  #attrsOf(node: Node): Attrs {
    const attrs = this.#attrs.get(node) ?? attrsOf(node.def, (attr) => this.#countBytes(new StoredTensor(attr)));
    this.#attrs.set(node, attrs);
    return attrs;
  }

  #plan(part: Part, place: Place): Plan {
    const { feeds, fetches } = part;
    const { order, conds } = orderOf(part, place.loops);
    const inputs = order.flatMap((node) => node.inputs);
    checkHeap(`a plan of ${order.length} steps`, order.length * PLAN_BYTES.step + inputs.length * PLAN_BYTES.input);
    const used = new Set([...inputs, ...fetches].map(({ name }) => name));
    const steps: PlannedNode[] = [];
    const lastUses = new Map<string, number>();
    let [size, random] = [0, false];
    for (const node of order) {
      const { action, inputs = node.inputs, gives } = this.#tryNode(node, place, used);
      const callees = calleesOf(action);
      checkNodeCount((size += callees.reduce((total, callee) => total + callee.size, 1)));
      random ||= isRandom(node.def.op) || callees.some((callee) => callee.isRandom);
      for (const { name } of inputs) lastUses.set(name, steps.length);
      const device = 'gives' in node ? undefined : this.deviceOf(node.def);
      steps.push({ node, action, inputs, gives, device, isCertain: conds.isCertain(node) });
    }
    for (const { name } of fetches) lastUses.set(name, steps.length);
    return { feeds, steps, fetches, lastUses, size, isRandom: random, isRefused: steps.some(isRefused) };
  }

  /** @param used The names of the outputs that the plan takes. */
  #tryNode(node: Node, place: Place, used: ReadonlySet<string>): Planned {
    try {
      return this.#planControl(node, place, used) ?? { action: this.#actionOf(node, place) };
    } catch (error) {
      const { code, message } = statusOf(error);
      if (code !== 'UNIMPLEMENTED') throw atNode(node, error);
      return { action: { kind: 'refused', why: message } };
    }
  }

  /** For a call, a cond or a loop. It computes only the results that are used. */
  #planControl(node: Node | CondNode | LoopNode, place: Place, used: ReadonlySet<string>): Planned | undefined {
    const inner = (part: Part): Plan => this.#plan(part, inside(place));
    if ('loop' in node) {
      const { test, body, results } = node.loop;
      return { action: loopAction({ test: inner(test), body: inner(body), results }), gives: node.gives };
    }
    if ('branches' in node)
      return {
        action: { kind: 'branch', branches: node.branches.map(inner), byIndex: node.byIndex },
        gives: node.gives,
      };

    const { op } = node.def;
    const called = this.library.has(op) ? { kind: 'call' as const, names: [op] } : calledBy(node.def);
    if (!called) return undefined;
    const { kind, names } = called;
    const functions = names.map((name) => this.#functionNamed(name));
    const count = functions.at(-1)?.fetches.length;
    if (count === undefined || (kind !== 'loop' && functions.some(({ fetches }) => fetches.length !== count)))
      throw invalid('it needs branches that give the same number of results.');
    const wanted = [...functions.at(-1)!.fetches.keys()].filter((i) => used.has(outputOf(node, i).name));
    const gives = wanted.map((i) => outputOf(node, i));
    if (kind !== 'loop') {
      const plans = functions.map((f) => this.#planFunction(f, f.feeds, pick(f.fetches, wanted), place));
      if (kind === 'call') return { action: { kind, plan: plans[0] }, gives };
      return { action: { kind: 'branch', branches: plans, byIndex: kind === 'case' }, gives };
    }
    const [test, body] = functions;
    const live = liveVariables(test, body, node.inputs.length, wanted);
    const [tested, positions] = [pick(test.feeds, live), new Map(live.map((variable, i) => [variable, i]))];
    const action = loopAction({
      test: this.#planFunction(test, tested, [...test.fetches, ...tested], place),
      body: this.#planFunction(body, pick(body.feeds, live), pick(body.fetches, live), place),
      results: wanted.map((variable) => positions.get(variable)!),
    });
    return { action, inputs: pick(node.inputs, live), gives };
  }

  #actionOf(node: Node, { inFunction }: Place): Action {
    const { op, attr } = node.def;
    if (op === 'Const') return { kind: 'constant', constant: this.constantOf(node) };
    if (isSwitch(node)) {
      const sides = sidesOf(node);
      if (sides >= 1 && sides <= LIMITS.listLength) return { kind: 'switch', sides, byIndex: op === '_SwitchN' };
      throw invalid(`it has ${sides} outputs. Give it from 1 to ${LIMITS.listLength}.`);
    }
    if (isMerge(node)) return { kind: 'merge' };
    const holdsHandles = (types: readonly (number | undefined)[]): boolean =>
      types.some((type) => ['variant', 'resource'].includes(nameOfType(type)));
    if (op === 'LoopCond' || (COPIES.has(op) && holdsHandles(attr.T?.list?.type ?? [attr.T?.type])))
      return { kind: 'forward' };
    if (isPlaceholder(node)) {
      if (this.#attrsOf(node).dtype === 'resource') return { kind: 'refused', why: VARIABLES };
      this.#unfed.push(node);
      return { kind: 'forward' };
    }
    const isPlugins = !isVariableOp(op) && isPluginOp(this.ctx, op);
    const record = isPlugins ? undefined : RECORDS.get(op);
    const apply = isPlugins ? undefined : findListOp(op);
    if (!isPlugins && !record && !apply && !findRewrite(op, {})) return { kind: 'refused', why: remedyFor(op) };
    const attrs = this.#attrsOf(node);
    if (apply) return { kind: 'list', attrs, apply };
    const rewrite = isPlugins ? undefined : findRewrite(op, attrs);
    if (rewrite) return { kind: 'rewrite', attrs, rewrite };
    for (const [name, value] of record ? Object.entries(attrs) : []) {
      const def = Object.hasOwn(record!.attrs, name) ? record!.attrs[name] : undefined;
      if (!def) throw new StatusError('UNIMPLEMENTED', `attribute ${show(name)} is unknown. Strip default attributes.`);
      if (def.allowed && ![value].flat().every((dtype) => def.allowed!.includes(dtype as never)))
        throw new StatusError(
          'UNIMPLEMENTED',
          `${name} = ${show(value)} is not supported. Use ${def.allowed.join(', ')}.`,
        );
      def.check(value, name);
    }
    return { kind: 'op', attrs, outputsAreUnnamed: !record && inFunction };
  }

  #functionNamed(name: string | undefined): FunctionBody {
    const definition = this.library.get(name!);
    if (!definition) throw invalid(`it calls ${show(name)}, which is not in the library. The file may be truncated.`);
    const body = this.#functions.get(name!) ?? functionBodyOf(definition, this.library);
    this.#functions.set(name!, body);
    return body;
  }

  #planFunction(f: FunctionBody, feeds: readonly Output[], fetches: readonly Output[], place: Place): Plan {
    const key = JSON.stringify([f.name, ...[feeds, fetches].map((outputs) => outputs.map(({ name }) => name))]);
    const known = this.#calls.get(key);
    if (known) return known;
    if (this.#open.has(f) || place.depth >= MAX_DEPTH)
      throw invalid(`calls of ${show(f.name)} form a cycle, or nest over ${MAX_DEPTH} deep. Unroll them.`);
    const part = { feeds, fetches, targets: f.targets };
    this.#open.add(f);
    try {
      const plan = this.#plan(part, { loops: joinLoops(f.frames, part), inFunction: true, depth: place.depth + 1 });
      this.#calls.set(key, plan);
      return plan;
    } finally {
      this.#open.delete(f);
    }
  }
}

function pick<T>(items: readonly T[], positions: readonly number[]): T[] {
  return positions.map((i) => items[i]);
}

function inside(place: Place): Place {
  if (place.depth < MAX_DEPTH) return { ...place, depth: place.depth + 1 };
  throw invalid(`calls, conds and loops nest over ${MAX_DEPTH} deep. Unroll them.`);
}
