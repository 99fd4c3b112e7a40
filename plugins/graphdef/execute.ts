// Issues a plan's ops, under a trace or eagerly.
import {
  invalid,
  show,
  StatusError,
  statusOf,
  type Attrs,
  type Context,
  type Operand,
  type Tensor,
} from '../../sdk/index.js';
import { add, identity, logicalAnd } from '../../sdk/ops/index.js';
import { atNode, Constant, readInts } from '../importer/index.js';
import type { Node, Output } from './body.js';
import { afterCheck, CHECK } from './checks.js';
import type { Action, Plan, PlannedNode } from './plan.js';
import type { Rewrite, RewriteTools } from './rewrites/index.js';

type Value = Tensor | Constant;
/** Null in a branch that is not taken. */
type BranchValue = Value | null;

/** One run. Its caller's `tidy` frees its checks, and what a failure leaves behind. */
export class Execution {
  #draws = 0;
  readonly #checks: Tensor[] = [];

  /** @param seed Two int32, for a plan that draws random numbers. */
  constructor(
    readonly ctx: Context,
    readonly seed: Tensor | undefined,
  ) {}

  /** Borrows the feeds, and returns new handles. As in TensorFlow, a failed assertion fails them all. */
  runChecked(plan: Plan, feeds: readonly Value[]): Tensor[] {
    const results = this.#run(plan, feeds);
    if (this.#checks.length === 0) return results;
    const passed = this.#checks.reduce((all, check) => logicalAnd(all, check));
    return results.map((result) => afterCheck(result, passed));
  }

  #run(plan: Plan, feeds: readonly Value[]): Tensor[] {
    const { steps, lastUses } = plan;
    if (feeds.length !== plan.feeds.length)
      throw invalid(`it gives ${feeds.length} arguments for ${plan.feeds.length}.`);
    const fed = new Map(plan.feeds.map(({ name }, i) => [name, feeds[i]]));
    const made = new Map<string, BranchValue>();
    const skipped = new Set<Node>();
    const valueOf = ({ name, node }: Output): BranchValue => {
      const value = fed.get(name) ?? (skipped.has(node) ? null : made.get(name));
      if (value !== undefined) return value;
      throw invalid(`there is no ${show(name)}: its op has fewer outputs.`);
    };
    steps.forEach((step, position) => {
      const { node } = step;
      const outputs = this.#runNode(step, valueOf, skipped);
      if (!outputs) skipped.add(node);
      outputs?.forEach((value, index) => {
        const name = `${node.name}:${index}`;
        if (lastUses.has(name) && !fed.has(name)) made.set(name, value);
        else release(value);
      });
      for (const { name } of node.inputs) {
        if (lastUses.get(name) !== position) continue;
        release(made.get(name));
        made.delete(name);
      }
    });
    const unclaimed = new Set(made.values());
    return plan.fetches.map((fetch) => {
      const value = valueOf(fetch);
      if (!value) throw invalid(`${show(fetch.name)} is in a branch that is not taken. Fetch the result of its Merge.`);
      return value instanceof Constant || !unclaimed.delete(value) ? this.#share(value) : value;
    });
  }

