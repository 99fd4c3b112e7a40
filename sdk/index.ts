// tensoryard/sdk: the SDK without a device. Its names are released, so none may go; parts for building devices are added
// to tensoryard/kit instead.
import { Context as ContextClass } from './context/context.js';
import type { Context as ContextInterface } from './contract/context.js';

export type Context = ContextInterface;
export const Context = ContextClass;

export { isThenable, type Deferred } from './base/async/future.js';
export { Queue } from './base/async/queue.js';
export { clock } from './base/clock.js';
export {
  ALL_TYPES,
  allocate,
  arrayNameOf,
  bytesPerElement,
  copyOf,
  decodeData,
  DTYPES,
  encodeData,
  FLOAT_TYPES,
  holdsBits,
  INDEX_TYPES,
  INTEGER_TYPES,
  isDataOf,
  isFloat,
  isInteger,
  isNarrow,
  NUMBER_TYPES,
  VALUE_TYPES,
  viewOf,
  widen,
  withNarrow,
  type DType,
  type DTypeInfo,
  type NumericData,
  type TensorData,
  type ValueType,
} from './base/dtype.js';
export { checkNameLength, LIMITS, StructureBudget } from './base/limits.js';
export type { Literal, NestedArray, Scalar } from './base/literal.js';
export { DeviceName, shortName, type DeviceNameFields } from './base/names.js';
export { checkOptions, checkValue, option, type OptionRule } from './base/options.js';
export { loadPeer } from './base/peers.js';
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
  invalid,
  printable,
  printableLines,
  show,
  STATUS_CODES,
  StatusError,
  statusOf,
  type StatusCode,
  type StatusDetails,
} from './base/status.js';

export { attr, type AttrDef, type AttrDefs, type Attrs, type AttrsOf, type AttrValue } from './contract/attrs.js';
export type {
  AdoptOptions,
  CloseOptions,
  CopyPolicy,
  CurrentDevice,
  DeviceInfo,
  DeviceMemory,
  DeviceState,
  DispatchOptions,
  LiteralOptions,
  MemoryReport,
  TensorOptions,
  TensorTracker,
  TidyOptions,
  VariableOptions,
} from './contract/context.js';
export type {
  Collective,
  CopySource,
  CustomDevice,
  CustomInput,
  CustomOp,
  Device,
  DeviceHandle,
  DeviceHost,
  DeviceInput,
  DeviceOp,
  DeviceProperties,
  Eventually,
  Kernel,
  Loans,
  ModuleKernel,
  PhysicalDevice,
  Precision,
  Program,
  Reduction,
  RunNode,
  Span,
  Support,
} from './contract/device.js';
export type {
  Explanation,
  InputCopy,
  LayoutNotes,
  Observer,
  PlacementReason,
  PlannedCollective,
} from './contract/explanation.js';
export { expr, type BinaryOp, type CompareOp, type Expr, type UnaryOp } from './contract/expr.js';
export type { FileSystem, ReadableFile, WritableFile } from './contract/files.js';
export {
  HOST_VALUE,
  type CompilerGraph,
  type CompilerInput,
  type PrintableGraph,
  type FunctionOptions,
  type Fusion,
  type Graph,
  type GraphConstant,
  type GraphInput,
  type GraphNode,
  type GraphValue,
  type Piece,
  type TracedFunction,
} from './contract/graph.js';
export type { KernelCode, KernelDefinition, KernelTarget } from './contract/kernels.js';
export { loadModule, MODULE_REF, resolveModule, type ModuleRef, type ResolvedModule } from './contract/modules.js';
export {
  defineOp,
  intsOf,
  type InputDef,
  type InputGradients,
  type InputSpec,
  type OpInputs,
  type OpRecord,
  type OpSample,
  type OpSpec,
  type ReferenceOp,
  type TensorOp,
} from './contract/op.js';
export { API_VERSION, type Plugin, type PluginHost } from './contract/plugin.js';
export type { AxisLabels, LocalOp, ShardingRule } from './contract/sharding.js';
export type { CustomGradient, GradientOptions, Tape, TapeOptions } from './contract/tape.js';
export {
  isTensor,
  isVariable,
  type DeviceRef,
  type Operand,
  type ReadOptions,
  type Tensor,
  type Variable,
  type WaitOptions,
} from './contract/tensor.js';

export { aroundAxis, markAxes, resolveGather, type GatherGeometry } from './ops/geometry/axes.js';
export { BLOCK_MOVES, wholeBlock, type BlockCopy, type LocatedOp, type Strided } from './ops/geometry/moves.js';
export { bilinearPositions, nearestPositions, type Interpolation } from './ops/geometry/resize.js';
export { resolveStridedSlice, type ResolvedSlice } from './ops/geometry/slices.js';
export { byteStrides, coalesce, type StridedAxis } from './ops/geometry/strides.js';
export { resolvePoolWindow, resolveWindow, type WindowAxis, type WindowGeometry } from './ops/geometry/window.js';
export { specOfParts } from './ops/group-ops.js';
export { PRIMITIVE_OPS, STANDARD_OPS } from './ops/records/index.js';
export { checkResults, runReference } from './ops/reference.js';

export { KernelStates, keyOfAttrs } from './core/kernel-states.js';
export { DISPATCH_OPTIONS } from './core/runtime.js';

export type { LoopOptions } from './graph/control.js';
export { cond, whileLoop, type Predicate } from './graph/control-flow.js';
export { remat } from './graph/remat.js';
export { reuseBuffers, type BufferPlan } from './graph/passes/reuse-buffers.js';

export { definePlugin } from './context/define-plugin.js';
export { defineDevice } from './context/define.js';
export { wrapDevice, type Next, type RunGraph, type Wrapped, type WrappedOp, type Wrapper } from './context/wrap.js';

export { customGradient, grad, valueAndGrad, type Following, type Loss } from './training/grad.js';
export { Optimizer, type UpdateRule } from './training/optimizer.js';
export { clipByGlobalNorm, globalNorm } from './training/clip.js';
export { adam, adamW, sgd, type AdamOptions, type AdamWOptions, type SgdOptions } from './training/rules.js';
export type { Mirror, Tree } from './training/tree.js';
