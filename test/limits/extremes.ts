// Every op's samples, with huge numbers in their attributes and host inputs, or as empty tensors with huge other axes.
import { allocate, STANDARD_OPS, type HostTensor, type OpRecord, type OpSample } from 'tensoryard';

const HUGE = [2 ** 16 + 1, 2 ** 24, 2 ** 28 + 1, 2 ** 31 - 1, -(2 ** 31), 2 ** 32, 2 ** 53 - 1];
const LONG = 2 ** 31 - 1;

type IsHost = (index: number) => boolean;

const numbersOf = ({ data }: HostTensor): number[] => Array.from(data as ArrayLike<number>, Number);

/** An int32 input becomes int64 if the values need that. */
function withValues({ dtype: own, shape }: HostTensor, values: readonly number[]): HostTensor {
  const dtype = own === 'int32' && values.some((value) => value !== (value | 0)) ? 'int64' : own;
  const data = allocate(dtype, values.length);
  values.forEach((value, i) => (data[i] = dtype === 'int64' ? BigInt(value) : value));
  return { dtype, shape, data };
}

/** `values` with `huge` at each place in turn, at each two neighbours, and at all. */
function* placings(values: readonly number[], huge: number): Generator<number[]> {
  for (let i = 0; i < values.length; i++) yield values.with(i, huge);
  for (let i = 1; i < values.length; i++) yield values.with(i - 1, huge).with(i, huge);
  if (values.length > 2) yield values.map(() => huge);
}

function* withHugeNumbers(record: OpRecord, { inputs, attrs }: OpSample, isHost: IsHost): Generator<OpSample> {
  for (const huge of HUGE) {
    for (const [name, { kind, default: fallback }] of Object.entries(record.attrs)) {
      const lists = kind === 'ints' ? placings((attrs?.[name] ?? fallback) as number[], huge) : [];
      for (const value of kind === 'int' ? [huge] : lists) yield { inputs, attrs: { ...attrs, [name]: value } };
    }
    for (const [i, input] of inputs.entries()) {
      for (const values of isHost(i) ? placings(numbersOf(input), huge) : [])
        yield { inputs: inputs.with(i, withValues(input, values)), attrs };
    }
  }
}

/** Changes lengths wherever they occur, so that shapes which agreed still do. Only tensors that become empty change. */
function emptied(
  { inputs, attrs }: OpSample,
  isHost: IsHost,
  change: (n: number) => number,
  hostToo: boolean,
): OpSample {
  const changed = inputs.map((input, i) => {
    if (isHost(i)) return hostToo ? withValues(input, numbersOf(input).map(change)) : input;
    const shape = input.shape.map(change);
    return shape.includes(0) ? { dtype: input.dtype, shape, data: allocate(input.dtype, 0) } : input;
  });
  return { inputs: changed, attrs };
}

function* variantsOf(record: OpRecord, sample: OpSample): Generator<OpSample> {
  const extra = sample.inputs.length - record.inputs.length;
  const isHost: IsHost = (i) => record.inputs[Math.max(0, i - extra)].host === true;
  yield* withHugeNumbers(record, sample, isHost);
  const lengths = new Set(sample.inputs.flatMap(({ shape }, i) => (isHost(i) ? [] : shape)));
  for (const none of lengths) {
    const empty = emptied(sample, isHost, (n) => (n === none ? 0 : n), false);
    yield* withHugeNumbers(record, empty, isHost);
    for (const long of lengths) {
      const change = (n: number): number => (n === none ? 0 : n === long ? LONG : n);
      for (const hostToo of [false, true]) yield emptied(sample, isHost, change, hostToo);
    }
  }
}

/** Many of them are invalid, and many have results too large for a device. */
export function* extremeCalls(): Generator<OpSample & { op: string }> {
  for (const record of STANDARD_OPS) {
    const dtypes = Object.values(record.attrs).find(({ kind }) => kind === 'type')?.allowed ?? ['float32'];
    for (const sample of record.samples!(dtypes.includes('float32') ? 'float32' : dtypes[0]))
      for (const variant of variantsOf(record, sample)) yield { ...variant, op: record.name };
  }
}
