// tensoryard/plugins/graphdef: TensorFlow's frozen graphs, in and out.
export { exportGraph, saveGraph, type Exportable, type ExportGraphOptions } from './export.js';
export type { GraphInputInfo } from '../importer/index.js';
export { loadGraph, type LoadGraphOptions } from './load.js';
export type { LoadedGraph } from './loaded-graph.js';
export type { NodeDevices } from './node-devices.js';
export * as wire from './wire.js';
