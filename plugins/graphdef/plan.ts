// The steps from some feeds to some fetches, or the list of all that is unsupported on the way.
import { RECORDS, type FunctionDef } from '../../formats/tensorflow/index.js';
import {
  bytesOf,
  invalid,
  show,
  StatusError,
  statusOf,
  type Attrs,
  type Context,
  type TensorSpec,
} from '../../sdk/index.js';
import { atNode, checkHeap, Constant, inOrder, Unsupported } from '../importer/index.js';
import { Body, outputOf, predecessorsOf, type Node, type Output } from './body.js';
import type { Library } from './library.js';
import { attrsOf } from './node-attrs.js';
import type { DeviceChooser } from './node-devices.js';
import { checkNodeCount } from './parse.js';
import { isVariableOp, remedyFor, VARIABLES } from './remedies.js';
import { findRewrite, isRandom, type Rewrite } from './rewrites/index.js';
import { StoredTensor } from './stored-tensor.js';

export type Action =
  | { readonly kind: 'constant'; readonly constant: Constant }
  | { readonly kind: 'op'; readonly attrs: Attrs; readonly outputsAreUnnamed: boolean }
  | { readonly kind: 'rewrite'; readonly attrs: Attrs; readonly rewrite: Rewrite }
  | { readonly kind: 'call'; readonly plan: Plan }
  | { readonly kind: 'if'; readonly whenTrue: Plan; readonly whenFalse: Plan }
  | { readonly kind: 'switch' }
  | { readonly kind: 'merge' };

/** One step of a plan. */
export interface PlannedNode {
  readonly node: Node;
  readonly device: string | undefined;
  readonly action: Action;
}

export interface Plan {
  readonly feeds: readonly Output[];
  readonly steps: readonly PlannedNode[];
  readonly fetches: readonly Output[];
  /** By an output's name, the last step that takes it. A fetch is taken by one past the end. */
  readonly lastUses: ReadonlyMap<string, number>;
  /** Its steps, and those of the functions that it calls. */
  readonly size: number;
  /** It needs a new seed for each run. */
  readonly isRandom: boolean;
}

const FLOW = new Map<string, 'call' | 'if' | 'switch' | 'merge'>([
  ['PartitionedCall', 'call'],
  ['StatefulPartitionedCall', 'call'],
  ['If', 'if'],
  ['StatelessIf', 'if'],
  ['Switch', 'switch'],
  ['Merge', 'merge'],
]);

