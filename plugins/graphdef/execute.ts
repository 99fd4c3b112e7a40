// Issues a plan's ops, under a trace or eagerly.
import {
  invalid,
  isTensor,
  show,
  StatusError,
  statusOf,
  type Attrs,
  type Context,
  type Operand,
  type Tensor,
} from '../../sdk/index.js';
import { add, identity } from '../../sdk/ops/index.js';
import { atNode, Constant } from '../importer/index.js';
import type { Node, Output } from './body.js';
import { CHECK, Checks } from './checks.js';
import { checkSelector, Control, sideOf } from './control.js';
import { TensorArray } from './lists/list.js';
import type { RunState } from './regions.js';
import type { Rewrite, RewriteTools } from './rewrites/index.js';
import { certainSteps, refuse, type Action, type Plan, type PlannedNode } from './steps.js';
import { forward, noteRange, numbersOf, release, share, tensorOf, type Value } from './values.js';

/** Null in a branch that is not taken. */
type BranchValue = Value | null;

const REACHED = 'the run has come to unsupported ops.';

/** One run. Its caller's `tidy` frees its checks, and what a failure leaves behind. */
export class Execution implements RunState {
  readonly checks = new Checks();
  readonly #control: Control;
  #draws = 0;

  constructor(
    readonly ctx: Context,
    readonly plan: Plan,
    public seed: Tensor | undefined,
  ) {
    this.#control = new Control(this, plan.size, (part, feeds) => this.#run(part, feeds));
  }

