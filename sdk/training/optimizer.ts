// What all optimizers share: their variables, the state kept beside each, and where updates run.
import { zeros, zerosLike } from '../ops/index.js';
import { checkValue, option } from '../options.js';
import { invalid, show } from '../status.js';
import type { ValueType } from '../values/dtype.js';
import type { TensorHandle } from '../values/handle.js';
import { formatSpec } from '../values/shape.js';
import { isTensor, isVariable, type Tensor, type Variable } from '../values/tensor.js';
import { differentiate, type Following, type Loss } from './grad.js';
import { floatBranches, type Tree } from './tree.js';

/** How one variable is updated. */
export interface UpdateRule<Slot extends string> {
  readonly name: string;
  /** The state that each variable needs. It starts at zero, as a scalar or with the variable's shape. */
  readonly slots: Readonly<Record<Slot, 'scalar' | 'full'>>;
  /** Updates the slots, and gives what to subtract from the variable. */
  step(gradient: Tensor, slots: Readonly<Record<Slot, Variable>>, learningRate: number | Variable): Tensor;
}

interface Trained {
  readonly path: readonly string[];
  /** Its other names, if layers share it. */
  readonly aliases: readonly (readonly string[])[];
  readonly variable: Variable;
  readonly slots: Readonly<Record<string, Variable>>;
}

export const LEARNING_RATE = option.rule(
  'a finite number, 0 or more',
  (rate) => Number.isFinite(rate) && (rate as number) >= 0,
);

/** Runs `work` on the variable's device, whatever the caller's scope, and frees the tensors that it makes. */
function beside<T>(variable: Variable, work: () => T): T {
  return variable.context.tidy(() => variable.context.device(variable.device, work));
}

/** What every object inherits, such as `toString`, is no gradient. */
function memberOf(node: unknown, key: string): unknown {
  return typeof node === 'object' && node !== null && Object.hasOwn(node, key)
    ? (node as Record<string, unknown>)[key]
    : undefined;
}

function createSlot(variable: Variable, form: 'scalar' | 'full'): Variable {
  const { context, device, dtype } = variable;
  return beside(variable, () =>
    context.variable(form === 'full' ? zerosLike(variable) : zeros(context, [], dtype), { device, trainable: false }),
  );
}

/** Updates a fixed set of variables from their gradients. `sgd` and `adam` make one. */
export class Optimizer<Gradients = Tree<Tensor | null>> implements Disposable {
  /** The optimizer's own variables, named like `weights/momentum`. Save and restore them with the model's. */
  readonly state: Readonly<Record<string, Variable>>;
  readonly #rule: UpdateRule<string>;
  readonly #trained: readonly Trained[];
  /** The learning rate for traced steps, in which a number would be fixed: one for each device and dtype. */
  readonly #rates = new Map<string, Variable>();
  #learningRate = 0;
  #epoch = -1;

  constructor(variables: Tree<Variable>, learningRate: number, rule: UpdateRule<string>) {
    const branches = floatBranches(rule.name, variables);
    for (const { path, leaf } of branches) {
      if (!isVariable(leaf))
        throw invalid(
          `${rule.name}: ${path.join('/') || 'the value'} is a tensor, which cannot change. Make it with ctx.variable.`,
        );
    }
    const names = new Set<string>();
    // A variable that is shared between layers is updated once, under its first name.
    const paths = new Map<unknown, (readonly string[])[]>();
    for (const { path, leaf } of branches) {
      const name = path.join('/');
      if (names.has(name))
        throw invalid(`${rule.name}: two variables are both named ${name}. Leave slashes out of the keys.`);
      names.add(name);
      if (!paths.get(leaf)?.push(path)) paths.set(leaf, [path]);
    }
    this.#trained = [...paths].map(([leaf, [path, ...aliases]]) => {
      const slots = Object.entries(rule.slots).map(
        ([slot, form]) => [slot, createSlot(leaf as Variable, form)] as const,
      );
      return { path, aliases, variable: leaf as Variable, slots: Object.fromEntries(slots) };
    });
    this.#rule = rule;
    this.learningRate = learningRate;
    this.state = Object.fromEntries(
      this.#trained.flatMap(({ path, slots }) =>
        Object.entries(slots).map(([slot, state]) => [[...path, slot].join('/'), state]),
      ),
    );
  }

  /** A schedule may change it between steps, traced ones too. */
  get learningRate(): number {
    return this.#learningRate;
  }

  set learningRate(rate: number) {
    checkValue(this.#rule.name, 'learningRate', rate, LEARNING_RATE);
    for (const variable of this.#rates.values()) beside(variable, () => variable.assign(rate));
    this.#learningRate = rate;
  }

  /** Takes one step. `gradients` has the structure of the variables; null leaves a variable and its state as they are. */
  apply(gradients: Gradients): void {
    const at = (path: readonly string[]): unknown =>
      path.reduce<unknown>((node, key) => memberOf(node, key), gradients);
    // Each name of a shared variable has its whole gradient, so any one will do.
    this.#update(this.#trained.map(({ path, aliases }) => [path, ...aliases].map(at).find(isTensor) ?? at(path)));
  }

  /** Takes one step down the gradient of `loss`, which may be async. Returns the loss, and frees all other tensors. */
  minimize<Result extends Loss>(loss: () => Result): Following<Result, Tensor> {
    const where = `${this.#rule.name}.minimize`;
    checkValue(where, 'the loss', loss, option.function);
    return differentiate(
      where,
      this.#trained.map(({ variable }) => variable),
      loss,
      (value, gradients) => {
        if (gradients.every((gradient) => gradient === null)) {
          throw invalid(`${where}: the loss depends on none of the variables. Compute it inside the function.`);
        }
        this.#update(gradients);
        return value;
      },
    ) as Following<Result, Tensor>;
  }

  /** Frees the state. The variables themselves stay. */
  dispose(): void {
    for (const state of [...Object.values(this.state), ...this.#rates.values()]) state.dispose();
  }

  [Symbol.dispose](): void {
    this.dispose();
  }

  #rateFor({ context, device, dtype, handle }: Variable): number | Variable {
    const { tracer, epoch } = (handle as TensorHandle).runtime;
    if (!tracer) return this.#learningRate;
    // A device that has recovered since has lost them, and no checkpoint holds them.
    const stale = this.#epoch === epoch ? [] : this.#rates.values();
    for (const rate of stale) context.detached(() => beside(rate, () => rate.assign(this.#learningRate)));
    this.#epoch = epoch;
    const home = `${device} ${dtype}`;
    const options = { device, dtype: dtype as ValueType, trainable: false };
    if (!this.#rates.has(home))
      this.#rates.set(
        home,
        context.detached(() => context.variable(this.#learningRate, options)),
      );
    return this.#rates.get(home)!;
  }

  #update(gradients: readonly unknown[]): void {
    const { name } = this.#rule;
    // All are checked first, so that a mistake leaves no step half taken.
    this.#trained.forEach(({ path, variable }, i) => {
      const gradient = gradients[i];
      if (gradient === null || (isTensor(gradient) && formatSpec(gradient) === formatSpec(variable))) return;
      const found = isTensor(gradient) ? formatSpec(gradient) : show(gradient);
      throw invalid(
        `${name}: the gradient of ${path.join('/') || 'the variable'} is ${found}. Give a ${formatSpec(variable)} tensor, or null.`,
      );
    });
    this.#trained.forEach(({ variable, slots }, i) => {
      const gradient = gradients[i] as Tensor | null;
      if (gradient)
        beside(variable, () => variable.assignSub(this.#rule.step(gradient, slots, this.#rateFor(variable))));
    });
  }
}
