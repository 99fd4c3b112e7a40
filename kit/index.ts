// tensoryard/kit: parts for a device that generates its kernels. The WebGPU and CUDA devices are built of them.
export { BufferPool, type PoolRules } from './buffer-pool.js';
export { planGraph, type PlannedNode } from './gpu/graph.js';
export { canPlan, canPlanNode, planOp } from './gpu/kernels/index.js';
export { calledFunctions, SHARED_FUNCTIONS } from './gpu/library.js';
export { FAULT, type Dispatch, type Plan, type Target, type Tiling } from './gpu/plan.js';
export { bytesOfType } from './gpu/shader.js';
