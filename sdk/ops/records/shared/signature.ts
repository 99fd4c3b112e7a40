// Inputs and attributes that many records declare alike, and checks of host inputs.
import { FLOAT_TYPES, INDEX_TYPES, NUMBER_TYPES, type DType, type ValueType } from '../../../base/dtype.js';
import { checkShape, formatShape, sameShape, type Shape, type TensorSpec } from '../../../base/shape.js';
import { invalid } from '../../../base/status.js';
import { attr, type AttrDef } from '../../../contract/attrs.js';
import { intsOf, type InputDef, type InputSpec, type OpInputs } from '../../../contract/op.js';

export const SIGNED_TYPES: readonly ValueType[] = [...FLOAT_TYPES, ...INDEX_TYPES];
export const NUMBER_AND_BOOL_TYPES: readonly ValueType[] = [...NUMBER_TYPES, 'bool'];

/** The attributes of an op that has only `T`. */
export type MainType = { readonly T: AttrDef<DType> };

export const indexType = attr.type(INDEX_TYPES, 'int32');

export const input = (name: string, type = 'T'): InputDef => ({ name, type });
export const hostInput = (name: string, type: string): InputDef => ({ name, type, host: true });

/** The `infer` of an op whose output has the dtype and shape of its first input. */
export function likeFirstInput({ inputs }: OpInputs): TensorSpec[] {
  return [{ dtype: inputs[0].dtype, shape: inputs[0].shape }];
}

export function checkRank({ shape }: TensorSpec, rank: number, name: string): void {
  if (shape.length === rank) return;
  throw invalid(
    `${name} has shape ${formatShape(shape)}. Give ${['a scalar', 'a vector', 'a matrix'][rank] ?? `${rank} axes`}.`,
  );
}

export function checkHasAxes({ shape }: TensorSpec, least: number, name: string): void {
  if (shape.length < least) throw invalid(`${name} has shape ${formatShape(shape)}. Give a rank of at least ${least}.`);
}

export function checkShapeIs({ shape }: TensorSpec, expected: Shape, name: string): void {
  if (!sameShape(shape, expected))
    throw invalid(`${name} has shape ${formatShape(shape)}. Give ${formatShape(expected)}.`);
}

export function checkSameShapes(inputs: readonly TensorSpec[]): void {
  for (let i = 1; i < inputs.length; i++) {
    if (sameShape(inputs[i].shape, inputs[0].shape)) continue;
    throw invalid(
      `inputs 0 and ${i} have shapes ${formatShape(inputs[0].shape)} and ${formatShape(inputs[i].shape)}. Give one shape; this op does not broadcast.`,
    );
  }
}

/** The value of a host input that must be a scalar. */
export function scalarOf(spec: InputSpec, name: string): number {
  checkRank(spec, 0, name);
  return intsOf(spec)[0];
}

/** The value of a host input that counts something. */
export function countOf(spec: InputSpec, name: string): number {
  const count = scalarOf(spec, name);
  if (count < 0) throw invalid(`${name} is ${count}. Give 0 or more.`);
  return count;
}

/** The values of a host input that must be a vector, of `length` if that is given. */
export function vectorOf(spec: InputSpec, name: string, length?: number): number[] {
  if (length === undefined) checkRank(spec, 1, name);
  else checkShapeIs(spec, [length], name);
  return intsOf(spec);
}

/** The values of a host input that is a shape. */
export function shapeFrom(spec: InputSpec, name: string): Shape {
  return checkShape(vectorOf(spec, name), name);
}

/** The gradient of an op whose inputs get none. Tapes know it without calling it. */
export const stopsGradients = (): [] => [];
