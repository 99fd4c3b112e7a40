// Which calls of the standard ops TensorFlow 2.19 runs as their records say.
import { needsWidening, WHOLE_COMPOSITES } from '../../formats/tensorflow/index.js';
import { narrowTypeOf } from '../../kit/index.js';
import {
  bytesOf,
  holdsBits,
  INTEGER_TYPES,
  isFloat,
  isNarrow,
  sameShape,
  sizeOf,
  STANDARD_OPS,
  type Collective,
  type DType,
  type GraphNode,
  type OpSpec,
} from '../../sdk/index.js';

/** Most composite ops arrive in pieces, so a call under such a name may be of a plugin's op. */
export const STANDARD = new Set(STANDARD_OPS.filter(({ composite }) => !composite).map(({ name }) => name));

function byOp<T>(entries: readonly (readonly [T, string])[]): ReadonlyMap<string, T> {
  return new Map(entries.flatMap(([value, ops]) => ops.split(/\s+/).map((op) => [op, value] as const)));
}

/** The values of T for which TensorFlow's CPU has no kernel. */
const CPU_GAPS = byOp<readonly DType[]>([
  [INTEGER_TYPES, 'Reciprocal RealDiv'],
  [['uint8'], 'MatMul BatchMatMulV2'],
]);

/** The most axes that TensorFlow's kernels take. */
const MAX_RANKS = byOp([
  [6, 'Pad PadV2'],
  [7, 'ArgMax ArgMin'],
  [8, 'Slice StridedSlice StridedSliceGrad ReverseV2 Where'],
]);
const MAX_BROADCAST_RANK = 5;
const BROADCASTING = new Set(
  `AddV2 Sub Mul RealDiv DivNoNan FloorDiv FloorMod Pow Maximum Minimum SquaredDifference Equal NotEqual Less LessEqual
  Greater GreaterEqual LogicalAnd LogicalOr BroadcastTo BitwiseAnd BitwiseOr BitwiseXor LeftShift RightShift`.split(
    /\s+/,
  ),
);
/** An input that is read from host memory travels inside its op's message. */
const MAX_INLINE_BYTES = 8 << 20;
const ON_IMAGES = /Conv2[dD]|Pool|^Resize/;

export function missingOnCpu({ name, attrs }: OpSpec): string | undefined {
  return CPU_GAPS.get(name)?.includes(attrs.T as DType)
    ? `TensorFlow has no ${attrs.T as DType} ${name} kernel`
    : undefined;
}

/** Why TensorFlow's kernel, if there is one, would refuse this call or get it wrong. */
export function whyUnsupported(op: OpSpec): string | undefined {
  const flaw = flawOf(op);
  return flaw && `TensorFlow's ${op.name} ${flaw}`;
}

function flawOf(op: OpSpec): string | undefined {
  const { name, attrs, inputs, outputs } = op;
  if (needsWidening(op)) return `is not relied on to round ${narrowTypeOf(op)} only once`;
  if (name === 'Cast' && roundsTwice(inputs[0].dtype, outputs[0].dtype)) return 'rounds twice, by way of float32';
  const rank = Math.max(inputs[0]?.shape.length ?? 0, outputs[0]?.shape.length ?? 0);
  if (rank > MAX_BROADCAST_RANK) {
    if (rank > (MAX_RANKS.get(name) ?? rank)) return `takes at most ${MAX_RANKS.get(name)} axes`;
    // SelectV2 merges no axes.
    const isTooWide =
      name === 'SelectV2'
        ? inputs.some(({ shape }) => !sameShape(shape, outputs[0].shape))
        : BROADCASTING.has(name) && broadcastRank(op) > MAX_BROADCAST_RANK;
    if (isTooWide) return `broadcasts over at most ${MAX_BROADCAST_RANK} axes`;
  }
  if (name === 'Where' && bytesOf(inputs[0]) > MAX_INLINE_BYTES) return 'would have to be sent its whole input again';
  if (name === 'FusedBatchNormV3') return 'leaves its last outputs undefined';
  if (name === 'SoftmaxCrossEntropyWithLogits') return 'gives NaN for a class that is masked with -Infinity';
  if (name === 'Round' && !isFloat(attrs.T as DType)) return 'gives zeros for integers';
  if (name === 'Where' && inputs[0].shape.length === 0) return 'takes no scalar';
  return rank === 4 && ON_IMAGES.test(name) ? flawOnImages(op) : undefined;
}

