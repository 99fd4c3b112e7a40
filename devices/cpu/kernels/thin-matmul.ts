// Products of a few rows with narrow operands, as in decoding a token. The matrix is read once, and never packed.
import { bytesPerElement, expr, sizeOf, widen, type OpSpec } from '../../../sdk/index.js';
import { F32 } from '../codegen/lanes.js';
import { INT8_FACTOR, renderThinMatmul, THIN_ROWS, type ThinMatmulCode } from '../codegen/thin-matmul.js';
import { MAX_INLINE_NS, type CpuKernel, type KernelStep } from '../kernel.js';
import { asFloat32 } from './convert.js';
import { bytesOfAxis, foldSteps, foldWorkspace, type FoldedAxis } from './fold.js';
import { MapKernel } from './map.js';
import { broadcastBatch, matmulShapeOf, type MatmulShape } from './matmul-shape.js';
import { aligned, ceilDiv, groupedStep, template } from './steps.js';
import { machineCodeFor } from './tiles.js';

// The depth is cut into slices, whose results are then added. So threads read long runs of B, and no sum is long.
const ROWS_IN_SLICE = 512;
const DOT_SLICE = 4096;
/** Columns in a unit of work. */
const BAND = 64;
/** Sums that stay in the first-level cache. */
const SUMS_AT_ONCE = 6144;

/** Elements of each matrix that repay the calls into machine code. */
const MIN_MACHINE_CODE_ELEMENTS = 2048;

const thinCode = template<ThinMatmulCode, Parameters<typeof renderThinMatmul>>(renderThinMatmul);

/** A matrix times one column is that column, as a row, times the matrix's transpose. */
function swapped(shape: MatmulShape): MatmulShape {
  return { ...shape, rows: 1, columns: shape.rows, transposeA: false, transposeB: !shape.transposeA };
}

/** The kernel of a matrix product in which a dtype is narrower than float32. Undefined unless it has few rows, or one column. */
export function thinProductKernel(op: OpSpec): CpuKernel | undefined {
  return op.inputs.every((input) => input.dtype === 'float32') ? undefined : fewRowsKernel(op);
}

/** The same for any dtypes that widen to float32. */
export function fewRowsKernel(op: OpSpec): (CpuKernel & { readonly suitsMachineCode: boolean }) | undefined {
  const { dtype, shape: resultShape } = op.outputs[0];
  if (widen(dtype) !== 'float32') return undefined;
  if (op.inputs.some(({ shape }) => sizeOf(shape) === 0)) return undefined;
  const given = matmulShapeOf(op);
  const isSwapped = given.columns === 1 && given.rows > 1;
  const { batches, rows, depth, columns, transposeA, transposeB } = isSwapped ? swapped(given) : given;
  if (rows > THIN_ROWS || (transposeA && rows > 1)) return undefined;

  const [few, many] = isSwapped ? [1, 0] : [0, 1];
  const [aSpec, bSpec] = [op.inputs[few], op.inputs[many]];
  const size = bytesPerElement(bSpec.dtype);
  const widened = asFloat32(expr.input(0, aSpec.dtype));
  const factor = bSpec.dtype === 'int8' ? expr.mul(widened, 1 / INT8_FACTOR) : widened;
  const prepare = factor.op === 'input' ? undefined : MapKernel.of(factor)!;
  const round = dtype === 'float32' ? undefined : MapKernel.of(expr.cast(expr.input(0, 'float32'), dtype))!;
  const slice = transposeB ? DOT_SLICE : ROWS_IN_SLICE;
  const slices: FoldedAxis = { outer: batches, length: ceilDiv(depth, slice), inner: rows * columns };
  const isSliced = slices.length > 1;
  // The workspace holds these in order, and then what adding the slices needs.
  const preparedBytes = prepare ? aligned(sizeOf(aSpec.shape) * 4) : 0;
  const unroundedBytes = round ? aligned(sizeOf(resultShape) * 4) : 0;
  const slicesBytes = isSliced ? bytesOfAxis(slices, F32) : 0;

  const cost = batches * (100 + (columns * (depth + 8) * (rows + size)) / 16);

  const suitsMachineCode = cost > MAX_INLINE_NS && depth * columns >= MIN_MACHINE_CODE_ELEMENTS;

  return {
    suitsMachineCode,
    cost: () => cost,
    workspace: () => preparedBytes + unroundedBytes + slicesBytes + foldWorkspace(slices, F32),
    appliesTail: true,
    plan({ inputs, outputs: [output], workspace, tail }, machine) {
      const native = suitsMachineCode ? machineCodeFor(machine, cost) : undefined;
      const code = native?.thin(bSpec.dtype, rows, transposeB) ?? thinCode(machine, bSpec.dtype, rows, transposeB);

      const a = prepare ? workspace : inputs[few].address;
      const result = round ? workspace + preparedBytes : output.address;
      const c = isSliced ? workspace + preparedBytes + unroundedBytes : result;
      const [bDepth, bColumn] = transposeB ? [size, depth * size] : [columns * size, size];
      const multiply = (group: number, begin: number, end: number): void => {
        const [batch, k, column] = [Math.floor(group / slices.length), (group % slices.length) * slice, begin * BAND];
        const aAt = a + broadcastBatch(batch, resultShape, aSpec.shape) * rows * depth * 4;
        const bAt = inputs[many].address + broadcastBatch(batch, resultShape, bSpec.shape) * depth * columns * size;
        code.multiply(
          c + (group * rows * columns + column) * 4,
          columns * 4,
          aAt + k * 4,
          depth * 4,
          bAt + k * bDepth + column * bColumn,
          transposeB ? bColumn : bDepth,
          Math.min(slice, depth - k),
          Math.min(end * BAND, columns) - column,
          machine.scratch,
        );
      };
      const bands = ceilDiv(columns, BAND);
      const atOnce = ceilDiv(bands, ceilDiv(columns * rows, SUMS_AT_ONCE));
      const steps: KernelStep[] = [];
      if (prepare)
        steps.push(prepare.step(machine, [inputs[few]], { dtype: 'float32', shape: aSpec.shape, address: a }));
      steps.push(groupedStep(batches * slices.length, bands, multiply, atOnce));
      if (isSliced)
        steps.push(...foldSteps(machine, 'sum', F32, slices, { from: c, to: result, workspace: c + slicesBytes }));
      if (round) steps.push(round.step(machine, [{ dtype: 'float32', shape: resultShape, address: result }], output));
      return tail ? [...steps, tail] : steps;
    },
  };
}
