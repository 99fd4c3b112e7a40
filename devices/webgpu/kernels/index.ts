// Which calls have a kernel, and what each comes to. Nothing here needs a GPU, so the dispatching thread asks it too.
import {
  expr,
  sizeOf,
  type Expr,
  type Fusion,
  type GraphNode,
  type OpRecord,
  type OpSpec,
  type Support,
} from '../../../sdk/index.js';
import { Plan, type KernelTable, type Target } from '../plan.js';
import { canRender } from '../wgsl/expression.js';
import { CONVOLUTION_KERNELS } from './convolution.js';
import { COPY_KERNELS } from './copy.js';
import { CREATION_KERNELS } from './creation.js';
import { INDEXING_KERNELS } from './indexing.js';
import { ARITHMETIC_KERNELS, buffersOf, map } from './map.js';
import { MATMUL_KERNELS } from './matmul.js';
import { POOLING_KERNELS } from './pooling.js';
import { MAX_TOP_K_LENGTH, reduce, REDUCE_KERNELS } from './reduce.js';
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
/** Its two operands and its output. */
const PRODUCT_BUFFERS = 3;
/** What a fused reduction reads is never stored, so no buffer bounds it. Beyond this a fold's counter could wrap. */
const MAX_FOLDED = 2 ** 31;

/** The op as one expression that WGSL can hold, if it is that. */
export function expressionOf(record: OpRecord | undefined, { inputs, attrs }: OpSpec): Expr | undefined {
  const terms = record?.scalar && inputs.map(({ dtype }, i) => expr.input(i, dtype));
  const expression = terms && record.scalar!(terms, attrs);
  return expression && canRender(expression) ? expression : undefined;
}

export function compiles({ fusion }: GraphNode): boolean {
  if (!fusion) return true;
  return canRender(fusion.expr) && (fusion.kind !== 'head' || sizeOf(fusion.core!.inputs[0].shape) <= MAX_FOLDED);
}

export function supports(record: OpRecord | undefined, op: OpSpec): Support {
  if (op.name === 'TopKV2' && op.inputs[0].shape.at(-1)! > MAX_TOP_K_LENGTH)
    return `its TopKV2 kernel takes rows of up to ${MAX_TOP_K_LENGTH} elements`;
  const hasKernel = KERNELS.has(op.name) || PRODUCTS.has(op.name) || expressionOf(record, op) !== undefined;
  return hasKernel || `it has no kernel for this ${op.name}`;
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

/** @param fusion An elementwise op comes as a `map`. */
export function planOp(target: Target, op: OpSpec, fusion: Omit<Fusion, 'ops'> | undefined): Plan {
  const plan = new Plan(target, op);
  const { inputs, outputs } = plan.call;
  // With nothing to compute, only the checks on indices are left.
  if (outputs.every(({ shape }) => sizeOf(shape) === 0) && !Object.hasOwn(INDEXING_KERNELS, op.name)) return plan;
  if (fusion?.kind === 'map') map(plan, { expr: fusion.expr, inputs }, outputs[0]);
  else if (fusion?.kind === 'head') reduce(plan, fusion.core!, { expr: fusion.expr, inputs }, outputs[0]);
  else if (fusion) planTail(plan, fusion.core!, fusion.expr);
  else if (PRODUCTS.has(op.name)) PRODUCTS.get(op.name)!(plan, plan.call, { output: outputs[0] });
  else KERNELS.get(op.name)!(plan, plan.call);
  return plan;
}
