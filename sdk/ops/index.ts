// tensoryard/ops: a typed function for each op.
export * from './functions/activations.js';
export * from './functions/arithmetic.js';
export * from './functions/bits.js';
export * from './functions/creation.js';
export * from './functions/images.js';
export * from './functions/indexing.js';
export * from './functions/layers.js';
export * from './functions/logic.js';
export * from './functions/reductions.js';
export * from './functions/shapes.js';
export * from './functions/slicing.js';
export * from './functions/volumes.js';
