// Which calls of the standard ops TensorFlow 2.19 runs as their records say.
import {
  INTEGER_TYPES,
  isFloat,
  sizeOf,
  STANDARD_OPS,
  type DType,
  type GraphNode,
  type OpSpec,
} from '../../sdk/index.js';

export const STANDARD = new Set(STANDARD_OPS.map(({ name }) => name));

function byOp<T>(entries: readonly (readonly [T, string])[]): ReadonlyMap<string, T> {
  return new Map(entries.flatMap(([value, ops]) => ops.split(/\s+/).map((op) => [op, value] as const)));
}

/** The values of T for which its CPU has no kernel. */
const CPU_GAPS = byOp<readonly DType[]>([
  [INTEGER_TYPES, 'Reciprocal RealDiv'],
  [['uint8'], 'MatMul BatchMatMulV2'],
]);

/** The most axes that its kernels take. */
const MAX_RANKS = byOp<number>([]);

export function missingOnCpu({ name, attrs }: OpSpec): string | undefined {
  return CPU_GAPS.get(name)?.includes(attrs.T as DType)
    ? `TensorFlow has no ${attrs.T as DType} ${name} kernel`
    : undefined;
}

/** What its kernel, if there is one, would refuse or get wrong. */
export function objectionTo(op: OpSpec): string | undefined {
  const { name, attrs, inputs, outputs } = op;
  const maxRank = MAX_RANKS.get(name);
  if (maxRank && [...inputs, ...outputs].some(({ shape }) => shape.length > maxRank))
    return `TensorFlow's ${name} takes at most ${maxRank} axes`;
  if (name === 'FusedBatchNormV3') return "TensorFlow's FusedBatchNormV3 leaves its last outputs undefined";
  if (name === 'Round' && !isFloat(attrs.T as DType)) return "TensorFlow's integer Round gives zeros";
  if (name === 'Where' && inputs[0].shape.length === 0) return "TensorFlow's Where takes no scalar";
  void sizeOf;
  return undefined;
}

/** XLA does not check data, and draws other random numbers. These stay out of its functions, and run one by one. */
const OUTSIDE_XLA = new Set(
  `GatherV2 UnsortedSegmentSum SparseSoftmaxCrossEntropyWithLogits StatelessRandomNormal StatelessRandomUniform Where`.split(
    ' ',
  ),
);
const INTEGERS_OUTSIDE_XLA = new Set(['RealDiv', 'FloorDiv', 'FloorMod', 'Pow', 'Reciprocal']);

export function suitsXla({ name, attrs, inputs, outputs }: GraphNode): boolean {
  if (OUTSIDE_XLA.has(name) || (INTEGERS_OUTSIDE_XLA.has(name) && !isFloat(attrs.T as DType))) return false;
  return [...inputs, ...outputs].every(({ dtype }) => dtype !== 'string');
}