  /** Borrows the feeds, and returns new handles. As in TensorFlow, a failed assertion fails them all. */
  runChecked(feeds: readonly Value[]): Tensor[] {
    const results = this.#run(this.plan, feeds).map((value, i) => {
      if (value instanceof Constant) return share(tensorOf(this.ctx, value));
      if (isTensor(value)) return value;
      throw invalid(`${show(this.plan.fetches[i].name)} is a list of tensors. Fetch the node that stacks it.`);
    });
    return this.checks.guard(results);
  }

  #run(plan: Plan, feeds: readonly Value[]): Value[] {
    const { steps, lastUses } = plan;
    if (feeds.length !== plan.feeds.length)
      throw invalid(`it gives ${feeds.length} arguments for ${plan.feeds.length}.`);
    // Those in the bodies of other loops are listed with them.
    if (plan.isRefused) refuse(REACHED, [plan, this.plan].flatMap(certainSteps));
    const fed = new Map(plan.feeds.map(({ name }, i) => [name, feeds[i]]));
    const made = new Map<string, BranchValue>();
    const skipped = new Set<Node>();
    const valueOf = ({ name, node }: Output): BranchValue => {
      const value = fed.get(name) ?? (skipped.has(node) ? null : made.get(name));
      if (value !== undefined) return value;
      throw invalid(`there is no ${show(name)}: its op has fewer outputs.`);
    };
    steps.forEach((step, position) => {
      const { node, inputs, gives } = step;
      const outputs = this.#runNode(step, valueOf, skipped);
      if (!outputs) for (const each of [step, ...(gives ?? [])]) skipped.add(each.node);
      outputs?.forEach((value, index) => {
        const name = gives?.[index].name ?? `${node.name}:${index}`;
        if (lastUses.has(name) && !fed.has(name)) made.set(name, value);
        else release(value);
      });
      for (const { name } of inputs) {
        if (lastUses.get(name) !== position) continue;
        release(made.get(name));
        made.delete(name);
      }
    });
    return plan.fetches.map(valueOf).map((value, i) => {
      const { name } = plan.fetches[i];
      if (!value) throw invalid(`${show(name)} is in a branch that is not taken. Fetch the result of its Merge.`);
      return made.delete(name) ? value : forward(value);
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
      const values = step.inputs.map(valueOf);
      if (action.kind === 'merge') {
        const index = values.findIndex((value) => value !== null);
        return index < 0 ? undefined : [forward(values[index]!), this.ctx.tensor(index, { dtype: 'int32' })];
      }
      if (values.includes(null) || node.controls.some((control) => skipped.has(control))) return undefined;
      if (action.kind === 'constant') return [action.constant];
      const inputs = values as Value[];
      if (device !== undefined) return this.ctx.device(device, () => this.#apply(step, action, inputs));
      // Freezing leaves an Identity after each weight.
      if (node.def.op === 'Identity' && inputs[0] instanceof Constant) return inputs;
      return this.#apply(step, action, inputs);
    } catch (error) {
      const remedy = ` The node asks for ${show(device)}; loadGraph's devices option clears or remaps that.`;
      throw atNode(node, error, device === undefined ? '' : remedy);
    }
  }

  #apply(step: PlannedNode, action: Exclude<Action, { kind: 'constant' | 'merge' }>, inputs: Value[]): BranchValue[] {
    switch (action.kind) {
      case 'op':
        return this.#execute(step.node.def.op, action, inputs);
      case 'rewrite':
        return this.#rewrite(action.rewrite, action.attrs, inputs);
      case 'list':
        return [action.apply(inputs, action.attrs, this.ctx)].flat();
      case 'forward':
        return inputs.map(forward);
      case 'call':
        return this.#run(action.plan, inputs);
      case 'branch':
        return this.#control.branch(action, inputs);
      case 'loop':
        return this.#control.loop(action, inputs);
      case 'switch': {
        const side = sideOf(numbersOf(checkSelector(inputs[1]))[0], action.sides, action.byIndex);
        return Array.from({ length: action.sides }, (_, i) => (i === side ? forward(inputs[0]) : null));
      }
      case 'refused':
        return refuse(REACHED, [step]);
    }
  }

  #execute(op: string, { attrs, outputsAreUnnamed }: Extract<Action, { kind: 'op' }>, inputs: Value[]): Value[] {
    // The handle of a TensorArrayV2 claims to be strings.
    if (op === 'Identity' && inputs[0] instanceof TensorArray) return [forward(inputs[0])];
    // Each literal of a list would get a dtype by itself.
    const takesLiterals = !Array.isArray(attrs.T);
    const operands = inputs.map((value) => (takesLiterals ? this.#operandOf(value) : tensorOf(this.ctx, value)));
    if (op === 'Assert') return (this.#check(operands, attrs), []);
    const outputs = this.ctx.execute(op, operands, attrs);
    if (op === 'Range') noteRange(outputs[0], inputs);
    if (outputs.length < 2 || !outputsAreUnnamed) return outputs;
    const message = "a function refers to outputs by name, and those of a plugin's op have none. Inline the function.";
    throw new StatusError('UNIMPLEMENTED', message);
  }

  #rewrite(rewrite: Rewrite, attrs: Attrs, inputs: readonly Value[]): Tensor[] {
    const { ctx } = this;
    const tools: RewriteTools = {
      ctx,
      ints: (index) => numbersOf(inputs[index]),
      operand: (index) => this.#operandOf(inputs[index]),
      valuesOf: numbersOf,
      seed: () => add(this.seed!, [0, this.#draws++]),
      check: (condition, message) => this.#check([condition, message]),
    };
    const tensors = inputs.map((value) => tensorOf(ctx, value));
    const earlier = this.checks.count;
    try {
      return ctx.tidy(
        () => {
          const results = [rewrite(tensors, attrs, tools)].flat();
          const owned = results.map((result) => (tensors.includes(result) ? identity(result) : result));
          return { owned, spared: this.checks.since(earlier) };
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
    this.checks.add(this.ctx.execute(CHECK, operands, attrs)[0]);
  }

  #operandOf(value: Value): Operand {
    return (value instanceof Constant ? value.asLiteral() : undefined) ?? tensorOf(this.ctx, value);
  }
}
