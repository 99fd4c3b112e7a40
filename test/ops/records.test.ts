// On its own samples, each record's other forms agree with its reference kernel.
import {
  allocate,
  createContext,
  decodeData,
  encodeData,
  expr,
  sizeOf,
  stridesOf,
  widen,
  type Attrs,
  type Context,
  type Expr,
  type HostTensor,
  type OpRecord,
  type Shape,
} from 'tensoryard';
import { afterAll, beforeAll, expect, test } from 'vitest';
import { mismatch, valuesOf } from '../oracle/recorded.js';
import { download, recordsWhere, referenceDevice, samplesOf, upload } from './support.js';

let ctx: Context;

beforeAll(async () => {
  ctx = await createContext({ fallback: false });
  await ctx.register(referenceDevice('REFERENCE:0'));
});
afterAll(() => ctx.close());

function run(device: string, record: OpRecord, inputs: readonly HostTensor[], attrs?: Attrs): HostTensor[] {
  return ctx.tidy(() =>
    ctx.device(device, () =>
      ctx
        .execute(
          record.name,
          inputs.map((x) => upload(ctx, x)),
          attrs,
        )
        .map(download),
    ),
  );
}

function expectSame(got: HostTensor[], want: HostTensor[], label: string): void {
  expect(
    got.map((output, i) => mismatch(output, want[i])),
    label,
  ).toEqual(want.map(() => undefined));
}

test.each(recordsWhere())('%s gives the same on the CPU device', (_, record) => {
  const samples = samplesOf(record);
  expect(samples.length).toBeGreaterThan(0);
  for (const { inputs, attrs, label } of samples) {
    expectSame(run('CPU:0', record, inputs, attrs), run('REFERENCE:0', record, inputs, attrs), label);
  }
});

const FLOAT32_DECOMPOSITIONS = ['Erf', 'Floor', 'StatelessRandomUniform', 'StatelessRandomNormal'];

test.each(recordsWhere((record) => record.decompose))('%s gives the same when decomposed', async (name, record) => {
  const partial = await ctx.register(referenceDevice('PARTIAL:0', (op) => op !== name));
  let decomposed = 0;
  try {
    for (const { inputs, attrs, label } of samplesOf(record)) {
      const want = run('REFERENCE:0', record, inputs, attrs);
      let got;
      try {
        got = run(partial.name, record, inputs, attrs);
      } catch (error) {
        // A record may have no decomposition for integers, bools or strings, but must have one for floats.
        if (/^b?float/.test(label) && !(label.startsWith('float64') && FLOAT32_DECOMPOSITIONS.includes(name)))
          throw error;
        expect(error).toMatchObject({ code: 'INVALID_ARGUMENT', message: expect.stringContaining('fallback') });
        continue;
      }
      expectSame(got, want, label);
      decomposed++;
    }
  } finally {
    await ctx.unregister(partial);
  }
  expect(decomposed).toBeGreaterThan(0);
});

type Value = any;
const OPERATIONS: Record<string, (...args: Value[]) => Value> = {
  neg: (x) => -x,
  abs: (x) => (x < 0 ? -x : x),
  not: (x) => !x,
  round: (x) => (Math.abs(x % 1) === 0.5 ? 2 * Math.round(x / 2) : Math.round(x)),
  // Simpson's rule, so that the check does not rest on the reference kernel's series.
  erf(x) {
    const steps = 4000;
    let sum = 0;
    for (let i = 0; i <= steps; i++)
      sum += (i % steps === 0 ? 1 : 2 + 2 * (i % 2)) * Math.exp(-(((x * i) / steps) ** 2));
    return (2 * x * sum) / (3 * steps * Math.sqrt(Math.PI));
  },
  add: (x, y) => x + y,
  sub: (x, y) => x - y,
  mul: (x, y) => x * y,
  div: (x, y) => x / y,
  min: (x, y) => (y < x ? y : x),
  max: (x, y) => (x < y ? y : x),
  and: (x, y) => x && y,
  or: (x, y) => x || y,
  lt: (x, y) => x < y,
  le: (x, y) => x <= y,
  eq: (x, y) => x === y,
  ne: (x, y) => x !== y,
  select: (condition, x, y) => (condition ? x : y),
  cast: (x) => x,
};

/** One element of an expression, rounded to its dtype at every node. */
function evaluate(node: Expr, inputs: readonly Value[]): Value {
  let value: Value;
  if (node.op === 'input') value = inputs[node.index];
  else if (node.op === 'const') value = node.value;
  else value = (OPERATIONS[node.op] ?? Math[node.op as 'exp'])(...node.args.map((arg) => evaluate(arg, inputs)));
  if (node.dtype.endsWith('float16')) return decodeData(node.dtype, encodeData(node.dtype, [value]))[0];
  const cell = allocate(node.dtype, 1);
  if (node.dtype === 'int64') cell[0] = typeof value === 'bigint' ? value : BigInt(Math.trunc(value));
  else cell[0] = node.dtype === 'bool' ? Number(Boolean(value)) : Number(value);
  return cell[0];
}

function broadcastElement(x: HostTensor, target: Shape, offset: number): Value {
  const [{ shape }, data] = [x, valuesOf(x)];
  const [from, to] = [stridesOf(shape), stridesOf(target).slice(target.length - shape.length)];
  return data[shape.reduce((at, length, axis) => at + (Math.floor(offset / to[axis]) % length) * from[axis], 0)];
}

test.each(recordsWhere((record) => record.scalar))('%s gives the same as a scalar expression', (_, record) => {
  let expressed = 0;
  for (const { inputs, attrs, label } of samplesOf(record)) {
    const [want] = run('REFERENCE:0', record, inputs, attrs);
    const defaults = Object.fromEntries(Object.entries(record.attrs).map(([name, def]) => [name, def.default]));
    const expression = record.scalar!(
      inputs.map(({ dtype }, i) => expr.input(i, dtype)),
      { ...defaults, ...attrs },
    );
    if (!expression) continue;
    const data = allocate(widen(expression.dtype), sizeOf(want.shape));
    for (let i = 0; i < data.length; i++)
      data[i] = evaluate(
        expression,
        inputs.map((x) => broadcastElement(x, want.shape, i)),
      );
    expectSame([{ dtype: expression.dtype, shape: want.shape, data }], [want], label);
    expressed++;
  }
  expect(expressed).toBeGreaterThan(0);
});
