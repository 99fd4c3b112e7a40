// Pure functions that turn an op's shapes, attributes and host inputs into positions. Records and kernels share them.
export * from './axes.js';
export * from './moves.js';
export * from './resize.js';
export * from './slices.js';
export * from './strides.js';
export * from './window.js';