/** The int32 values that float32 rounds are all beyond float16's range. */
function roundsTwice(from: DType, to: DType): boolean {
  return holdsBits(to) && (from === 'float64' || (to === 'bfloat16' && (from === 'int32' || from === 'int64')));
}

function flawOnImages({ name, attrs, inputs, outputs }: OpSpec): string | undefined {
  const { strides, dilations } = attrs as Partial<Record<string, readonly number[]>>;
  if ([...inputs, ...outputs].some(({ shape }) => sizeOf(shape) === 0)) return 'is not reliable on empty tensors';
  if (name !== 'Conv2D' && dilations?.some((step) => step !== 1)) return 'has no dilation';
  if (name.startsWith('Depthwise') && strides![1] !== strides![2]) return 'needs equal strides';
  if (name !== 'MaxPoolGradGrad') return undefined;
  if (sizeOf(inputs[2].shape) === sizeOf(outputs[0].shape))
    return 'may write zeros over an input of the size of its result';
  return attrs.padding === 'EXPLICIT' ? 'has no explicit padding' : undefined;
}

/** Neighbouring axes count as one if the same inputs are stretched along them. */
function broadcastRank({ inputs, outputs: [{ shape }] }: OpSpec): number {
  const stretched = shape.flatMap((length, axis) =>
    length === 1 ? [] : inputs.map((input) => !input.value && input.shape.at(axis - shape.length) !== length).join(),
  );
  return stretched.filter((pattern, i) => pattern !== stretched[i - 1]).length;
}

/** A ring would round a narrow sum at each task, and TensorFlow gathers and broadcasts no bfloat16 or int8. */
export function hasCollective(collective: Collective, dtype: DType, deviceType: string): boolean {
  if (isNarrow(dtype)) return dtype === 'float16' && collective.kind !== 'allReduce';
  const isMean = collective.kind === 'allReduce' && collective.reduction === 'mean';
  return isFloat(dtype) || ((dtype === 'int32' || dtype === 'int64') && !isMean && deviceType === 'CPU');
}

/** XLA checks no data, draws other random numbers, and lacks some kernels. These stay out of its functions. */
const OUTSIDE_XLA = new Set(
  `GatherV2 UnsortedSegmentSum SparseSoftmaxCrossEntropyWithLogits StatelessRandomNormal StatelessRandomUniform Where
  MaxPoolGradGrad ResizeBilinear ResizeBilinearGrad ResizeNearestNeighbor ResizeNearestNeighborGrad`.split(/\s+/),
);
const INTEGERS_OUTSIDE_XLA = /^(FloorDiv|FloorMod|Pow)$|Pool|Conv2D/;

export function suitsXla({ name, attrs, inputs, outputs }: GraphNode): boolean {
  if (WHOLE_COMPOSITES.includes(name)) return false;
  if (OUTSIDE_XLA.has(name) || (INTEGERS_OUTSIDE_XLA.test(name) && !isFloat(attrs.T as DType))) return false;
  // XLA keeps more precision than a narrow dtype has, and drops casts through one.
  if (narrowTypeOf({ inputs, outputs })) return false;
  if (attrs.incompatible_shape_error === false || (name.includes('Pool') && attrs.padding === 'EXPLICIT')) return false;
  return name === 'Cast' || [...inputs, ...outputs].every(({ dtype }) => dtype !== 'string' && dtype !== 'uint8');
}
