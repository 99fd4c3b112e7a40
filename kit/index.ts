// tensoryard/kit: parts for a device with a queue, a compiler or generated kernels. The built-in devices use them.
export { onAbort } from '../sdk/base/async/abort.js';
export { awakeClock, setDeadline } from '../sdk/base/async/deadline.js';
export { onRejection } from '../sdk/base/async/future.js';
export { clock } from '../sdk/base/clock.js';
export { LruCache } from '../sdk/base/lru-cache.js';
export { HOST_VALUE, type Fusion } from '../sdk/contract/graph.js';
export { KernelStates, keyOfAttrs } from '../sdk/core/kernel-states.js';
export { reuseBuffers, type BufferPlan } from '../sdk/graph/passes/reuse-buffers.js';
export { producersOf, usersOf } from '../sdk/graph/uses.js';
export { STANDARD_PREFIX } from '../sdk/ops/functions/call.js';
export { aroundAxis, markAxes, resolveGather, type GatherGeometry } from '../sdk/ops/geometry/axes.js';
export { blocksOf, MOVE_OPS, type MovedBlock, type TensorBlock } from '../sdk/ops/geometry/moves.js';
export { bilinearPositions, nearestPositions, type Interpolation } from '../sdk/ops/geometry/resize.js';
export { resolveStridedSlice, type ResolvedSlice } from '../sdk/ops/geometry/slices.js';
export { broadcastStrides, byteStrides, coalesce, type StridedAxis } from '../sdk/ops/geometry/strides.js';
export { resolvePoolWindow, resolveWindow, type WindowAxis, type WindowGeometry } from '../sdk/ops/geometry/window.js';
export { narrowTypeOf, widenAttrs } from '../sdk/ops/narrow.js';
export { ReplicaCheck } from '../sdk/training/replica-check.js';
export { watchLengths, type LengthWatcher } from '../sdk/training/uneven-lengths.js';
export { BufferPool, type PoolRules } from './buffer-pool.js';
export { foldExpr, inputsOf, substitute, termsOf } from './expr.js';
export {
  failedOutcome,
  FailureTracker,
  knownFailure,
  SUCCEEDED,
  type Outcome,
  type Tracked,
} from './failure-tracker.js';
export { planGraph, type PlannedGraph, type PlannedNode } from './gpu/graph.js';
export { donatedInputs, OpCache } from './gpu/in-place.js';
export { canPlan, canPlanNode, compositeKernels, convertsOperands, planOp } from './gpu/kernels/index.js';
export { calledFunctions, SHARED_FUNCTIONS } from './gpu/library.js';
export { NARROW_ELEMENTS } from './gpu/narrow.js';
export { FAULT, type Dispatch, type Plan, type Target, type Tiling } from './gpu/plan.js';
export { bytesOfType } from './gpu/shader.js';
export { probeInProcess, type ProbeOptions, type ProbeOutcome } from './probe.js';
export { CallMemo, idOf, idRange, packSpec, type CallFormat, type PackedSpec, type RunRequest } from './proxy/calls.js';
export { buffersToMove, DeviceProxy, type NumberedFailure, type ProxyCommand } from './proxy/proxy.js';
export type { CommandOptions, Reply, Transport } from './proxy/transport.js';
