// The composite ops that have plans. A device gets such an op whole only if its `kernels` name it.
import {
  sizeOf,
  STANDARD_OPS,
  type Kernel,
  type OpRecord,
  type OpSpec,
  type Shape,
  type Support,
} from '../../sdk/index.js';
import { fusesAttention } from './kernels/attention.js';
import { holdsRows } from './kernels/rows.js';
import type { Target } from './plan.js';

type Condition = (target: Target, op: OpSpec) => Support;

const always: Condition = () => true;
const fitsLaneGroup: Condition = (target, { inputs: [{ shape }] }) =>
  holdsRows(target, shape.at(-1)!) || 'its threads cannot hold a whole row';

const CONDITIONS: Readonly<Record<string, Condition>> = {
  Attention: fusesAttention,
  AttentionGrad: fusesAttention,
  LayerNorm: fitsLaneGroup,
  RmsNorm: fitsLaneGroup,
  DynamicSlice: always,
  DynamicUpdateSlice: always,
  Bitcast: always,
  StatelessRandomUniformInt: always,
  StatelessRandomSlice: (_, { attrs }) => sizeOf(attrs.shape as Shape) <= 2 ** 32 || 'it draws from up to 2^32 values',
};

/** For a device's `kernels`. */
export function compositeKernels<Payload>(
  target: Target,
  recordOf: (op: string) => OpRecord | undefined,
  run: Kernel<Payload>['run'],
): Record<string, Kernel<Payload>> {
  const standard = new Set<OpRecord | undefined>(STANDARD_OPS);
  // A plugin may give an op of its own one of these names.
  const supports = (op: OpSpec): Support =>
    standard.has(recordOf(op.name)) ? CONDITIONS[op.name](target, op) : `it has no kernel for this ${op.name}`;
  return Object.fromEntries(Object.keys(CONDITIONS).map((name) => [name, { supports, run }]));
}
