// A small training run, which the release starts and a later version resumes.
import { adam, sgd } from 'tensoryard';
import { add, mul, square, sum } from 'tensoryard/ops';

export const OPTIMIZERS = {
  adam: (variables) => adam(variables, { learningRate: 0.1 }),
  momentum: (variables) => sgd(variables, { learningRate: 0.01, momentum: 0.9 }),
};

export function training(ctx, name) {
  const [weights, bias] = [ctx.variable([0.5, -1, 2]), ctx.variable([0.25])];
  const optimizer = OPTIMIZERS[name]({ layers: [{ weights, bias }] });
  return {
    weights,
    state: { weights, bias, ...optimizer.state },
    step: () => ctx.tidy(() => void optimizer.minimize(() => sum(square(add(mul(weights, [1, 2, 3]), bias))))),
  };
}
