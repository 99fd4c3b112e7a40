// Runs a call on a context or on its reference kernel, and compares results by the rule for TensorFlow's recorded answers.
import type { Context } from 'tensoryard';
import { isFloat, STANDARD_OPS, type HostTensor, type OpRecord } from 'tensoryard/sdk';
import type { Call } from './draw.js';

/** The call as a record sees it: attributes filled in from the inputs and the defaults, and host inputs marked. */
export function resolve({ name, inputs, attrs: given }: Call): { record: OpRecord; inputs: any[]; attrs: any } {
  const record = STANDARD_OPS.find((candidate) => candidate.name === name)!;
  const defaults = Object.entries(record.attrs).map(([key, definition]) => [key, definition.default]);
  const attrs = { ...Object.fromEntries(defaults), ...given };
  const listLength = inputs.length - record.inputs.length + 1;
  const definitions = record.inputs.flatMap((input) => Array(input.count ? listLength : 1).fill(input));
  const marked = inputs.map((tensor, i) => {
    const { type, count, host } = definitions[i];
    if (type in record.attrs) attrs[type] = tensor.dtype;
    if (count) attrs[count] = listLength;
    return host ? { ...tensor, value: tensor.data } : tensor;
  });
  return { record, inputs: marked, attrs };
}

export function referenceOf(call: Call): HostTensor[] {
  const { record, inputs, attrs } = resolve(call);
  const outputs = record.infer({ inputs, attrs });
  return record.reference!({ inputs, attrs, outputs }).map((data, i) => ({ ...outputs[i], data }));
}

export function runOn(ctx: Context, { name, inputs, attrs }: Call): Promise<HostTensor[]> {
  return ctx.tidy(() => {
    const tensors = inputs.map(({ dtype, shape, data }) => ctx.tensor(data, { dtype, shape }));
    const outputs = ctx.execute(name, tensors, attrs);
    return Promise.all(outputs.map(async (t) => ({ dtype: t.dtype, shape: t.shape, data: await t.data() })));
  });
}

/** Describes the first element that differs, if one does. */
export function difference(got: ArrayLike<unknown>, { dtype, data }: HostTensor, exact = false): string | undefined {
  if (got.length !== data.length) return `${got.length} elements, not ${data.length}`;
  const tolerance = dtype === 'float32' ? 1e-5 : 1e-12;
  const rounded = !exact && isFloat(dtype);
  for (let i = 0; i < data.length; i++) {
    const [value, want] = [got[i] as number, data[i] as number];
    if (Object.is(value, want)) continue;
    if (rounded && Number.isFinite(want) && Math.abs(value - want) <= tolerance * (1 + Math.abs(want))) continue;
    return `element ${i} is ${value}, not ${want}`;
  }
  return undefined;
}
