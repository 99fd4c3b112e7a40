// What the GraphDef and ONNX plugins share. It is not an entry of the package.
export { Constant, Weights, type Stored } from './constants.js';
export { Codec, WIRE, type List } from './codec.js';
export { atNode, prefixed } from './errors.js';
export { feedsRule, fits, guardFixedBatch, toFeed, type GraphInputInfo } from './feeds.js';
export { formatOf, isText, type Format } from './formats.js';
export { EXPORT_OPTIONS, freeze, type Exportable, type ExportOptions, type Frozen, type Target } from './freeze.js';
export { checkArray, checkHeap } from './heap.js';
export { inOrder } from './order.js';
export { branchResults, graphsOf } from './pieces.js';
export { Program, programCache, runPlaced, TRACE_BYTES, type Run } from './program.js';
export { byRow, reduceSegments, type Combine } from './segments.js';
export { CONTEXT, loadFrom, SOURCE } from './source.js';
export { Unsupported } from './unsupported.js';
export { readInts } from './values.js';
export { suppressOverlaps, type Box } from './boxes.js';
