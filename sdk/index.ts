// tensoryard/sdk: all that a plugin may import. It loads no device.
export * from './base/status.js';
export { checkNameLength, LIMITS, StructureBudget } from './base/limits.js';
export * from './base/dtype.js';
export {
  broadcastShapes,
  bytesOf,
  checkLiteralSize,
  checkShape,
  formatShape,
  formatSpec,
  normalizeAxis,
  sameShape,
  sizeOf,
  stridesOf,
  type HostTensor,
  type Shape,
  type TensorSpec,
} from './base/shape.js';
export {
  isTensor,
  isVariable,
  type DeviceRef,
  type Literal,
  type NestedArray,
  type Operand,
  type Scalar,
  type Tensor,
  type Variable,
  type WaitOptions,
} from './contract/tensor.js';
export * from './contract/attrs.js';
export * from './contract/expr.js';
export * from './ops/geometry/index.js';
export * from './contract/op.js';
export { PRIMITIVE_OPS, STANDARD_OPS } from './ops/records/index.js';
export type { Deferred } from './base/async/future.js';
/** @internal */
export { onAbort } from './base/async/abort.js';
/** @internal */
export { awakeClock, setDeadline } from './base/async/deadline.js';
export { isThenable } from './base/async/future.js';
/** @internal */
export { onRejection } from './base/async/future.js';
export { Queue } from './base/async/queue.js';
export * from './context/context.js';
export type * from './contract/device.js';
export { defineDevice } from './context/define.js';
export type { DeviceState } from './core/driver.js';
export type { DeviceMemory, MemoryReport } from './core/memory.js';
export * from './context/wrap.js';
export type { Explanation, InputCopy } from './dispatch/explain.js';
export type { PlacementReason } from './dispatch/placement.js';
export type { CopyPolicy } from './core/scope.js';
export type { Observer } from './core/placement-log.js';
export { DeviceName, shortName, type DeviceNameFields } from './base/names.js';
export { specOfParts } from './ops/group-ops.js';
export { checkResults, runReference } from './ops/reference.js';
export { checkOptions, checkValue, option, type OptionRule } from './base/options.js';
export { DISPATCH_OPTIONS, type DispatchOptions } from './core/runtime.js';
export type { CustomGradient } from './tape/custom-gradient.js';
export type { GradientOptions, Tape, TapeOptions } from './tape/tape.js';
export type * from './contract/files.js';
export * from './training/index.js';
export { clock } from './base/observers.js';
export { KernelStates, keyOfAttrs } from './core/kernel-states.js';
export type { KernelCode, KernelDefinition, KernelTarget } from './core/kernel-table.js';
export { loadModule, MODULE_REF, resolveModule, type ModuleRef, type ResolvedModule } from './contract/modules.js';
export { loadPeer } from './base/peers.js';
export { API_VERSION, definePlugin, type Plugin, type PluginHost } from './contract/plugin.js';
export type { TensorTracker } from './core/lifetimes.js';
export {
  HOST_VALUE,
  type Fusion,
  type Graph,
  type GraphInput,
  type GraphNode,
  type GraphValue,
} from './contract/graph.js';
export { reuseBuffers, type BufferPlan } from './graph/passes/reuse-buffers.js';
export type { FunctionOptions, TracedFunction } from './graph/function.js';
export type { GraphConstant, PrintableGraph } from './graph/print.js';
export type { Piece } from './graph/passes/partition.js';
