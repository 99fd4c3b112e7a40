// The calls that an op is tried on: its record's samples, and edge cases derived from them.
import {
  allocate,
  decodeData,
  isFloat,
  isInteger,
  isNarrow,
  sizeOf,
  widen,
  type Attrs,
  type DType,
  type HostTensor,
  type OpRecord,
  type OpSample,
  type Precision,
  type Scalar,
  type Shape,
  type TensorSpec,
} from '../../sdk/index.js';
import { roundTo, storedAs } from './precision.js';

export const HOST_CPU = 'CPU:0';

export interface CaseInput extends TensorSpec {
  /** Values, never bits. They repeat until the shape is full, so that a large case still prints as one line. */
  readonly pattern: readonly Scalar[];
  readonly host?: boolean;
}

export interface Case {
  readonly op: string;
  /** The last segment of its id. */
  readonly label: string;
  /**
   * - `sample`: from the record.
   * - `shape`: a sample with other lengths. The op may not take them.
   * - `special`: NaN, infinities and the ends of the integer ranges.
   * - `bad`: data that is meant to fail. The op may find nothing wrong with it.
   */
  readonly kind: 'sample' | 'shape' | 'special' | 'bad';
  readonly inputs: readonly CaseInput[];
  readonly attrs: Attrs | undefined;
  /** Each element of the output depends on one element of each input. */
  readonly elementwise: boolean;
  /** One input is computed from another, as a pooling gradient takes the forward op's output, so neither can change alone. */
  readonly coupled: boolean;
  /** The least tolerance, where sound kernels round more than usual. */
  readonly tolerance?: number;
}

/** Prime, and just over the usual vector widths and tiles. */
const ODD_LENGTH = 67;
/** Prime, and over the 65,535 at which 16-bit indices and grid sizes overflow. */
export const LARGE_LENGTH = 70_001;
const ELEMENTWISE_SHAPES: readonly Shape[] = [[], [0], [2, 0, 3], [1], [ODD_LENGTH], [2, 1, 3, 1, 2, 2]];

const SPECIAL_FLOATS = [NaN, Infinity, -Infinity, 0, -0, 1, -1, 0.5, -2.5, 100, -100];
export const SPECIAL_VALUES: Partial<Record<DType, readonly Scalar[]>> = {
  float32: SPECIAL_FLOATS,
  float64: SPECIAL_FLOATS,
  int32: [2 ** 31 - 1, -(2 ** 31), 1, -1, 7],
  int64: [2n ** 63n - 1n, -(2n ** 63n), 2n ** 53n + 1n, 1n, -1n],
  uint8: [255, 128, 1],
  float16: SPECIAL_FLOATS,
  bfloat16: SPECIAL_FLOATS,
  int8: [127, -128, 1, -1, 7],
};

/** As a read gives them: a Float32Array for a 16-bit float. */
export function valuesOf({ dtype, shape, pattern }: CaseInput): HostTensor {
  const data = allocate(isFloat(dtype) ? widen(dtype) : dtype, sizeOf(shape));
  const start = Math.min(pattern.length, data.length);
  for (let i = 0; i < start; i++) (data as Scalar[])[i] = pattern[i];
  for (let filled = start; filled > 0 && filled < data.length; filled *= 2) data.copyWithin(filled, 0, filled);
  return { dtype, shape, data };
}

/** The values that an op's main type may have. An op without one is tried once, on the dtype of its first input. */
export function mainTypesOf({ attrs, inputs }: OpRecord): readonly DType[] {
  const main = Object.values(attrs).find(({ kind }) => kind === 'type');
  if (main?.allowed) return main.allowed.filter((dtype) => dtype !== 'resource');
  const first = inputs.at(0)?.type;
  return [first === undefined || first in attrs ? 'float32' : (first as DType)];
}

/** `input` with values that the device can hold exactly, so that it and the reference start from the same ones. */
export function rounded(input: CaseInput, precision: Precision): CaseInput {
  const stored = input.host ? input.dtype : storedAs(input.dtype, precision);
  return { ...input, pattern: input.pattern.map((value) => roundTo(stored, value)) };
}

/** A test file may run the kit dozens of times, each with a few checks. */
const madeCases = new WeakMap<OpRecord, Map<string, Case[]>>();

/** The smallest come first, so that the first failure is the easiest to read. */
export function casesOf(record: OpRecord, dtype: DType, precision: Precision): readonly Case[] {
  const made = madeCases.get(record) ?? madeCases.set(record, new Map()).get(record)!;
  const key = dtype + JSON.stringify(precision);
  return made.get(key) ?? made.set(key, makeCases(record, dtype, precision)).get(key)!;
}

function makeCases(record: OpRecord, dtype: DType, precision: Precision): Case[] {
  const samples = (record.samples?.(dtype) ?? []).map((sample, i) => fromSample(record, sample, i));
  if (samples.length === 0) return [];
  const cases = isNarrow(dtype) ? narrowCases(samples) : wideCases(record, dtype, samples);
  cases.push(...longCases(samples[0], storedAs(dtype, precision)));
  return cases.map((call) => ({ ...call, inputs: call.inputs.map((input) => rounded(input, precision)) }));
}

/** A narrow dtype shares its loops with a wide one, so a few cases do. Each of Cast's samples is another conversion. */
function narrowCases(samples: readonly Case[]): Case[] {
  const [first] = samples;
  const chosen = first.op === 'Cast' ? samples : samples.slice(0, 2);
  const special = first.elementwise ? specialCases(first) : [];
  return [...chosen, ...badCases(first).slice(0, 2), ...special];
}

