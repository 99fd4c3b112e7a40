// Which calls have a kernel, and the plan for each. Nothing here needs a GPU, so the dispatching thread asks it too.
import {
  bytesPerElement,
  expr,
  isNarrow,
  sizeOf,
  StatusError,
  widen,
  type Expr,
  type GraphNode,
  type OpRecord,
  type OpSpec,
  type Support,
  type TensorSpec,
} from '../../../sdk/index.js';
import type { View, Viewed } from '../../views.js';
import { isSameSize } from '../in-place.js';
import { Plan, type Call, type KernelTable, type Target, type Value } from '../plan.js';
import { inputsOf, termsOf } from '../../expr.js';
import { ATTENTION_KERNELS } from './attention.js';
import { CONVOLUTION_KERNELS } from './convolution.js';
import { COPY_KERNELS } from './copy.js';
import { CREATION_KERNELS } from './creation.js';
import { INDEXING_KERNELS } from './indexing.js';
import { buffersOf } from './formula.js';
import { ARITHMETIC_KERNELS, BITWISE_KERNELS, castOnce, map } from './map.js';
import { MATMUL_KERNELS } from './matmul.js';
import { POOLING_KERNELS } from './pooling.js';
import { RANDOM_KERNELS } from './random.js';
import { MAX_TOP_K_LENGTH, reduce, REDUCE_KERNELS, reducedAxes, SCAN_KERNELS } from './reduce.js';
import { segmentSum } from './segments.js';
import { ROW_KERNELS } from './softmax.js';

const PRODUCTS = new Map(Object.entries({ ...MATMUL_KERNELS, ...CONVOLUTION_KERNELS }));
/** Kernels that take narrow dtypes as they are. */
const NARROW_KERNELS: KernelTable = {
  ...REDUCE_KERNELS,
  ...ROW_KERNELS,
  ...ATTENTION_KERNELS,
  ...COPY_KERNELS,
  ...INDEXING_KERNELS,
  ...BITWISE_KERNELS,
  ...RANDOM_KERNELS,
  Cast: castOnce,
};
const KERNELS = new Map(
  Object.entries({
    ...NARROW_KERNELS,
    ...ARITHMETIC_KERNELS,
    ...SCAN_KERNELS,
    ...CREATION_KERNELS,
    ...POOLING_KERNELS,
    UnsortedSegmentSum: segmentSum,
  } satisfies KernelTable),
);
/** These check their indices even if there is nothing to compute. */
const CHECKS_INDICES = new Set(['GatherV2', 'UnsortedSegmentSum']);
/** The buffers of a product: its two operands and its output. */
const PRODUCT_BUFFERS = 3;
/** Kernels count elements in 32 bits, and some in signed ones. */
export const MAX_ELEMENTS = 2 ** 31 - 1;

/** There is no arithmetic in a narrow dtype: it is only read, and cast to and from its wide one. */
function canRender(types: Target['types'], root: Expr): boolean {
  return termsOf(root).every((term) => {
    const dtypes = [term, ...('args' in term ? term.args : [])].map(({ dtype }) => dtype);
    const isConversion = term.op === 'cast' && widen(dtypes[0]) === widen(dtypes[1]);
    return term.dtype in types && (term.op === 'input' || isConversion || !dtypes.some(isNarrow));
  });
}

export type FusedOp = OpSpec & Pick<GraphNode, 'fusion'> & { readonly viewed?: Viewed };

/** The op as one expression, if it is that. */
export function expressionOf(record: OpRecord | undefined, { inputs, attrs, fusion }: FusedOp): Expr | undefined {
  if (fusion) return fusion.kind === 'map' ? fusion.expr : undefined;
  const terms = inputs.map(({ dtype }, i) => expr.input(i, dtype));
  return record?.scalar?.(terms, attrs);
}

