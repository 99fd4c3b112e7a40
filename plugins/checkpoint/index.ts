// tensoryard/plugins/checkpoint: tensors and variables in safetensors, .npy and .npz files.
export type { DtypeOptions } from './convert.js';
export {
  createFile,
  openFile,
  pathBeside,
  reading as withOpenFile,
  writing as withNewFile,
  type Path,
} from './files.js';
export * from './load.js';
export { LOCAL_FILES } from './local-files.js';
export type { Named } from './names.js';
export * from './npy.js';
export * from './save.js';
export { CHECKPOINT_LIMITS } from './limits.js';
