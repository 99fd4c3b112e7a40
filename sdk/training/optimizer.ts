// What all optimizers share: their variables, the state kept beside each, and where updates run.
import { isFloat, widen, type DType } from '../base/dtype.js';
import { checkOptions, checkValue, option } from '../base/options.js';
import { formatSpec } from '../base/shape.js';
import { invalid, show, StatusError } from '../base/status.js';
import { isTensor, isVariable, type Tensor, type Variable, type WaitOptions } from '../contract/tensor.js';
import type { TensorHandle } from '../core/handle.js';
import type { Runtime } from '../core/runtime.js';
import { cast, sub, zeros, zerosLike } from '../ops/index.js';
import { differentiate, type Following, type Loss } from './grad.js';
import { History, type StepLog } from './history.js';
import { LearningRate, type Rate } from './learning-rate.js';
import { floatBranches, type Tree } from './tree.js';

/** How one variable is updated. */
export interface UpdateRule<Slot extends string> {
  readonly name: string;
  /** The state that each variable needs. It starts at zero, as a scalar or with the variable's shape. */
  readonly slots: Readonly<Record<Slot, 'scalar' | 'full'>>;
  /** Updates the slots, and gives what to subtract from the variable. For a 16-bit variable, all but that is float32. */
  step(
    gradient: Tensor,
    slots: Readonly<Record<Slot, Variable>>,
    learningRate: number | Variable,
    variable: Variable,
  ): Tensor;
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

const FLOAT_VARIABLE = option.rule('a float variable', (value) => isVariable(value) && isFloat(value.dtype));

/** Runs `work` on the variable's device, whatever the caller's scope, and frees the tensors that it makes. */
function beside<T>(variable: Variable, work: () => T): T {
  return variable.context.tidy(() => variable.context.device(variable.device, work), { spareDevices: true });
}

/** What every object inherits, such as `toString`, is no gradient. */
function memberOf(node: unknown, key: string): unknown {
  return typeof node === 'object' && node !== null && Object.hasOwn(node, key)
    ? (node as Record<string, unknown>)[key]
    : undefined;
}

export function castTo(x: Tensor, dtype: DType): Tensor {
  return x.dtype === dtype ? x : cast(x, dtype);
}

function createSlot(variable: Variable, form: 'scalar' | 'full'): Variable {
  const { context, device } = variable;
  const dtype = widen(variable.dtype);
  return beside(variable, () =>
    context.variable(form === 'full' ? castTo(zerosLike(variable), dtype) : zeros(context, [], dtype), {
      device,
      trainable: false,
    }),
  );
}

/** Updates a fixed set of variables from their gradients. `sgd` and `adam` make one. */
export class Optimizer<Gradients = Tree<Tensor | null>> implements Disposable {
  /** The optimizer's own variables, named like `weights/momentum`. Save and restore them with the model's. */
  readonly state: Readonly<Record<string, Variable>>;
  readonly #rule: UpdateRule<string>;
  readonly #trained: readonly Trained[];
  readonly #runtime: Runtime;
  readonly #rate: LearningRate;
  readonly #history: History;

  constructor(variables: Tree<Variable>, learningRate: number, rule: UpdateRule<string>) {
    const branches = floatBranches(rule.name, variables);
    checkValue(rule.name, 'learningRate', learningRate, LEARNING_RATE);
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
    this.state = Object.fromEntries(
      this.#trained.flatMap(({ path, slots }) =>
        Object.entries(slots).map(([slot, state]) => [[...path, slot].join('/'), state]),
      ),
    );
    const handles = [...this.#trained.map(({ variable }) => variable), ...Object.values(this.state)].map(
      ({ handle }) => handle as TensorHandle,
    );
    this.#runtime = handles[0].runtime;
    this.#rate = new LearningRate(this.#runtime, learningRate);
    this.#history = new History(this.#runtime, rule.name, handles);
    this.#steps.open();
  }

  /** A schedule may change it between steps, traced ones too. A `ctx.fn` that reads it is traced again when it changes. */
  get learningRate(): number {
    return this.#currentRate.get();
  }

  set learningRate(rate: number) {
    checkValue(this.#rule.name, 'learningRate', rate, LEARNING_RATE);
    this.#currentRate.set(rate);
  }

  /** The learning rate as an operand for ops on `variable`. In `ctx.fn` it follows a schedule with no new trace. */
  learningRateFor(variable: Variable): number | Variable {
    checkValue(`${this.#rule.name}.learningRateFor`, 'the argument', variable, FLOAT_VARIABLE);
    return this.#currentRate.operandFor(variable);
  }

  /** Takes one step. `gradients` has the structure of the variables; null leaves a variable and its state as they are. */
  apply(gradients: Gradients): void {
    const at = (path: readonly string[]): unknown =>
      path.reduce<unknown>((node, key) => memberOf(node, key), gradients);
    this.#steps.begin();
    // Each name of a shared variable has its whole gradient, so any one will do.
    this.#update(this.#trained.map(({ path, aliases }) => [path, ...aliases].map(at).find(isTensor) ?? at(path)));
  }

  /** Takes one step down the gradient of `loss`, which may be async. Returns the loss, and frees all other tensors. */
  minimize<Result extends Loss>(loss: () => Result): Following<Result, Tensor> {
    const where = `${this.#rule.name}.minimize`;
    checkValue(where, 'the loss', loss, option.function);
    this.#steps.begin();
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

  /**
   * Waits for the steps taken so far. If one has failed, puts the variables and the state back as they were before it,
   * and resolves to its error.
   */
  async recover(options?: WaitOptions): Promise<StatusError | undefined> {
    checkOptions('recover', options, { signal: option.signal });
    this.#runtime.checkOpen();
    if (this.#history.closed)
      throw new StatusError('FAILED_PRECONDITION', 'recover: the optimizer was disposed. Make a new one.');
    this.#runtime.executor.requireEager('recover: ctx.fn cannot wait. Await it between calls.');
    return this.#history.recover(options?.signal);
  }

  /** Frees the state, and what `recover` would go back to. The variables themselves stay. */
  dispose(): void {
    this.#history.close();
    this.#rate.dispose();
    for (const state of Object.values(this.state)) state.dispose();
  }

  [Symbol.dispose](): void {
    this.dispose();
  }

  get #currentRate(): Rate {
    return this.#runtime.executor.resolve<Rate>(this.#rate);
  }

  get #steps(): StepLog {
    return this.#runtime.executor.resolve<StepLog>(this.#history);
  }

  #step(variable: Variable, slots: Trained['slots'], gradient: Tensor): void {
    const wide = widen(variable.dtype);
    const change = this.#rule.step(castTo(gradient, wide), slots, this.#currentRate.operandFor(variable), variable);
    if (wide === variable.dtype) variable.assignSub(change);
    else variable.assign(cast(sub(cast(variable, wide), change), variable.dtype));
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
    const update = (): (TensorHandle | null)[] =>
      this.#trained.map(({ variable, slots }, i) => {
        const gradient = gradients[i] as TensorHandle | null;
        if (gradient) beside(variable, () => this.#step(variable, slots, gradient));
        return gradient;
      });
    this.#steps.finish(update);
  }
}
