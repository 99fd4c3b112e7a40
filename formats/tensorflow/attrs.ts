// An op's attributes as TensorFlow takes them.
import { STANDARD_OPS, StatusError, type AttrDef, type Attrs, type DType, type HostTensor } from '../../sdk/index.js';
import type { AttrMap, AttrValue } from './messages.js';
import { encodeShape, encodeTensor, encodeType } from './tensors.js';

export const RECORDS = new Map(STANDARD_OPS.map((record) => [record.name, record]));

/** Composite ops that TensorFlow is given whole. It has them too, and their pieces are many and lose the bits of a NaN. */
export const WHOLE_COMPOSITES: readonly string[] = [
  ...['Bitcast', 'BitwiseAnd', 'BitwiseOr', 'BitwiseXor', 'LeftShift', 'RightShift'],
  'StatelessRandomUniformInt',
];

type Kind = AttrDef['kind'] | 'shape';

const VARIABLE_OP = /^(VarHandleOp|DestroyResourceOp|(Read|Assign|AssignAdd|AssignSub)VariableOp)$/;
const VARIABLE_KINDS: Readonly<Record<string, Kind>> = {
  dtype: 'type',
  shape: 'shape',
  debug_name: 'string',
  validate_shape: 'bool',
  ignore_lookup_error: 'bool',
};

/** Older TensorFlows lack these, and MaxPoolGradGrad has no explicit_paddings in any. They are left out unless set. */
const LATE_ADDITIONS = /^(grad_[abxy]|explicit_paddings|debug_name|validate_shape|bad_indices_policy)$/;

const ENCODERS: Readonly<Record<Kind, (value: never) => AttrValue>> = {
  type: (dtype: DType) => ({ type: encodeType(dtype) }),
  types: (dtypes: DType[]) => ({ list: { type: dtypes.map(encodeType) } }),
  bool: (b: boolean) => ({ b }),
  int: (i: number) => ({ i }),
  float: (f: number) => ({ f }),
  string: (text: string) => ({ s: Buffer.from(text) }),
  ints: (i: number[]) => ({ list: { i } }),
  shape: (shape: number[]) => ({ shape: encodeShape(shape) }),
  tensor: (tensor: HostTensor) => ({ tensor: encodeTensor(tensor) }),
};

/** For a standard or variable op, with the attributes that a device is given: those hold T, N and the like already. */
export function encodeAttrs({ name: op, attrs }: { readonly name: string; readonly attrs: Attrs }): AttrMap {
  const record = RECORDS.get(op);
  if (!record && !VARIABLE_OP.test(op))
    throw new StatusError('UNIMPLEMENTED', `TensorFlow has no op ${op}. Write it in standard ops.`, { op });
  const encoded: Record<string, AttrValue> = {};
  for (const [name, value] of Object.entries(attrs)) {
    const kind = record ? record.attrs[name]?.kind : VARIABLE_KINDS[name];
    const isUnset = value === false || (value as { length?: number } | undefined)?.length === 0;
    if (!kind || value === undefined || (isUnset && LATE_ADDITIONS.test(name))) continue;
    encoded[name] = ENCODERS[kind](value as never);
  }
  return encoded;
}
