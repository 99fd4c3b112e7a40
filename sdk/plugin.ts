// tensoryard/plugin: all that most devices and plugins need. It has at most 25 values, each in docs/plugin-api.md, and
// types each kernel strictly by its op. It loads no device.
import { definePlugin as defineAnyPlugin } from './context/define-plugin.js';
import { defineDevice as defineAnyDevice, type StrictDefineDevice } from './context/define.js';
import type { StrictPlugin } from './contract/plugin.js';

/** Checks a device and infers its types. The payload is whatever `copyIn` returns, and each kernel is typed by its op. */
export const defineDevice = defineAnyDevice as StrictDefineDevice;
/** Checks a plugin. It may have further members of its own. */
export const definePlugin: <P extends StrictPlugin>(plugin: P & StrictPlugin) => P = defineAnyPlugin;
export { wrapDevice, type Next, type RunGraph, type WrappedOp, type Wrapper } from './context/wrap.js';

export {
  allocate,
  decodeData,
  encodeData,
  FLOAT_TYPES,
  NUMBER_TYPES,
  viewOf,
  type DType,
  type NumericData,
  type TensorData,
  type ValueType,
} from './base/dtype.js';
export {
  broadcastShapes,
  bytesOf,
  normalizeAxis,
  sameShape,
  sizeOf,
  stridesOf,
  type HostTensor,
  type Shape,
  type TensorSpec,
} from './base/shape.js';
export { invalid, StatusError, type StatusCode } from './base/status.js';

export { attr, type Attrs } from './contract/attrs.js';
export type {
  Collective,
  CollectiveOffer,
  CopySource,
  CustomDevice,
  CustomOp,
  Device,
  DeviceCompiler,
  DeviceHandle,
  DeviceHost,
  DeviceInput,
  DeviceKernels,
  DeviceOp,
  DevicePeers,
  DeviceProperties,
  DeviceQueue,
  DeviceStorage,
  Eventually,
  Kernel,
  Loans,
  PhysicalDevice,
  Program,
  Reduction,
  Support,
} from './contract/device.js';
export { expr, type Expr } from './contract/expr.js';
export type { FileSystem, ReadableFile, WritableFile } from './contract/files.js';
export type { CompilerGraph, Graph, GraphNode } from './contract/graph.js';
export type { KernelCode, KernelDefinition } from './contract/kernels.js';
export type { ModuleRef } from './contract/modules.js';
export { isOp, type Kernels, type OpAttrs, type OpName } from './contract/op-types.js';
export {
  defineOp,
  intsOf,
  type AttrsByOp,
  type DefinedOp,
  type InputSpec,
  type OpRecord,
  type OpSpec,
} from './contract/op.js';
export { API_VERSION, type StrictPlugin as Plugin, type StrictPluginHost as PluginHost } from './contract/plugin.js';
export type { Tensor } from './contract/tensor.js';

export { PRIMITIVE_OPS } from './ops/records/index.js';
export { runReference } from './ops/reference.js';
export type { Context } from './index.js';