  /** Undefined if the node is in a branch that is not taken. */
  #runNode(
    step: PlannedNode,
    valueOf: (output: Output) => BranchValue,
    skipped: ReadonlySet<Node>,
  ): readonly BranchValue[] | undefined {
    const { node, device, action } = step;
    try {
      const values = node.inputs.map(valueOf);
      if (action.kind === 'merge') {
        const index = values.findIndex((value) => value !== null);
        return index < 0 ? undefined : [this.#forward(values[index]!), this.ctx.tensor(index, { dtype: 'int32' })];
      }
      if (values.includes(null) || node.controls.some((control) => skipped.has(control))) return undefined;
      if (action.kind === 'constant') return [action.constant];
      const inputs = values as Value[];
      if (device !== undefined) return this.ctx.device(device, () => this.#apply(node, action, inputs));
      // Freezing leaves an Identity after each weight.
      if (node.def.op === 'Identity' && inputs[0] instanceof Constant) return inputs;
      return this.#apply(node, action, inputs);
    } catch (error) {
      const remedy = ` The node asks for ${show(device)}; loadGraph's devices option clears or remaps that.`;
      throw atNode(node, error, device === undefined ? '' : remedy);
    }
  }

  #apply(
    { def: { op } }: Node,
    action: Exclude<Action, { kind: 'constant' | 'merge' }>,
    inputs: readonly Value[],
  ): BranchValue[] {
    if (action.kind === 'call') return this.#run(action.plan, inputs);
    if (action.kind === 'if') return this.#run(isTrue(inputs[0]) ? action.whenTrue : action.whenFalse, inputs.slice(1));
    if (action.kind === 'switch')
      return isTrue(inputs[1]) ? [null, this.#forward(inputs[0])] : [this.#forward(inputs[0]), null];
    if (action.kind === 'rewrite') return this.#rewrite(action.rewrite, action.attrs, inputs);
    const { attrs } = action;
    // Each literal of a list would get a dtype by itself.
    const takesLiterals = !Array.isArray(attrs.T);
    const operands = inputs.map((value) => (takesLiterals ? this.#operandOf(value) : this.#tensorOf(value)));
    if (op === 'Assert') return (this.#check(operands, attrs), []);
    const outputs = this.ctx.execute(op, operands, attrs);
    if (outputs.length < 2 || !action.outputsAreUnnamed) return outputs;
    const message = "a function refers to outputs by name, and those of a plugin's op have none. Inline the function.";
    throw new StatusError('UNIMPLEMENTED', message);
  }

  #rewrite(rewrite: Rewrite, attrs: Attrs, inputs: readonly Value[]): Tensor[] {
    const { ctx } = this;
    const tools: RewriteTools = {
      ctx,
      ints: (index) => numbersOf(inputs[index]),
      operand: (index) => this.#operandOf(inputs[index]),
      valuesOf: readInts,
      seed: () => add(this.seed!, [0, this.#draws++]),
      check: (condition, message) => this.#check([condition, message]),
    };
    const tensors = inputs.map((value) => this.#tensorOf(value));
    const earlier = this.#checks.length;
    try {
      return ctx.tidy(
        () => {
          const results = [rewrite(tensors, attrs, tools)].flat();
          const owned = results.map((result) => (tensors.includes(result) ? identity(result) : result));
          return { owned, spared: this.#checks.slice(earlier) };
        },
        { spareDevices: true },
      ).owned;
    } catch (cause) {
      if (cause instanceof StatusError) throw cause;
      const message = `its inputs or attributes are not as TensorFlow defines them (${statusOf(cause).message}).`;
      throw new StatusError('INVALID_ARGUMENT', message, { cause });
    }
  }

  #check(operands: readonly Operand[], attrs?: Attrs): void {
    this.#checks.push(...this.ctx.execute(CHECK, operands, attrs));
  }

  /** A second reference to the value, which its new owner disposes of. */
  #forward(value: Value): Value {
    return value instanceof Constant ? value : this.#share(value);
  }

  #operandOf(value: Value): Operand {
    return (value instanceof Constant ? value.asLiteral() : undefined) ?? this.#tensorOf(value);
  }

  /** Borrowed. A constant goes where its node asks, else where it is used. */
  #tensorOf(value: Value): Tensor {
    if (!(value instanceof Constant)) return value;
    const { ctx } = this;
    return value.on(
      ctx,
      value.device === undefined ? ctx.currentDevice() : ctx.device(value.device, () => ctx.currentDevice()),
    );
  }

  /** A new handle, on the same device. */
  #share(value: Value): Tensor {
    const tensor = this.#tensorOf(value);
    return this.ctx.device(tensor.device, () => identity(tensor));
  }
}

function numbersOf(value: Value): number[] {
  return value instanceof Constant ? value.toNumbers() : readInts(value);
}

function isTrue(condition: Value | undefined): boolean {
  const spec = condition instanceof Constant ? condition.spec : condition;
  if (spec && spec.dtype !== 'string' && spec.shape.length === 0) return numbersOf(condition!)[0] !== 0;
  throw invalid('its condition is not a scalar. Give it one bool.');
}

function release(value: BranchValue | undefined): void {
  if (!(value instanceof Constant)) value?.dispose();
}
