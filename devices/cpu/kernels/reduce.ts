// Reductions over any axes, and the places of maxima and minima.
import { aroundAxis, bytesPerElement, intsOf, sizeOf, type OpSpec, type Shape } from '../../../sdk/index.js';
import { renderArgmax, type ArgmaxCode } from '../codegen/argmax.js';
import { LANES, type Lanes } from '../codegen/lanes.js';
import type { Fold } from '../codegen/reduce.js';
import type { CpuKernel, KernelStep } from '../kernel.js';
import { bytesOfAxis, foldSteps, foldWorkspace, type FoldedAxis } from './fold.js';
import { ceilDiv, ELEMENTS_PER_CALL, groupedStep, template, type KernelTable } from './steps.js';

const argmaxCode = template<ArgmaxCode, ['max' | 'min', Lanes, number]>(renderArgmax);

function reducedAxes({ inputs }: OpSpec): number[] {
  return intsOf(inputs[1]).map((axis) => (axis < 0 ? axis + inputs[0].shape.length : axis));
}

/** Neighbouring reduced axes are folded as one, the longest first, so that little is left for the others. */
function foldOrder(shape: Shape, reduced: readonly number[]): FoldedAxis[] {
  const lengths: number[] = [];
  const folded: number[] = [];
  shape.forEach((length, axis) => {
    if (length === 1) return;
    const folds = reduced.includes(axis);
    if (folds && folded.at(-1) === lengths.length - 1) lengths[lengths.length - 1] *= length;
    else if (folds) folded.push(lengths.push(length) - 1);
    else lengths.push(length);
  });
  if (folded.length === 0) return [{ outer: 1, length: 1, inner: sizeOf(shape) }];
  return folded
    .sort((a, b) => lengths[b] - lengths[a])
    .map((place) => {
      const axis = aroundAxis(lengths, place);
      lengths[place] = 1;
      return axis;
    });
}

function costOf({ outer, length, inner }: FoldedAxis): number {
  return outer * (4 + length * inner * 0.2);
}

function reduceKernel(op: OpSpec, fold: Fold): CpuKernel | undefined {
  const { dtype, shape } = op.inputs[0];
  const lanes = LANES[dtype] as Lanes | undefined;
  const size = sizeOf(shape);
  if (!lanes || size === 0 || (fold === 'mean' && !lanes.isFloat) || (fold === 'prod' && lanes.size === 1)) {
    return undefined;
  }
  const axes = foldOrder(shape, reducedAxes(op));
  const last = axes.length - 1;
  const resultBytes = (index: number) => (index < last ? bytesOfAxis({ ...axes[index], length: 1 }, lanes) : 0);
  return {
    cost: () => costOf(axes[0]),
    workspace: () => axes.reduce((bytes, axis, index) => bytes + resultBytes(index) + foldWorkspace(axis, lanes), 0),
    appliesHead: true,
    plan({ inputs, outputs: [output], workspace, head }, machine) {
      const divisor = size / sizeOf(output.shape);
      const steps: KernelStep[] = [];
      let from = head ?? inputs[0].address;
      axes.forEach((axis, index) => {
        const to = index < last ? workspace : output.address;
        workspace += resultBytes(index);
        const kind = fold === 'mean' && index < last ? 'sum' : fold;
        steps.push(...foldSteps(machine, kind, lanes, axis, { from, to, workspace, divisor }));
        workspace += foldWorkspace(axis, lanes);
        from = to;
      });
      return steps;
    },
  };
}

/** Columns in a unit of work, and the most units in one call. */
const ARGMAX_COLUMNS = 64;
const ARGMAX_UNITS_AT_ONCE = 16;

function argmaxKernel(op: OpSpec, fold: 'max' | 'min'): CpuKernel | undefined {
  const { dtype, shape } = op.inputs[0];
  if ((dtype !== 'float32' && dtype !== 'int32') || sizeOf(shape) === 0) return undefined;
  const axis = aroundAxis(shape, reducedAxes(op)[0]);
  const { outer, length, inner } = axis;
  const indexBytes = bytesPerElement(op.outputs[0].dtype);
  return {
    cost: () => 2 * costOf(axis),
    plan({ inputs: [{ address: from }], outputs: [{ address: to }] }, machine) {
      const code = argmaxCode(machine, fold, LANES[dtype], indexBytes);
      const alongRows = (_: number, begin: number, end: number) =>
        code.rows(to + begin * indexBytes, from + begin * length * 4, end - begin, length * 4);
      if (inner === 1) return [groupedStep(1, outer, alongRows, ceilDiv(ELEMENTS_PER_CALL, length))];

      const downColumns = (group: number, begin: number, end: number) => {
        const left = begin * ARGMAX_COLUMNS;
        const width = (Math.min(end * ARGMAX_COLUMNS, inner) - left) * 4;
        const source = from + (group * length * inner + left) * 4;
        code.columns(to + (group * inner + left) * indexBytes, source, inner * 4, length, width, machine.scratch);
      };
      return [groupedStep(outer, ceilDiv(inner, ARGMAX_COLUMNS), downColumns, ARGMAX_UNITS_AT_ONCE)];
    },
  };
}

export const REDUCE_KERNELS: KernelTable = {
  Sum: (op) => reduceKernel(op, 'sum'),
  Mean: (op) => reduceKernel(op, 'mean'),
  Prod: (op) => reduceKernel(op, 'prod'),
  Max: (op) => reduceKernel(op, 'max'),
  Min: (op) => reduceKernel(op, 'min'),
  Any: (op) => reduceKernel(op, 'max'),
  All: (op) => reduceKernel(op, 'min'),
  ArgMax: (op) => argmaxKernel(op, 'max'),
  ArgMin: (op) => argmaxKernel(op, 'min'),
};
