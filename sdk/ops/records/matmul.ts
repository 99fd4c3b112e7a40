// Matrix products, single and batched.
import { NUMBER_TYPES, type TensorData } from '../../base/dtype.js';
import { broadcastShapes, formatShape, sizeOf, type HostTensor, type TensorSpec } from '../../base/shape.js';
import { invalid } from '../../base/status.js';
import { attr, type Attrs } from '../../contract/attrs.js';
import { defineOp, type InputGradients, type OpRecord } from '../../contract/op.js';
import type { Tensor } from '../../contract/tensor.js';
import { accumulate, broadcastOffsets, elementsOf } from './shared/elements.js';
import { sumTo } from './shared/elementwise.js';
import { sample, values } from './shared/samples.js';
import { checkHasAxes, checkRank, input } from './shared/signature.js';
import * as ops from '../index.js';

/** Rows and columns, after any transposition. */
const sidesOf = ({ shape }: TensorSpec, transposed: boolean) =>
  transposed ? shape.slice(-2).reverse() : shape.slice(-2);
const batchOf = ({ shape }: TensorSpec) => shape.slice(0, -2);

function inferProduct([a, b]: readonly TensorSpec[], transposeA: boolean, transposeB: boolean): TensorSpec[] {
  const [[rows, depth], [otherDepth, columns]] = [sidesOf(a, transposeA), sidesOf(b, transposeB)];
  if (depth !== otherDepth) {
    const [left, right] = [transposeA, transposeB].map((transposed) => (transposed ? ' transposed' : ''));
    throw invalid(
      `cannot multiply ${formatShape(a.shape)}${left} by ${formatShape(b.shape)}${right}. The inner lengths, ${depth} and ${otherDepth}, must be equal.`,
    );
  }
  return [{ dtype: a.dtype, shape: [...broadcastShapes(batchOf(a), batchOf(b)), rows, columns] }];
}

function multiply(
  [a, b]: readonly HostTensor[],
  output: TensorSpec,
  transposeA: boolean,
  transposeB: boolean,
): TensorData {
  const [[rows, depth], [, columns]] = [sidesOf(a, transposeA), sidesOf(b, transposeB)];
  const [aRow, aStep] = transposeA ? [1, rows] : [depth, 1];
  const [bStep, bColumn] = transposeB ? [1, depth] : [columns, 1];
  const [left, right] = [a, b].map(elementsOf);
  const [aMatrices, bMatrices] = [a, b].map((x) => broadcastOffsets(batchOf(x), batchOf(output)));
  return accumulate(output, (sums, { zero, add, mul }) => {
    for (let matrix = 0, at = 0; matrix < aMatrices.length; matrix++) {
      for (let row = 0; row < rows; row++) {
        const aStart = aMatrices[matrix] * rows * depth + row * aRow;
        for (let column = 0; column < columns; column++) {
          const bStart = bMatrices[matrix] * depth * columns + column * bColumn;
          let sum = zero;
          for (let k = 0; k < depth; k++) sum = add(sum, mul(left[aStart + k * aStep], right[bStart + k * bStep]));
          sums[at++] = sum;
        }
      }
    }
  });
}

function productGradients(
  [a, b]: readonly Tensor[],
  dy: Tensor,
  transposeA: boolean,
  transposeB: boolean,
): InputGradients {
  const product = (x: Tensor, flipX: boolean, y: Tensor, flipY: boolean) =>
    ops.matMul(x, y, { transposeA: flipX, transposeB: flipY });
  return [
    () => sumTo(transposeA ? product(b, transposeB, dy, true) : product(dy, false, b, !transposeB), a.shape),
    () => {
      // A matrix shared by the whole batch gets one tall product, not a product for each batch entry and their sum.
      const tall = (x: Tensor) => ops.reshape(x, [sizeOf(x.shape.slice(0, -1)), x.shape.at(-1)!]);
      const [x, dx] = b.shape.length === 2 && a.shape.length > 2 && !transposeA ? [tall(a), tall(dy)] : [a, dy];
      return sumTo(transposeB ? product(dx, true, x, transposeA) : product(x, !transposeA, dx, false), b.shape);
    },
  ];
}

