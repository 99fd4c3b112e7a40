// Builds the record of an elementwise op from its rule for one element.
import { widen, type DType, type TensorData } from '../../../base/dtype.js';
import { broadcastShapes, sameShape, type HostTensor, type Shape, type TensorSpec } from '../../../base/shape.js';
import { attr } from '../../../contract/attrs.js';
import type { Expr } from '../../../contract/expr.js';
import { defineOp, type DefinedOp, type InputDef, type OpRecord, type ReferenceOp } from '../../../contract/op.js';
import type { ShardingRule } from '../../../contract/sharding.js';
import type { Tensor } from '../../../contract/tensor.js';
import { blank, stretched } from './elements.js';
import { sample, values } from './samples.js';
import { ELEMENTWISE } from './sharding.js';
import { checkSameShapes, stopsGradients, type MainType } from './signature.js';
import * as ops from '../../index.js';

type Rule = (x: number, y: number, z: number) => number | boolean;

/** What every op of one or two inputs states. `Args` is a tuple with an entry for each input. */
interface Elementwise<Args extends readonly unknown[]> {
  /** The dtypes of attribute `T`, or the one dtype of an op that has no `T`. */
  readonly types: readonly DType[] | DType;
  /** The output's dtype, if it is not that of the inputs. */
  readonly result?: DType;
  /** TensorFlow's names for the inputs, if they are not x and y. */
  readonly names?: Each<Args, string>;
  /** TensorFlow's name for the output, if it is not y for one input and z for two. */
  readonly output?: string;
  /**
   * One element of the output. It serves every dtype that has no rule of its own, so it may be given bigints. Left
   * out, the op is composite.
   */
  readonly compute?: (...elements: Each<Args, number>) => number | boolean;
  readonly computeAs?: {
    readonly [D in DType]?: (
      ...elements: Each<Args, D extends 'int64' ? bigint : number>
    ) => D extends 'int64' ? bigint : number;
  };
  readonly scalar?: (...inputs: Each<Args, Expr>) => Expr | undefined;
  readonly decompose?: (...inputs: Each<Args, Tensor>) => Tensor | undefined;
  readonly prefersFallback?: boolean;
  /** One for each input, before it is summed back to that input's shape. Left out, the op stops gradients. */
  readonly gradients?: Each<Args, (dy: Tensor, ...inputsAndOutput: [...Each<Args, Tensor>, Tensor]) => Tensor>;
  /** Where each input of a sample comes from, if any values will not do. */
  readonly domains?: Each<Args, typeof values>;
  /** As in a sharding rule. */
  readonly linear?: ShardingRule['linear'];
  /** Refuses inputs whose shapes differ. */
  readonly sameShapes?: boolean;
}

type Each<Args extends readonly unknown[], T> = { -readonly [K in keyof Args]: T };

/** Applies `rule` to up to three inputs, broadcast to the output's shape. */
export function mapElements(inputs: readonly HostTensor[], output: TensorSpec, rule: Rule): TensorData[] {
  const [x, y = x, z = x] = inputs.map((input) => stretched(input, output.shape));
  const result = blank(output);
  for (let i = 0; i < result.length; i++) result[i] = rule(x[i], y[i], z[i]) as number;
  return [result];
}

/** Undoes broadcasting in a gradient: sums `dy` over the axes along which `shape` was stretched. */
export function sumTo(dy: Tensor, shape: Shape): Tensor {
  if (sameShape(dy.shape, shape)) return dy;
  const added = dy.shape.length - shape.length;
  const axes = dy.shape.flatMap((length, axis) => (length !== 1 && shape[axis - added] !== length ? [axis] : []));
  const summed = axes.length > 0 ? ops.sum(dy, axes) : dy;
  return sameShape(summed.shape, shape) ? summed : ops.reshape(summed, shape);
}

/** `cast`, unless `x` has that dtype. */
export const convert = (x: Tensor, dtype: DType): Tensor => (x.dtype === dtype ? x : ops.cast(x, dtype));

