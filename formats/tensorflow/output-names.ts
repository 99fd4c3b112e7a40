// What TensorFlow calls the outputs of each op. A function's body refers to them by these names.

const OPS_BY_OUTPUTS = {
  y: `Neg Abs Sign Square Sqrt Rsqrt Reciprocal Exp Expm1 Log Log1p Sin Cos Erf Floor Ceil Round Sigmoid Tanh
    LogicalNot IsNan IsInf IsFinite Cast ZerosLike OnesLike Transpose`,
  z: `SigmoidGrad TanhGrad AddV2 Sub Mul RealDiv DivNoNan FloorDiv FloorMod Pow Maximum Minimum SquaredDifference
    Equal NotEqual Less LessEqual Greater GreaterEqual LogicalAnd LogicalOr`,
  activations: 'Relu Relu6 LeakyRelu Elu Softplus',
  backprops: 'ReluGrad',
  sum: 'AddN',
  out: 'Cumsum',
  index: 'Where',
  product: 'MatMul',
  softmax: 'Softmax',
  logsoftmax: 'LogSoftmax',
  resized_images: 'ResizeBilinear ResizeNearestNeighbor',
  value: 'ReadVariableOp',
  resource: 'VarHandleOp',
  'values indices': 'TopKV2 TopK',
  'output_false output_true': 'Switch',
  'output value_index': 'Merge',
  'out idx': 'ListDiff',
  'loss backprop': 'SoftmaxCrossEntropyWithLogits SparseSoftmaxCrossEntropyWithLogits',
  'y batch_mean batch_variance reserve_space_1 reserve_space_2 reserve_space_3':
    'FusedBatchNormV3 FusedBatchNormV2 FusedBatchNorm _FusedBatchNormEx',
};

const OUTPUTS = new Map(
  Object.entries(OPS_BY_OUTPUTS).flatMap(([outputs, ops]) => ops.split(/\s+/).map((op) => [op, outputs.split(' ')])),
);

/** An op with one name may have a list of outputs under it. */
export function outputNamesOf(op: string): readonly string[] {
  return OUTPUTS.get(op) ?? ['output'];
}
