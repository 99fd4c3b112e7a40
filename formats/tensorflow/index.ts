// TensorFlow's messages and their encodings, shared by the GraphDef plugin and a cluster's devices.
export * from './attrs.js';
export * from './messages.js';
export * from './narrow.js';
export * from './nodes.js';
export * from './output-names.js';
export * from './schema.js';
export * from './tensors.js';
