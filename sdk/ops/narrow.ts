// Gives a standard op the narrow dtypes, so that no record has to mention them: it computes on widened inputs, and rounds once.
import {
  decodeData,
  encodeData,
  holdsBits,
  isNarrow,
  widen,
  withNarrow,
  type DType,
  type TensorData,
  type ValueType,
} from '../base/dtype.js';
import type { HostTensor, TensorSpec } from '../base/shape.js';
import { attr, type AttrDef, type Attrs } from '../contract/attrs.js';
import { expr, type Expr } from '../contract/expr.js';
import type { InputGradients, OpRecord, ReferenceOp, TensorOp } from '../contract/op.js';
import type { Tensor } from '../contract/tensor.js';
import { callAll, STANDARD_PREFIX } from './functions/call.js';
import { convert } from './records/shared/elementwise.js';
import { stopsGradients } from './records/shared/signature.js';

/** Ops whose gradients are single ops that round once already. They stay narrow, which saves casts and lets a device use narrow products. */
const NARROW_GRADIENTS =
  /MatMul|Conv2|Pool|^(AddV2|AddN|Sub|Neg|Mul|BiasAdd|Relu|Tanh|Sigmoid|Sum|Cumsum|UnsortedSegmentSum|Dropout|Attention|LayerNorm|RmsNorm)$/;

/** The first narrow dtype among a call's inputs and outputs. */
export function narrowTypeOf({
  inputs,
  outputs,
}: Record<'inputs' | 'outputs', readonly TensorSpec[]>): DType | undefined {
  for (const { dtype } of inputs) if (isNarrow(dtype)) return dtype;
  for (const { dtype } of outputs) if (isNarrow(dtype)) return dtype;
  return undefined;
}

/** `record`, taking the narrow dtypes wherever it takes float32. Indices and host inputs stay as they are. */
export function withNarrowTypes(record: OpRecord): OpRecord {
  const isOfHostInput = (name: string): boolean => record.inputs.some(({ type, host }) => host && type === name);
  const extend = (name: string, def: AttrDef): AttrDef => {
    if (!def.allowed?.includes('float32') || isOfHostInput(name)) return def;
    return def.kind === 'types'
      ? attr.types(withNarrow(def.allowed))
      : attr.type(withNarrow(def.allowed), def.default as ValueType);
  };
  const attrs = Object.fromEntries(Object.entries(record.attrs).map(([name, def]) => [name, extend(name, def)]));
  if (record.role || record.handlesNarrow) return { ...record, attrs };

  // An op that takes bools only moves or picks elements, so its pieces lose nothing by staying narrow.
  const computes = !Object.values(attrs)
    .find(({ allowed }) => allowed)
    ?.allowed!.includes('bool');
  const widensGradient = computes && record.gradient !== stopsGradients && !NARROW_GRADIENTS.test(record.name);
  return {
    ...record,
    attrs,
    ...(record.reference && { reference: (op) => referenceWidened(record, op) }),
    ...(record.scalar && { scalar: (inputs, attrs) => scalarWidened(record, inputs, attrs) }),
    ...(record.decompose && { decompose: (op) => (computes && decomposeWidened(record, op)) || record.decompose!(op) }),
    ...(record.gradient && widensGradient && { gradient: (...call) => gradientWidened(record, ...call) }),
  };
}

/** @param widens Which narrow dtypes to replace. */
export function widenAttrs(record: OpRecord, attrs: Attrs, widens: (dtype: DType) => boolean): Attrs {
  const wide = (dtype: DType): DType => (widens(dtype) ? widen(dtype) : dtype);
  const result = { ...attrs };
  for (const [name, { kind }] of Object.entries(record.attrs)) {
    if (kind === 'type') result[name] = wide(attrs[name] as DType);
    if (kind === 'types') result[name] = (attrs[name] as DType[]).map(wide);
  }
  return result;
}

/** A kernel reads an Int8Array as it does any other, so only bits need converting. */
function referenceWidened(record: OpRecord, op: ReferenceOp): TensorData[] {
  const { inputs, outputs } = op;
  const hasBits = ({ dtype }: TensorSpec): boolean => holdsBits(dtype);
  if (!inputs.some(hasBits) && !outputs.some(hasBits)) return record.reference!(op);
  const decode = <T extends HostTensor>(x: T): T => ({
    ...x,
    dtype: widen(x.dtype),
    data: decodeData(x.dtype, x.data),
  });
  return record.reference!({
    inputs: inputs.map((x) => (hasBits(x) ? decode(x) : x)),
    attrs: widenAttrs(record, op.attrs, holdsBits),
    outputs: outputs.map((spec) => (hasBits(spec) ? { ...spec, dtype: widen(spec.dtype) } : spec)),
  }).map((data, i) => (hasBits(outputs[i]) ? encodeData(outputs[i].dtype, data as Float32Array) : data));
}

/** So the only nodes of a narrow dtype that an expression has are inputs and casts. */
function scalarWidened(record: OpRecord, inputs: readonly Expr[], attrs: Attrs): Expr | undefined {
  const narrow = inputs.find(({ dtype }) => isNarrow(dtype))?.dtype;
  if (!narrow) return record.scalar!(inputs, attrs);
  const result = record.scalar!(
    inputs.map((x) => expr.cast(x, widen(x.dtype))),
    widenAttrs(record, attrs, isNarrow),
  );
  return result?.dtype === widen(narrow) ? expr.cast(result, narrow) : result;
}

const toWide = (x: Tensor): Tensor => convert(x, widen(x.dtype));

/** A chain of narrow ops would round at each step, and float16 cannot even count past 65,504. */
function gradientWidened(
  record: OpRecord,
  ...[op, upstream, arrived]: Parameters<NonNullable<OpRecord['gradient']>>
): InputGradients {
  if (!narrowTypeOf(op)) return record.gradient!(op, upstream, arrived);
  const wide = {
    inputs: op.inputs.map(toWide),
    specs: op.specs.map(({ dtype, shape, value }) => ({ dtype: widen(dtype), shape, value })),
    attrs: widenAttrs(record, op.attrs, isNarrow),
    outputs: op.outputs.map(toWide),
  };
  return record.gradient!(wide, upstream.map(toWide), arrived).map(
    (gradient, i) => gradient && (() => convert(gradient(), op.inputs[i].dtype)),
  );
}

/** A call with narrow dtypes as casts around the same op on wide ones. Undefined for any other call. */
export function decomposeWidened(record: OpRecord, op: TensorOp): Tensor[] | undefined {
  if (record.handlesNarrow || !narrowTypeOf(op)) return undefined;
  // The largest of no integers is the least of their own dtype, which the wide one's does not wrap to.
  if (/^(Max|Min)$/.test(record.name) && op.inputs[0].dtype === 'int8' && op.inputs[0].shape.includes(0))
    return undefined;
  const name =
    record.composite && !record.name.startsWith(STANDARD_PREFIX) ? STANDARD_PREFIX + record.name : record.name;
  const inputs = op.inputs.map(toWide);
  return callAll(name, inputs, widenAttrs(record, op.attrs, isNarrow)).map((y, i) => convert(y, op.outputs[i].dtype));
}