function wideCases(record: OpRecord, dtype: DType, samples: readonly Case[]): Case[] {
  const [first] = samples;
  const edges = first.elementwise ? [...specialCases(first), ...reshapedCases(first, dtype)] : [];
  const resized = !first.coupled && !first.elementwise ? samples.slice(0, 2).flatMap(resizedCases) : [];
  return [...samples, ...badCases(first), ...edges, ...resized.filter(isSmall)];
}

/** A length that occurs on several axes can make a case too large for the slow reference kernels. */
const isSmall = ({ inputs }: Case): boolean => inputs.every(({ shape }) => sizeOf(shape) <= 4 * ODD_LENGTH ** 2);

function fromSample(record: OpRecord, { inputs, attrs }: OpSample, index: number): Case {
  const list = record.inputs.findIndex(({ type, count }) => count ?? record.attrs[type]?.kind === 'types');
  const extra = inputs.length - record.inputs.length;
  const definitionOf = (i: number) => record.inputs[list < 0 || i < list ? i : Math.max(list, i - extra)];
  return {
    op: record.name,
    label: `sample-${index}`,
    kind: 'sample',
    attrs,
    inputs: inputs.map(({ dtype, shape, data }, i) => ({
      dtype,
      shape,
      pattern: Array.from<Scalar>(decodeData(dtype, data)),
      host: definitionOf(i).host,
    })),
    elementwise: record.scalar !== undefined && !record.inputs.some(({ host }) => host),
    coupled: record.inputs.some(({ name }) => name === 'orig_output'),
  };
}

function vary(base: Case, kind: Case['kind'], label: string, change: (input: CaseInput, i: number) => object): Case {
  const inputs = base.inputs.map((input, i) => (input.host ? input : { ...input, ...change(input, i) }));
  return { ...base, kind, label, inputs };
}

function reshapedCases(sample: Case, dtype: DType): Case[] {
  if (sample.inputs.some(({ pattern }) => pattern.length === 0)) return [];
  const shapes = dtype === 'float32' ? [...ELEMENTWISE_SHAPES, [LARGE_LENGTH]] : ELEMENTWISE_SHAPES;
  return shapes.map((shape) => vary(sample, 'shape', `shape-${shape.join('x') || 'scalar'}`, () => ({ shape })));
}

/** Changes each length wherever it occurs, which keeps the inputs in agreement without knowing the op. */
function resizedCases(sample: Case): Case[] {
  const placed = sample.inputs.filter(({ host }) => !host);
  if (placed.some(({ pattern }) => pattern.length === 0)) return [];
  const lengths = [...new Set(placed.flatMap(({ shape }) => shape))].filter((length) => length > 1);
  return [0, 1, ODD_LENGTH].flatMap((to) =>
    lengths.map((from) =>
      vary(sample, 'shape', `${sample.label}-length-${from}-as-${to}`, ({ shape }) => ({
        shape: shape.map((length) => (length === from ? to : length)),
      })),
    ),
  );
}

/**
 * Catches a sum with one float32 accumulator, which is 0.25% off here; blocked and pairwise sums pass. Of 16-bit
 * floats, it catches a 16-bit accumulator, which stops growing.
 */
function longCases(sample: Case, stored: DType): Case[] {
  if (!['Sum', 'Mean'].includes(sample.op) || widen(stored) !== 'float32') return [];
  const terms = { shape: [stored === 'float32' ? 2 ** 18 : 2 ** 13], pattern: [1.6] };
  return [{ ...vary(sample, 'shape', 'many-terms', () => terms), tolerance: 1e-3 }];
}

/** For each input's index: the sample with that input's last two lengths swapped, and the other inputs changed to agree. */
export function transposedCases(sample: Case): Map<number, Case> {
  const cases = new Map<number, Case>();
  for (const [index, { shape, host }] of sample.inputs.entries()) {
    const [rows, columns] = shape.slice(-2);
    if (host || shape.length < 2 || rows === columns) continue;
    const swap = (length: number): number => (length === rows ? columns : length === columns ? rows : length);
    const change = (input: CaseInput, i: number) => ({
      shape: i === index ? [...shape.slice(0, -2), columns, rows] : input.shape.map(swap),
    });
    cases.set(index, vary(sample, 'shape', `${sample.label}-transposed-${index}`, change));
  }
  return cases;
}

/** Every pair of special values, for the first two inputs that have any. */
function specialCases(sample: Case): Case[] {
  const [first, second] = sample.inputs.filter(({ dtype }) => SPECIAL_VALUES[dtype]);
  // Casting a float that the integer type cannot hold is undefined.
  const isUndefinedCast = sample.op === 'Cast' && first && isFloat(first.dtype);
  if (!first || isUndefinedCast || sample.inputs.some(({ pattern }) => pattern.length === 0)) return [];
  const [rows, columns] = [SPECIAL_VALUES[first.dtype]!, second ? SPECIAL_VALUES[second.dtype]! : [0]];
  const shape = [rows.length * columns.length];
  return [
    vary(sample, 'special', 'special-values', (input) => {
      if (input === first) return { shape, pattern: rows.flatMap((value) => columns.map(() => value)) };
      return input === second ? { shape, pattern: columns } : { shape };
    }),
  ];
}

/** Zero divisors, indices out of range and false conditions, wherever an integer or a bool could be one. */
function badCases(sample: Case): Case[] {
  const index = sample.inputs.findLastIndex(({ dtype, host }) => !host && (isInteger(dtype) || dtype === 'bool'));
  if (index < 0) return [];
  const { dtype } = sample.inputs[index];
  const numbers = dtype === 'bool' ? [0] : dtype === 'uint8' ? [0, 100] : [0, 100, -1];
  return numbers.map((number) =>
    vary(sample, 'bad', `bad-data-${String(number).replace('-', 'minus-')}`, (_, i) =>
      i === index ? { pattern: [dtype === 'int64' ? BigInt(number) : number] } : {},
    ),
  );
}
