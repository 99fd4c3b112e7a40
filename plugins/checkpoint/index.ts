// tensoryard/plugins/checkpoint: tensors and variables in safetensors and .npy files.
export { createFile, openFile, type Path } from './files.js';
export * from './load.js';
export * from './npy.js';
export * from './save.js';
export { CHECKPOINT_LIMITS } from './limits.js';
