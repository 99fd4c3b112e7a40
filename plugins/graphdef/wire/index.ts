// TensorFlow's wire format, for a device or tool that talks to TensorFlow.
export { encodeAttrs } from './attrs.js';
export * from './messages.js';
export { encodeGraph, type EncodedGraph, type EncodeGraphOptions } from './nodes.js';
export { loadSchema, type MessageCodec, type Schema } from './schema.js';
export { decodeShape, decodeTensor, decodeType, encodeShape, encodeTensor, encodeType } from './tensors.js';
