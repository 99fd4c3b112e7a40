// tensoryard/sdk: all that a plugin may import. It loads no device.
export * from './status.js';
export { checkNameLength, LIMITS, StructureBudget } from './limits.js';
export * from './values/dtype.js';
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
} from './values/shape.js';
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
} from './values/tensor.js';
export * from './ops/attrs.js';
export * from './ops/expr.js';
export * from './ops/geometry/index.js';
export * from './ops/record.js';
export { PRIMITIVE_OPS, STANDARD_OPS } from './ops/records/index.js';
export type { Deferred } from './async/future.js';
/** @internal */
export { onAbort } from './async/abort.js';
/** @internal */
export { awakeClock, setDeadline } from './async/deadline.js';
export { isThenable } from './async/future.js';
/** @internal */
export { onRejection } from './async/future.js';
export { Queue } from './async/queue.js';
export * from './context.js';
export type * from './device/contract.js';
export { defineDevice } from './device/define.js';
export type { DeviceState } from './device/driver.js';
export type { DeviceMemory, MemoryReport } from './device/memory.js';
export * from './device/wrap.js';
export type { Explanation, InputCopy } from './dispatch/explain.js';
export type { PlacementReason } from './dispatch/placement.js';
export type { CopyPolicy } from './dispatch/scope.js';
export type { Observer } from './dispatch/trail.js';
export { DeviceName, shortName, type DeviceNameFields } from './names.js';
export { specOfParts } from './ops/group-ops.js';
export { checkResults, runReference } from './ops/reference.js';
export { checkOptions, checkValue, option, type OptionRule } from './options.js';
export { DISPATCH_OPTIONS, type DispatchOptions } from './runtime.js';
export type { CustomGradient } from './tape/custom-gradient.js';
export type { GradientOptions, Tape, TapeOptions } from './tape/tape.js';
export type * from './files.js';
export * from './training/index.js';
export { clock } from './observers.js';
export { KernelStates, keyOfAttrs } from './plugins/kernel-states.js';
export type { KernelCode, KernelDefinition, KernelTarget } from './plugins/kernels.js';
export { loadModule, MODULE_REF, resolveModule, type ModuleRef, type ResolvedModule } from './plugins/modules.js';
export { loadPeer } from './plugins/peers.js';
export { API_VERSION, definePlugin, type Plugin, type PluginHost } from './plugins/plugin.js';
export type { TensorTracker } from './values/lifetimes.js';
export {
  HOST_VALUE,
  type Fusion,
  type Graph,
  type GraphInput,
  type GraphNode,
  type GraphValue,
} from './graph/graph.js';
export { reuseBuffers, type BufferPlan } from './graph/passes/reuse-buffers.js';
export type { FunctionOptions, TracedFunction } from './graph/function.js';
export type { GraphConstant, PrintableGraph } from './graph/print.js';
export type { Piece } from './graph/passes/partition.js';
