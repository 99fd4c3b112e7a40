// What follows from an op's decomposition: its reference kernel and its gradient.
import { TENSOR_BRAND } from '../base/brands.js';
import { isFloat, type TensorData, type ValueType } from '../base/dtype.js';
import { evidentDType, toHostTensor } from '../base/literal.js';
import { formatSpec, type HostTensor, type Shape } from '../base/shape.js';
import { show, StatusError } from '../base/status.js';
import type { Attrs } from '../contract/attrs.js';
import type { OpRecord, ReferenceOp } from '../contract/op.js';
import { isTensor, type Operand, type Tensor } from '../contract/tensor.js';
import { identity } from './functions/shapes.js';
import type { Signature } from './signature.js';

/** Finds the ops that a decomposition runs. */
export type FindOp = (name: string) => Signature;
type HostValue = Tensor & { readonly host: HostTensor };

/** Decompositions that lead back to their own op end here. */
export const MAX_DECOMPOSITION_DEPTH = 12;
let depth = 0;

/** A composite op's record, with the reference kernel and the gradient that it leaves out. */
export function completed(record: OpRecord, find: FindOp): OpRecord {
  if (!record.composite) return record;
  return {
    reference: (op) => evaluate(record, op, find),
    gradient: (op, upstream) => differentiate(record, op, upstream),
    ...record,
  };
}

/** Runs `record`'s reference kernel, or else its decomposition on those of other ops. It needs no context. */
export function evaluate(record: OpRecord, op: ReferenceOp, find: FindOp): TensorData[] {
  if (record.reference) return record.reference(op);
  const context = hostContext(find);
  let results: Tensor[] | undefined;
  try {
    if (depth++ < MAX_DECOMPOSITION_DEPTH)
      results = record.decompose?.({ ...op, inputs: op.inputs.map(context.wrap), specs: op.inputs });
  } finally {
    depth--;
  }
  if (!results) {
    const why = record.decompose ? ', and no decomposition for this call' : '';
    throw new StatusError('NOT_FOUND', `${record.name} has no reference kernel${why}. Add one to its record.`);
  }
  return op.outputs.map((spec, i) => {
    const result = results[i] as HostValue;
    if (isTensor(result) && formatSpec(result) === formatSpec(spec)) return result.host.data;
    throw new StatusError('INTERNAL', `output ${i} of its decomposition is ${show(result)}, not ${formatSpec(spec)}.`);
  });
}

/** The members of a context and its tensors that a decomposition may use, on plain arrays. */
function hostContext(find: FindOp) {
  const dispose = (): void => undefined;
  const context = {
    wrap(this: void, host: HostTensor): HostValue {
      const { dtype, shape } = host;
      const value = { [TENSOR_BRAND]: true, context, dtype, shape, host, dispose, [Symbol.dispose]: dispose };
      return value as unknown as HostValue;
    },
    tidy: <T>(fn: () => T): T => fn(),
    tensor: (values: unknown, options?: { dtype?: ValueType; shape?: Shape }): HostValue =>
      context.wrap(toHostTensor(values, options?.dtype, options?.shape)),
    execute(name: string, operands: readonly Operand[], given?: Attrs): HostValue[] {
      const signature = find(name);
      signature.checkCount(operands.length);
      const dtypes = operands.map((operand) => (isTensor(operand) ? operand.dtype : undefined));
      const inputs = operands.map((operand, i) => {
        dtypes[i] ??= signature.literalType(i, dtypes, given, evidentDType(operand));
        const host = isTensor(operand) ? (operand as HostValue).host : toHostTensor(operand, dtypes[i] as ValueType);
        return { ...host, value: signature.isHostInput(i, operands.length) ? host.data : undefined };
      });
      const attrs = signature.bind(inputs, given);
      const outputs = signature.record.infer({ inputs, attrs });
      const results = evaluate(signature.record, { inputs, attrs, outputs }, find);
      return outputs.map(({ dtype, shape }, i) => context.wrap({ dtype, shape, data: results[i] }));
    },
  };
  return context;
}

/** Runs the decomposition again, on a tape of its own. In a traced graph, what the gradient does not need is dropped. */
function differentiate(
  record: OpRecord,
  ...[op, upstream]: [Parameters<NonNullable<OpRecord['gradient']>>[0], readonly Tensor[]]
): ReturnType<NonNullable<OpRecord['gradient']>> {
  const isSource = (x: Tensor, i: number): boolean => isFloat(x.dtype) && !op.specs[i].value;
  // A tensor that is given twice becomes two sources. The backward pass's `tidy` frees what the tape holds.
  const inputs = op.inputs.map((x, i) => (isSource(x, i) ? identity(x) : x));
  const tape = upstream[0].context.tape({ persistent: true });
  tape.watch(inputs.filter(isSource));
  const outputs = tape.record(() => record.decompose!({ ...op, inputs }));
  if (!outputs)
    throw new StatusError('UNIMPLEMENTED', `${record.name} has no decomposition for this call. Give it a gradient.`);
  return inputs.map((x, i) =>
    isSource(x, i) ? () => tape.gradient(outputs, x, { upstream, unconnected: 'zero' })! : null,
  );
}
