// Splits TF.js's batches over a mesh. A kernel cannot tell data from weights, but a product or a convolution has its
// batch in a known input. That is split, and the layout spreads from there to all that follows, gradients included.
import type { MeshHandle } from '../../../devices/mesh/index.js';
import {
  checkOptions,
  checkValue,
  invalid,
  option,
  type Context,
  type Shape,
  type Tensor,
} from '../../../sdk/index.js';

export interface DistributeOptions {
  /** The mesh axis that batches are split along. Default: all of its axes. */
  readonly axis?: string;
}

export interface BatchSplit {
  readonly mesh: MeshHandle;
  readonly axes: readonly string[];
}

/** By kernel, the input that holds the batch. */
const BATCH_INPUTS = new Map([
  ...['BatchMatMul', '_FusedMatMul'].map((kernel) => [kernel, 'a'] as const),
  ...['Conv2D', 'FusedConv2D', 'DepthwiseConv2dNative', 'FusedDepthwiseConv2D', 'Conv3D'].map(
    (kernel) => [kernel, 'x'] as const,
  ),
]);

const MESH = option.rule(
  'the handle of a mesh, from ctx.register(meshDevice(...)), or null',
  (value) => typeof (value as Partial<MeshHandle> | undefined)?.layoutOf === 'function',
);

export function batchSplitOf(ctx: Context, mesh: MeshHandle, options: DistributeOptions | undefined): BatchSplit {
  const where = 'distribute';
  checkValue(where, 'the device', mesh, MESH);
  if (mesh.context !== ctx) throw invalid(`${where}: the mesh belongs to another context than the backend.`);
  const names = Object.keys(mesh.axes);
  checkOptions(where, options, { axis: option.oneOf(...names) });
  return { mesh, axes: options?.axis === undefined ? names : [options.axis] };
}

/** The input to split. A product with a transposed first operand sums over the batch, and follows its operands. */
export function batchInputOf(kernel: string, attrs: unknown): string | undefined {
  return (attrs as { transposeA?: boolean } | undefined)?.transposeA ? undefined : BATCH_INPUTS.get(kernel);
}

/** Whether `tensor` is replicated on the mesh. Any other layout came from an earlier split, or from the program. */
export function needsSplit({ mesh }: BatchSplit, tensor: Tensor): boolean {
  if (tensor.backingDevice !== mesh.name || tensor.layout === undefined) return false;
  const { axes, partial } = mesh.layoutOf(tensor);
  return partial.length === 0 && axes.every((names) => names === null);
}

/** TF.js gives a matrix a leading axis of length 1 before it multiplies it. */
export function layoutFor({ axes }: BatchSplit, shape: Shape): (readonly string[] | null)[] {
  return shape.length === 3 && shape[0] === 1 ? [null, axes] : [axes];
}
