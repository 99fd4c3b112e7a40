// tensoryard/plugins/onnx: ONNX models, in and out, and ONNX Runtime as a device.
export { exportOnnx, saveOnnx, type ExportOnnxOptions } from './export/index.js';
export { onnxruntimeDevice } from './runtime/index.js';
export type { ExecutionProvider, OnnxruntimeOptions } from './runtime/options.js';
export type { GraphInputInfo } from '../importer/index.js';
export { loadOnnx, type LoadOnnxOptions } from './import/load.js';
export type { OnnxModel } from './import/model.js';
