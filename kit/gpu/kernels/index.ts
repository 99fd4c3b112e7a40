// Which calls have a kernel, and the plan for each. Nothing here needs a GPU, so the dispatching thread asks it too.
import {
  expr,
  sizeOf,
  StatusError,
  type Expr,
  type GraphNode,
  type OpRecord,
  type OpSpec,
  type Support,
} from '../../../sdk/index.js';
import { Plan, type KernelTable, type Target } from '../plan.js';
import { termsOf } from '../../expr.js';
import { CONVOLUTION_KERNELS } from './convolution.js';
import { COPY_KERNELS } from './copy.js';
import { CREATION_KERNELS } from './creation.js';
import { INDEXING_KERNELS } from './indexing.js';
import { buffersOf } from './formula.js';
import { ARITHMETIC_KERNELS, map } from './map.js';
import { MATMUL_KERNELS } from './matmul.js';
import { POOLING_KERNELS } from './pooling.js';
import { MAX_TOP_K_LENGTH, reduce, reducedAxes, REDUCE_KERNELS } from './reduce.js';
import { sumsSegments } from './segments.js';
import { SOFTMAX_KERNELS } from './softmax.js';

const PRODUCTS = new Map(Object.entries({ ...MATMUL_KERNELS, ...CONVOLUTION_KERNELS }));
const KERNELS = new Map(
  Object.entries({
    ...ARITHMETIC_KERNELS,
    ...REDUCE_KERNELS,
    ...SOFTMAX_KERNELS,
    ...COPY_KERNELS,
    ...INDEXING_KERNELS,
    ...CREATION_KERNELS,
    ...POOLING_KERNELS,
  } satisfies KernelTable),
);
/** The buffers of a product: its two operands and its output. */
const PRODUCT_BUFFERS = 3;
/** Kernels count elements in 32 bits, and some in signed ones. */
export const MAX_ELEMENTS = 2 ** 31 - 1;

const canRender = (types: Target['types'], root: Expr): boolean => termsOf(root).every(({ dtype }) => dtype in types);

type FusedOp = OpSpec & Pick<GraphNode, 'fusion'>;

/** The op as one expression, if it is that. */
export function expressionOf(record: OpRecord | undefined, { inputs, attrs, fusion }: FusedOp): Expr | undefined {
  if (fusion) return fusion.kind === 'map' ? fusion.expr : undefined;
  const terms = inputs.map(({ dtype }, i) => expr.input(i, dtype));
  return record?.scalar?.(terms, attrs);
}

/** For a device's `compiles`. */
export function canPlanNode(types: Target['types'], { fusion }: GraphNode): boolean {
  if (!fusion) return true;
  return (
    canRender(types, fusion.expr) && (fusion.kind !== 'head' || sizeOf(fusion.core!.inputs[0].shape) <= MAX_ELEMENTS)
  );
}

/** For a device's `supports`. */
export function canPlan(types: Target['types'], record: OpRecord | undefined, op: OpSpec): Support {
  if (op.name === 'TopKV2' && op.inputs[0].shape.at(-1)! > MAX_TOP_K_LENGTH)
    return `its TopKV2 kernel takes rows of up to ${MAX_TOP_K_LENGTH} elements`;
  if (op.name === 'UnsortedSegmentSum' && !sumsSegments(op))
    return 'it sums so many elements into so many segments only in float32 and int32';
  if (KERNELS.has(op.name) || PRODUCTS.has(op.name)) return true;
  const expression = expressionOf(record, op);
  return (expression !== undefined && canRender(types, expression)) || `it has no kernel for this ${op.name}`;
}

/** A tail with more buffers than fit beside the product's is a map of its own. */
function planTail(plan: Plan, core: OpSpec, expression: Expr): void {
  const {
    inputs,
    outputs: [output],
  } = plan.call;
  const multiply = PRODUCTS.get(core.name)!;
  const tail = { expr: expression, inputs };
  if (buffersOf(tail).length + PRODUCT_BUFFERS <= plan.target.maxBuffers)
    return multiply(plan, plan.call, { output, tail });
  const product = plan.temporary(output.dtype, output.shape);
  multiply(plan, plan.call, { output: product });
  map(plan, { expr: expression, inputs: [...inputs, product] }, output);
}

/** An op that `canPlan` accepts, or a node that `canPlanNode` does. */
export function planOp(target: Target, record: OpRecord | undefined, op: FusedOp): Plan {
  const { fusion } = op;
  const expression = expressionOf(record, op);
  const plan = new Plan(target, op);
  const { inputs, outputs } = plan.call;
  if ([...inputs, ...outputs].some(({ shape }) => sizeOf(shape) > MAX_ELEMENTS)) {
    const message = `GPU kernels take tensors of up to ${MAX_ELEMENTS} elements. Split the tensor, or keep it on a CPU device.`;
    throw new StatusError('RESOURCE_EXHAUSTED', message);
  }
  // With nothing to compute, only the checks on indices are left.
  if (outputs.every(({ shape }) => sizeOf(shape) === 0) && !Object.hasOwn(INDEXING_KERNELS, op.name)) return plan;
  if (expression) map(plan, { expr: expression, inputs }, outputs[0]);
  else if (fusion?.kind === 'head') {
    const core = fusion.core!;
    reduce(plan, core.name, core.inputs[0].shape, reducedAxes(core), { expr: fusion.expr, inputs }, outputs[0]);
  } else if (fusion) planTail(plan, fusion.core!, fusion.expr);
  else if (PRODUCTS.has(op.name)) PRODUCTS.get(op.name)!(plan, plan.call, { output: outputs[0] });
  else KERNELS.get(op.name)!(plan, plan.call);
  return plan;
}
