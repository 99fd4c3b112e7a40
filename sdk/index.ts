// tensoryard/sdk: all that a plugin may import. It loads no device.
export * from './status.js';
export * from './values/dtype.js';
export * from './values/shape.js';
export * from './values/tensor.js';
export * from './ops/attrs.js';
export * from './ops/expr.js';
export * from './ops/geometry/index.js';
export * from './ops/record.js';
export { STANDARD_OPS } from './ops/records/index.js';