/** Whether a node is a product that converts its operands as it reads them. */
export function convertsOperands({ fusion, inputs }: FusedOp): boolean {
  return fusion?.kind === 'tail' && fusion.core!.inputs.some(({ dtype }, i) => dtype !== inputs[i].dtype);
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

  const expression = expressionOf(record, op);
  if (expression) return canRender(types, expression) || `it has no kernel for this ${op.name}`;
  if (!KERNELS.has(op.name) && !PRODUCTS.has(op.name)) return `it has no kernel for this ${op.name}`;
  // The SDK then casts around the wide op.
  const narrow = [...op.inputs, ...op.outputs].find(({ dtype }) => isNarrow(dtype));
  const takesNarrow = Object.hasOwn(NARROW_KERNELS, op.name) || Object.hasOwn(MATMUL_KERNELS, op.name);
  return !narrow || takesNarrow || `its ${op.name} kernel does not take ${narrow.dtype}`;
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

/** The call as its kernel sees it, with the slots of the node's `call`. */
function viewedCall(call: Call, { op, views }: Viewed): Call {
  const locate = ({ dtype, shape }: TensorSpec, { slot }: Value, view: View | undefined): Value => {
    const inElements = (bytes: number): number => bytes / bytesPerElement(dtype);
    return {
      dtype,
      shape,
      slot,
      view: view && { first: inElements(view.first), strides: view.strides.map(inElements) },
    };
  };
  const written = views.slice(op.inputs.length);
  return {
    ...call,
    inputs: op.inputs.map((input, i) => locate(input, call.inputs[i], views[i])),
    outputs: op.outputs.map((output, i) => locate(output, call.outputs[written[i]!.id], written[i])),
  };
}

/** The inputs that the op's first output can be written over, the likeliest first. */
export function overwritableInputs(record: OpRecord | undefined, op: FusedOp): number[] {
  const [expression, [output]] = [expressionOf(record, op), op.outputs];
  const isUpdate = op.name === 'DynamicUpdateSlice';
  const read = expression ? inputsOf(expression).map(({ index }) => index) : isUpdate ? [0] : [];
  return read.filter((index) => isSameSize(op.inputs[index], output));
}

/**
 * An op that `canPlan` accepts, or a node that `canPlanNode` does.
 * @param donated The inputs that may be written over. The plan's `overwrites` says if one is.
 */
export function planOp(
  target: Target,
  record: OpRecord | undefined,
  op: FusedOp,
  donated: readonly number[] = [],
): Plan {
  const overwritten = donated.length > 0 ? overwritableInputs(record, op).filter((i) => donated.includes(i)) : [];
  const { fusion } = op;
  const expression = expressionOf(record, op);
  const plan = new Plan(target, op, overwritten.slice(0, 1));
  const { inputs, outputs } = plan.call;
  if ([...inputs, ...outputs].some(({ shape }) => sizeOf(shape) > MAX_ELEMENTS)) {
    const message = `GPU kernels take tensors of up to ${MAX_ELEMENTS} elements. Split the tensor, or keep it on a CPU device.`;
    throw new StatusError('RESOURCE_EXHAUSTED', message);
  }
  // With nothing to compute, only the checks on indices are left.
  if (outputs.every(({ shape }) => sizeOf(shape) === 0) && !CHECKS_INDICES.has(op.name)) return plan;
  if (expression) map(plan, { expr: expression, inputs }, outputs[0]);
  else if (fusion?.kind === 'head') {
    const core = fusion.core!;
    reduce(plan, core.name, core.inputs[0].shape, reducedAxes(core), { expr: fusion.expr, inputs }, outputs[0]);
  } else if (fusion) planTail(plan, fusion.core!, fusion.expr);
  else if (PRODUCTS.has(op.name)) PRODUCTS.get(op.name)!(plan, plan.call, { output: outputs[0] });
  else KERNELS.get(op.name)!(plan, op.viewed ? viewedCall(plan.call, op.viewed) : plan.call);
  return plan;
}
