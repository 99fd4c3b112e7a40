// Gradient transformations and optimizers. They are written in ops, so they run on any device.
export { customGradient, grad, valueAndGrad, type Following, type Loss } from './grad.js';
export { Optimizer, type UpdateRule } from './optimizer.js';
/** @internal */
export { ReplicaCheck } from './replica-check.js';
export * from './rules.js';
export type { Mirror, Tree } from './tree.js';
/** @internal */
export { watchLengths, type LengthWatcher } from './uneven-lengths.js';
