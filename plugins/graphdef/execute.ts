// Issues a plan's ops, for a trace or for real.
import { invalid, show, StatusError, statusOf, type Context, type Operand, type Tensor } from '../../sdk/index.js';
import { add, identity } from '../../sdk/ops/index.js';
import type { Output } from './body.js';
import { Constant } from './constants.js';
import { atNode } from './errors.js';
import type { Plan, Step } from './plan.js';

type Value = Tensor | Constant;

/** One run. Its caller's `tidy` frees what a failure leaves behind. */
export class Execution {
  #draws = 0;

  /** @param seed Two int32, for a plan that draws random numbers. */
  constructor(
    readonly ctx: Context,
    readonly seed: Tensor | undefined,
  ) {}

  /** Borrows the feeds, and returns new handles. */
  run(plan: Plan, feeds: readonly Value[]): Tensor[] {
    const { steps, lastUses } = plan;
    if (feeds.length !== plan.feeds.length)
      throw invalid(`it gives ${feeds.length} arguments for ${plan.feeds.length}.`);
    const fed = new Map(plan.feeds.map(({ name }, i) => [name, feeds[i]]));
    const made = new Map<string, Value>();
    const valueOf = ({ name }: Output): Value => {
      const value = fed.get(name) ?? made.get(name);
      if (value) return value;
      throw invalid(`there is no ${show(name)}: its op has fewer outputs.`);
    };
    steps.forEach((step, position) => {
      const { node } = step;
      this.#step(step, valueOf).forEach((value, index) => {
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
    return plan.fetches
      .map(valueOf)
      .map((value) => (value instanceof Constant || !unclaimed.delete(value) ? this.#share(value) : value));
  }

  #step(step: Step, valueOf: (output: Output) => Value): readonly Value[] {
    const { node, device, action } = step;
    if (action.kind === 'constant') return [action.constant];
    try {
      const inputs = node.inputs.map(valueOf);
      if (device !== undefined) return this.ctx.device(device, () => this.#apply(step, inputs));
      // Freezing leaves an Identity after each weight.
      if (node.def.op === 'Identity' && inputs[0] instanceof Constant) return inputs;
      return this.#apply(step, inputs);
    } catch (error) {
      const remedy = ` The node asks for ${show(device)}; loadGraph's devices option clears or remaps that.`;
      throw atNode(node, error, device === undefined ? '' : remedy);
    }
  }

  #apply({ node, action }: Step, inputs: readonly Value[]): Tensor[] {
    const { ctx } = this;
    if (action.kind === 'call') return this.run(action.plan, inputs);
    if (action.kind === 'constant') return [];
    const { attrs } = action;
    if (action.kind === 'op') {
      // Each literal of a list would get a dtype by itself.
      const takesLiterals = !Array.isArray(attrs.T);
      const operand = (value: Value): Operand =>
        (takesLiterals && value instanceof Constant ? value.asLiteral() : undefined) ?? this.#tensorOf(value);
      const outputs = ctx.execute(node.def.op, inputs.map(operand), attrs);
      if (outputs.length < 2 || !action.outputsAreUnnamed) return outputs;
      const message =
        "a function refers to outputs by name, and those of a plugin's op have none. Inline the function.";
      throw new StatusError('UNIMPLEMENTED', message);
    }
    const ints = (index: number): number[] => {
      const value = inputs[index];
      return value instanceof Constant ? value.toNumbers() : readInts(value);
    };
    const seed = (): Tensor => add(this.seed!, [0, this.#draws++]);
    const tensors = inputs.map((value) => this.#tensorOf(value));
    try {
      return ctx.tidy(() => {
        const results = [action.rewrite(tensors, attrs, { ctx, ints, seed })].flat();
        return results.map((result) => (tensors.includes(result) ? identity(result) : result));
      });
    } catch (cause) {
      if (cause instanceof StatusError) throw cause;
      const message = `its inputs or attributes are not as TensorFlow defines them (${statusOf(cause).message}).`;
      throw new StatusError('INVALID_ARGUMENT', message, { cause });
    }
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

/** On a parallel device, every part must have the same values. */
function readInts(tensor: Tensor): number[] {
  const ctx = tensor.context;
  const num = ctx.device(tensor.backingDevice, () => ctx.currentDevice().components.length);
  if (num === 0) return Array.from(tensor.dataSync() as ArrayLike<unknown>, Number);
  const [first, ...others] = ctx
    .device(tensor.device, () => ctx.execute('UnpackParts', [tensor], { num }))
    .map(readInts);
  if (others.every((values) => values.join() === first.join())) return first;
  throw invalid('an input that decides its shape differs between the replicas. Give them equal shards.');
}

function release(value: Value | undefined): void {
  if (!(value instanceof Constant)) value?.dispose();
}
