// Records of the variable ops. A handle has its variable's shape, so that none of them waits for a device.
import { ALL_TYPES, NUMBER_TYPES, withNarrow } from '../base/dtype.js';
import { checkShape, formatShape, type Shape } from '../base/shape.js';
import { invalid } from '../base/status.js';
import { attr } from '../contract/attrs.js';
import { defineOp, type OpInputs, type OpRecord } from '../contract/op.js';

const HANDLE = { name: 'resource', type: 'resource' };
const VALUE = { name: 'value', type: 'dtype' };

/** Throws unless `value` has the variable's shape, in which -1 takes any length. */
export function checkAssignable(variable: Shape, value: Shape): void {
  if (variable.length === value.length && variable.every((length, axis) => length === -1 || length === value[axis]))
    return;
  throw invalid(
    `the variable has shape ${formatShape(variable)}, but the value has ${formatShape(value)}. Reshape or broadcast the value first.`,
  );
}

function inferWrite({ inputs: [handle, value] }: OpInputs<unknown>): [] {
  checkAssignable(handle.shape, value.shape);
  return [];
}

const update = (name: string): OpRecord =>
  defineOp({
    name,
    role: 'variable',
    inputs: [HANDLE, VALUE],
    attrs: { dtype: attr.type(withNarrow(NUMBER_TYPES)) },
    infer: inferWrite,
  });

export const VARIABLE_OPS: readonly OpRecord[] = [
  defineOp({
    name: 'VarHandleOp',
    role: 'variable',
    inputs: [],
    attrs: {
      dtype: attr.type(ALL_TYPES),
      shape: attr.ints(),
      debug_name: attr.string(''),
    },
    infer({ attrs: { shape } }) {
      checkShape(shape.map((length) => (length === -1 ? 0 : length)));
      return [{ dtype: 'resource', shape }];
    },
  }),
  defineOp({
    name: 'ReadVariableOp',
    role: 'variable',
    inputs: [HANDLE],
    attrs: { dtype: attr.type(ALL_TYPES) },
    infer: ({ inputs: [handle], attrs: { dtype } }) => [{ dtype, shape: handle.shape }],
    gradient: (_op, [upstream]) => [() => upstream],
  }),
  defineOp({
    name: 'AssignVariableOp',
    role: 'variable',
    inputs: [HANDLE, VALUE],
    // The shape is checked whatever `validate_shape` says.
    attrs: { dtype: attr.type(ALL_TYPES), validate_shape: attr.bool(false) },
    infer: inferWrite,
  }),
  update('AssignAddVariableOp'),
  update('AssignSubVariableOp'),
  defineOp({
    name: 'DestroyResourceOp',
    role: 'variable',
    inputs: [HANDLE],
    attrs: { ignore_lookup_error: attr.bool(true) },
    infer: () => [],
  }),
];
