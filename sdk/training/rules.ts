// The update rules: stochastic gradient descent with momentum, Adam and AdamW.
import { checkOptions, checkValue, option } from '../base/options.js';
import { invalid } from '../base/status.js';
import type { Operand, Tensor, Variable } from '../contract/tensor.js';
import { add, div, mul, sqrt, square, sub } from '../ops/index.js';
import { castTo, LEARNING_RATE, Optimizer } from './optimizer.js';
import { floatBranches, type Mirror, type Tree } from './tree.js';

type OptimizerFor<Variables> = Optimizer<Mirror<Variables, Tensor | null>>;

const DECAY = option.rule(
  'a number from 0 up to, but not including, 1',
  (rate) => typeof rate === 'number' && rate >= 0 && rate < 1,
);

export interface SgdOptions {
  /** 0.01 by default. */
  readonly learningRate?: number;
  /** How much of the previous direction is kept; 0 by default, which needs no state. */
  readonly momentum?: number;
  /** Looks one step ahead along the momentum. */
  readonly nesterov?: boolean;
}

/** Stochastic gradient descent: `direction = momentum * direction + gradient`, `variable -= learningRate * direction`. */
export function sgd<Variables extends Tree<Variable>>(
  variables: Variables,
  options: SgdOptions = {},
): OptimizerFor<Variables> {
  checkOptions('sgd', options, { learningRate: LEARNING_RATE, momentum: DECAY, nesterov: option.boolean });
  const { learningRate = 0.01, momentum = 0, nesterov } = options;
  if (nesterov && momentum === 0)
    throw invalid('sgd: nesterov is set, but there is no momentum. Give one, such as 0.9.');
  return new Optimizer(variables, learningRate, {
    name: 'sgd',
    slots: momentum === 0 ? {} : { momentum: 'full' },
    step(gradient, slots, rate) {
      if (momentum === 0) return mul(gradient, rate);
      const direction = add(mul(slots.momentum, momentum), gradient);
      slots.momentum.assign(direction);
      return mul(nesterov ? add(mul(direction, momentum), gradient) : direction, rate);
    },
  });
}

export interface AdamOptions {
  /** 0.001 by default. */
  readonly learningRate?: number;
  /** The decay of the mean gradient; 0.9 by default. */
  readonly beta1?: number;
  /** The decay of the mean squared gradient; 0.999 by default. */
  readonly beta2?: number;
  /** Added to the root of the mean square; 1e-8 by default. */
  readonly epsilon?: number;
}

const ADAM_OPTIONS = { learningRate: LEARNING_RATE, beta1: DECAY, beta2: DECAY, epsilon: DECAY };

/** Moves a running mean towards `value`. */
function track(mean: Variable, value: Operand, decay: number): void {
  mean.assignAdd(mul(sub(value, mean), 1 - decay));
}

/** Adam: each element moves by its mean gradient over its root mean square gradient. */
export function adam<Variables extends Tree<Variable>>(
  variables: Variables,
  options: AdamOptions = {},
): OptimizerFor<Variables> {
  checkOptions('adam', options, ADAM_OPTIONS);
  return adamWith('adam', variables, options, () => 0);
}

export interface AdamWOptions extends AdamOptions {
  /** Each step shrinks a variable by `learningRate * weightDecay` of itself; 0.01 by default. A function gives each variable its own. */
  readonly weightDecay?: number | ((variable: Variable) => number);
}

/** Adam with weight decay that is applied to the variables directly, and so is not scaled by their gradients' history. */
export function adamW<Variables extends Tree<Variable>>(
  variables: Variables,
  options: AdamWOptions = {},
): OptimizerFor<Variables> {
  checkOptions('adamW', options, { ...ADAM_OPTIONS, weightDecay: option.any });
  const { weightDecay = 0.01 } = options;
  const decays = new Map<unknown, number>();
  for (const { leaf } of floatBranches('adamW', variables)) {
    decays.set(leaf, typeof weightDecay === 'function' ? weightDecay(leaf as Variable) : weightDecay);
    checkValue('adamW', 'weightDecay', decays.get(leaf), LEARNING_RATE);
  }
  return adamWith('adamW', variables, options, (variable) => decays.get(variable)!);
}

function adamWith<Variables extends Tree<Variable>>(
  name: string,
  variables: Variables,
  options: AdamOptions,
  decayOf: (variable: Variable) => number,
): OptimizerFor<Variables> {
  const { learningRate = 0.001, beta1 = 0.9, beta2 = 0.999, epsilon = 1e-8 } = options;
  return new Optimizer(variables, learningRate, {
    name,
    slots: { m: 'full', v: 'full', mWeight: 'scalar', vWeight: 'scalar' },
    step(gradient, { m, v, mWeight, vWeight }, rate, variable) {
      track(m, gradient, beta1);
      track(v, square(gradient), beta2);
      // The running mean of 1 is 1 - beta ** steps, which corrects the bias with no step count and no Pow kernel.
      track(mWeight, 1, beta1);
      track(vWeight, 1, beta2);
      const root = sqrt(vWeight);
      const change = mul(div(m, add(sqrt(v), mul(root, epsilon))), div(mul(root, rate), mWeight));
      const decay = decayOf(variable);
      return decay === 0 ? change : add(change, mul(mul(castTo(variable.read(), change.dtype), decay), rate));
    },
  });
}