const MAX_CALL_DEPTH = 100;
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
  readonly #constants = new Map<Node, Constant>();
  readonly #attrs = new Map<Node, Attrs>();
  readonly #bodies = new Map<FunctionDef, Body>();
  #constantBytes = 0;
  /** For the plan that is being made: its functions by name, null while one is itself being planned. */
  #calls = new Map<string, Plan | null>();
  #unsupported = new Unsupported();

  constructor(
    readonly ctx: Context,
    readonly library: Library,
    readonly deviceOf: DeviceChooser,
  ) {}

  plan(feeds: readonly Output[], fetches: readonly Output[]): Plan {
    [this.#calls, this.#unsupported] = [new Map<string, Plan | null>(), new Unsupported()];
    const unfed: Node[] = [];
    const plan = this.#plan(feeds, fetches, [], 0, unfed);
    this.#unsupported.throwIfAny('the fetches need unsupported ops.');
    if (unfed.length === 0) return plan;
    throw invalid(
      `the fetches need ${show(unfed.map((node) => outputOf(node).name))}. Feed each of these placeholders.`,
    );
  }

  /** Cached by node, so that plans share their uploads. */
  constantOf(node: Node): Constant {
    let constant = this.#constants.get(node);
    if (constant) return constant;
    const { value } = node.def.attr;
    if (value?.value !== 'tensor') throw invalid('it has no value.');
    constant = new Constant(new StoredTensor(value), this.deviceOf(node.def));
    this.#countBytes(constant);
    this.#constants.set(node, constant);
    return constant;
  }

  /** True if some weights had failed to reach a device, and will be sent again. */
  dropFailedUploads(): boolean {
    let dropped = false;
    for (const constant of this.#constants.values()) dropped = constant.dropFailed() || dropped;
    return dropped;
  }

  dispose(): void {
    for (const constant of this.#constants.values()) constant.dispose();
    this.#constants.clear();
    this.#attrs.clear();
    this.#bodies.clear();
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

  #plan(feeds: readonly Output[], fetches: readonly Output[], targets: Node[], depth: number, unfed: Node[]): Plan {
    const fed = new Set(feeds.map(({ name }) => name));
    const sources = (outputs: readonly Output[]): Node[] =>
      outputs.filter(({ name }) => !fed.has(name)).map(({ node }) => node);
    // As in TensorFlow, a control dependency on a placeholder that is fed is satisfied.
    const awaited = (nodes: Node[]): Node[] =>
      nodes.filter((node) => !(node.def.op.startsWith('Placeholder') && fed.has(outputOf(node).name)));
    const needsOf = (node: Node): Node[] =>
      predecessorsOf(node).length === 0 ? [] : [...awaited(node.controls), ...sources(node.inputs)];

    const steps: PlannedNode[] = [];
    const lastUses = new Map<string, number>();
    let [size, random] = [0, false];
    const order = inOrder([...targets, ...sources(fetches)], needsOf);
    const inputs = order.reduce((count, node) => count + node.inputs.length, 0);
    checkHeap(`a plan of ${order.length} steps`, order.length * PLAN_BYTES.step + inputs * PLAN_BYTES.input);
    for (const node of order) {
      const action = this.#tryAction(node, depth, unfed);
      if (!action) continue;
      const callees = calleesOf(action);
      checkNodeCount((size += callees.reduce((total, callee) => total + callee.size, 1)));
      random ||= isRandom(node.def.op) || callees.some((callee) => callee.isRandom);
      for (const { name } of node.inputs) lastUses.set(name, steps.length);
      steps.push({ node, action, device: this.deviceOf(node.def) });
    }
    for (const { name } of fetches) lastUses.set(name, steps.length);
    return { feeds, steps, fetches, lastUses, size, isRandom: random };
  }

  #tryAction(node: Node, depth: number, unfed: Node[]): Action | undefined {
    try {
      if (node.def.op === 'Const') return { kind: 'constant', constant: this.constantOf(node) };
      const attrs = this.#isKnown(node.def.op) ? this.#attrsOf(node) : undefined;
      if (!attrs) this.#unsupported.add(node.def.op, node.name, remedyFor(node.def.op));
      else if (!isPlaceholder(node)) return this.#actionOf(node, attrs, depth, unfed);
      else if (attrs.dtype !== 'resource') unfed.push(node);
      else this.#unsupported.add(node.def.op, node.name, VARIABLES);
    } catch (error) {
      if (statusOf(error).code !== 'UNIMPLEMENTED') throw atNode(node, error);
      this.#unsupported.add(node.def.op, node.name, statusOf(error).message);
    }
    return undefined;
  }

  #actionOf({ def: { op } }: Node, attrs: Attrs, depth: number, unfed: Node[]): Action {
    const planOf = (name: unknown): Plan => this.#planCall(name, depth + 1, unfed);
    if (this.library.has(op)) return { kind: 'call', plan: planOf(op) };
    const kind = FLOW.get(op);
    if (kind === 'call') return { kind, plan: planOf(attrs.f) };
    if (kind === 'if') return { kind, whenTrue: planOf(attrs.then_branch), whenFalse: planOf(attrs.else_branch) };
    if (kind) return { kind };
    const isPlugins = isPluginOp(this.ctx, op);
    const record = isPlugins ? undefined : RECORDS.get(op);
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
    return { kind: 'op', attrs, outputsAreUnnamed: !record && depth > 0 };
  }

  #planCall(name: unknown, depth: number, unfed: Node[]): Plan {
    const definition = this.library.get(name as string);
    if (!definition) throw invalid(`it calls ${show(name)}, which is not in the library. The file may be truncated.`);
    const { signature, node_def, ret, control_ret = {} } = definition;
    const known = this.#calls.get(signature!.name);
    if (known) return known;
    if (known === null || depth > MAX_CALL_DEPTH)
      throw invalid(`calls of ${show(name)} form a cycle, or nest over ${MAX_CALL_DEPTH} deep. Unroll them.`);
    this.#calls.set(signature!.name, null);
    const args = signature!.input_arg.map(({ name }) => ({ name, op: 'Placeholder', input: [], attr: {} }));
    const body = this.#bodies.get(definition) ?? new Body([...args, ...node_def], this.library);
    this.#bodies.set(definition, body);
    const find = (text: string): Output => {
      const output = typeof text === 'string' && body.find(text);
      if (output) return output;
      throw invalid(`function ${show(name)} returns ${show(text)}, which is not in its body.`);
    };
    const feeds = args.map(({ name }) => find(name));
    const results = signature!.output_arg.map(({ name }) => find(ret[name]));
    const effects = Object.values(control_ret).map((name) => find(name).node);
    const plan = this.#plan(feeds, results, effects, depth, unfed);
    this.#calls.set(signature!.name, plan);
    return plan;
  }

  #isKnown(op: string): boolean {
    if (RECORDS.has(op) || FLOW.has(op) || this.library.has(op) || /^Placeholder(V2)?$/.test(op)) return true;
    return findRewrite(op, {}) !== undefined || (!isVariableOp(op) && isPluginOp(this.ctx, op));
  }
}

function calleesOf(action: Action): Plan[] {
  return action.kind === 'call' ? [action.plan] : action.kind === 'if' ? [action.whenTrue, action.whenFalse] : [];
}