/** By Horner's rule. There are two or more `coefficients`, and the constant comes first. */
export function polynomial(x: Tensor, coefficients: readonly number[]): Tensor {
  const [highest, ...others] = coefficients.toReversed();
  return others.reduce<Tensor | number>((sum, term) => ops.add(ops.mul(x, sum), term), highest) as Tensor;
}

/** Whether a float's sign is minus, which is true of -0 too. */
export const hasMinus = (x: Tensor): Tensor => ops.less(ops.where(ops.equal(x, 0), ops.reciprocal(x), x), 0);

/** An op's `scalar` for the dtypes that expressions cover, which is all but string. */
export function unlessString(expression: Expr): Expr | undefined {
  return expression.dtype === 'string' ? undefined : expression;
}

/** The record of an op whose `types` are `Types`. */
type ElementwiseOp<Name extends string, Types> = DefinedOp<Name, Types extends DType ? Record<never, never> : MainType>;

function elementwiseOp<Name extends string, Types>(
  name: Name,
  op: Elementwise<unknown[]>,
  names: readonly string[],
  sampleShapes: Shape[][],
): ElementwiseOp<Name, Types> {
  const { types, result, compute, scalar, decompose, gradients = [], domains, sameShapes } = op;
  const last = names.length - 1;
  return defineOp({
    name,
    inputs: names.map((input): InputDef => ({ name: input, type: typeof types === 'string' ? types : 'T' })),
    outputs: [op.output ?? (names.length === 1 ? 'y' : 'z')],
    attrs: typeof types === 'string' ? {} : { T: attr.type(types) },
    infer({ inputs }) {
      if (sameShapes) checkSameShapes(inputs);
      return [{ dtype: result ?? inputs[0].dtype, shape: broadcastShapes(inputs[0].shape, inputs[last].shape) }];
    },
    ...(compute
      ? {
          reference: ({ inputs, outputs }: ReferenceOp) =>
            mapElements(inputs, outputs[0], (op.computeAs?.[widen(inputs[0].dtype)] as Rule | undefined) ?? compute),
        }
      : { composite: true }),
    gradient:
      gradients.length === 0
        ? stopsGradients
        : ({ inputs, outputs }, [dy]) =>
            gradients.map((gradient, i) => () => sumTo(gradient(dy, ...inputs, outputs[0]), inputs[i].shape)),
    decompose:
      decompose &&
      (({ inputs }) => {
        const output = decompose(...inputs);
        return output && [output];
      }),
    prefersFallback: op.prefersFallback,
    sharding: { axes: ELEMENTWISE, linear: op.linear },
    scalar: scalar && ((inputs) => (inputs[0].dtype === 'string' ? undefined : scalar(...inputs))),
    samples: (dtype) =>
      sampleShapes.map((shapes) => sample(shapes.map((shape, i) => (domains?.[i] ?? values)(dtype, shape, i)))),
  }) as OpRecord as ElementwiseOp<Name, Types>;
}

export function unaryOp<Name extends string, Types>(
  name: Name,
  op: Elementwise<[x: unknown]> & { readonly types: Types },
): ElementwiseOp<Name, Types> {
  return elementwiseOp(name, op as unknown as Elementwise<unknown[]>, op.names ?? ['x'], [[[3, 7]], [[]]]);
}

export function binaryOp<Name extends string, Types>(
  name: Name,
  op: Elementwise<[x: unknown, y: unknown]> & { readonly types: Types },
): ElementwiseOp<Name, Types> {
  const [matrix, row, stack, column] = [[3, 7], [7], [2, 1, 3], [4, 1]];
  const stretching = op.sameShapes
    ? []
    : [
        [matrix, row],
        [stack, column],
        [[], row],
      ];
  return elementwiseOp(name, op as unknown as Elementwise<unknown[]>, op.names ?? ['x', 'y'], [
    [matrix, matrix],
    ...stretching,
  ]);
}
