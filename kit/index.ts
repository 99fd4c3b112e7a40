// tensoryard/kit: parts for a device with a queue, a compiler or generated kernels. The built-in devices use them.
export { onAbort } from '../sdk/base/async/abort.js';
export { awakeClock, setDeadline } from '../sdk/base/async/deadline.js';
export { onRejection } from '../sdk/base/async/future.js';
export { ReplicaCheck } from '../sdk/training/replica-check.js';
export { watchLengths, type LengthWatcher } from '../sdk/training/uneven-lengths.js';
export { LruCache } from '../sdk/base/lru-cache.js';
export { producersOf, usersOf } from '../sdk/graph/uses.js';
export { blocksOf, MOVE_OPS, type MovedBlock, type TensorBlock } from '../sdk/ops/geometry/moves.js';
export { broadcastStrides } from '../sdk/ops/geometry/strides.js';
export { BufferPool, type PoolRules } from './buffer-pool.js';
export { foldExpr, inputsOf, substitute, termsOf } from './expr.js';
export { FailureTracker, knownFailure, SUCCEEDED, type Outcome, type Tracked } from './failure-tracker.js';
export { planGraph, type PlannedNode } from './gpu/graph.js';
export { canPlan, canPlanNode, planOp } from './gpu/kernels/index.js';
export { calledFunctions, SHARED_FUNCTIONS } from './gpu/library.js';
export { FAULT, type Dispatch, type Plan, type Target, type Tiling } from './gpu/plan.js';
export { bytesOfType } from './gpu/shader.js';