/** The rules of a product whose attributes `flags` transpose its two inputs. */
function productRules(
  flags: readonly [string, string],
  checkOperand: (x: TensorSpec, name: string) => void,
): Pick<OpRecord, 'infer' | 'reference' | 'gradient'> {
  const flips = (attrs: Attrs): [boolean, boolean] => [attrs[flags[0]] === true, attrs[flags[1]] === true];
  return {
    infer({ inputs, attrs }) {
      checkOperand(inputs[0], 'the first input');
      checkOperand(inputs[1], 'the second input');
      return inferProduct(inputs, ...flips(attrs));
    },
    reference: ({ inputs, attrs, outputs }) => [multiply(inputs, outputs[0], ...flips(attrs))],
    gradient: ({ inputs, attrs }, [dy]) => productGradients(inputs, dy, ...flips(attrs)),
  };
}

const productAxes = (transposeA: boolean, transposeB: boolean) =>
  `...${transposeA ? 'km' : 'mk'},...${transposeB ? 'nk' : 'kn'}->...mn`;

const OFF = attr.bool(false);
const TRANSPOSITIONS = [false, true].flatMap((a) => [false, true].map((b) => [a, b]));

// The grad_ attributes are hints to TensorFlow's compiler, and change no result.
const matMul = defineOp({
  name: 'MatMul',
  inputs: [input('a'), input('b')],
  outputs: ['product'],
  attrs: { T: attr.type(NUMBER_TYPES), transpose_a: OFF, transpose_b: OFF, grad_a: OFF, grad_b: OFF },
  ...productRules(['transpose_a', 'transpose_b'], (x, name) => checkRank(x, 2, name)),
  sharding: ({ attrs }) => productAxes(attrs.transpose_a, attrs.transpose_b),
  samples: (dtype) =>
    TRANSPOSITIONS.map(([a, b]) =>
      sample([values(dtype, a ? [5, 3] : [3, 5]), values(dtype, b ? [7, 5] : [5, 7], 1)], {
        transpose_a: a,
        transpose_b: b,
      }),
    ),
});

const batchMatMul = defineOp({
  name: 'BatchMatMulV2',
  inputs: [input('x'), input('y')],
  attrs: { T: attr.type(NUMBER_TYPES), adj_x: OFF, adj_y: OFF, grad_x: OFF, grad_y: OFF },
  ...productRules(['adj_x', 'adj_y'], (x, name) => checkHasAxes(x, 2, name)),
  sharding: ({ attrs }) => productAxes(attrs.adj_x, attrs.adj_y),
  decompose({ inputs, attrs, outputs: [output] }) {
    if (sizeOf(output.shape) === 0) return [ops.zeros(inputs[0].context, output.shape, output.dtype)];
    const [xs, ys] = inputs.map((x) => {
      const matrices = ops.unstack(ops.reshape(x, [sizeOf(batchOf(x)), ...x.shape.slice(-2)]));
      return Array.from(broadcastOffsets(batchOf(x), batchOf(output)), (matrix) => matrices[matrix]);
    });
    const products = xs.map((x, i) => ops.matMul(x, ys[i], { transposeA: attrs.adj_x, transposeB: attrs.adj_y }));
    return [ops.reshape(ops.concat(products), output.shape)];
  },
  samples: (dtype) => [
    ...TRANSPOSITIONS.map(([x, y]) =>
      sample([values(dtype, x ? [2, 1, 4, 3] : [2, 1, 3, 4]), values(dtype, y ? [3, 2, 4] : [3, 4, 2], 1)], {
        adj_x: x,
        adj_y: y,
      }),
    ),
    ...[false, true].map((y) =>
      sample([values(dtype, [2, 3, 4]), values(dtype, y ? [5, 4] : [4, 5], 1)], { adj_y: y }),
    ),
  ],
});

export const MATMUL_OPS = [matMul, batchMatMul];
