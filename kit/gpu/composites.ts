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
import { canPlan } from './kernels/index.js';
import { BITWISE_KERNELS } from './kernels/map.js';
import { holdsRows } from './kernels/rows.js';
import type { Target } from './plan.js';

type Condition = (target: Target, op: OpSpec) => Support;

const fitsLaneGroup: Condition = (target, { inputs: [{ shape }] }) =>
  holdsRows(target, shape.at(-1)!) || 'its threads cannot hold a whole row';

const WHOLE = [
  ...['Gelu', 'Silu', 'HardSwish', 'DynamicSlice', 'DynamicUpdateSlice', 'Bitcast', 'StatelessRandomUniformInt'],
  ...Object.keys(BITWISE_KERNELS),
];

/** These are taken whole only in some calls. */
const CONDITIONS: Readonly<Record<string, Condition>> = {
  Attention: fusesAttention,
  AttentionGrad: fusesAttention,
  LayerNorm: fitsLaneGroup,
  RmsNorm: fitsLaneGroup,
  StatelessRandomSlice: (_, { attrs }) => sizeOf(attrs.shape as Shape) <= 2 ** 32 || 'it draws from up to 2^32 values',
};

/** For a device's `kernels`. */
export function compositeKernels<Payload>(
  target: Target,
  recordOf: (op: string) => OpRecord | undefined,
  run: Kernel<Payload>['run'],
): Record<string, Kernel<Payload>> {
  const standard = new Set<OpRecord | undefined>(STANDARD_OPS);
  function supports(op: OpSpec): Support {
    const record = recordOf(op.name);
    // A plugin may give an op of its own one of these names.
    if (!standard.has(record)) return `it has no kernel for this ${op.name}`;
    return op.name in CONDITIONS ? CONDITIONS[op.name](target, op) : canPlan(target.types, record, op);
  }
  return Object.fromEntries([...WHOLE, ...Object.keys(CONDITIONS)].map((name) => [name, { supports, run }]));
}
