// Reads the recorded op cases, and compares results by the rule in ops.md.
import { readFileSync } from 'node:fs';
import {
  allocate,
  decodeData,
  formatSpec,
  isFloat,
  widen,
  type Attrs,
  type HostTensor,
  type ValueType,
} from 'tensoryard';

interface RecordedTensor {
  dtype: ValueType;
  shape: number[];
  data: (number | string | boolean)[];
}

export interface Tolerance {
  rtol?: number;
  atol?: number;
}

export interface RecordedCase extends Tolerance {
  id: string;
  op: string;
  attrs: Attrs;
  inputs: HostTensor[];
  outputs?: HostTensor[];
  error?: string;
  grad?: { upstream: (HostTensor | null)[]; inputs: (HostTensor | null)[] };
}

function decode({ dtype, shape, data }: RecordedTensor): HostTensor {
  const convert = dtype === 'int64' ? BigInt : dtype === 'string' ? String : Number;
  // A 16-bit float is kept as its value, as `data()` gives it.
  const decoded = allocate(isFloat(dtype) ? widen(dtype) : dtype, data.length);
  data.forEach((element, i) => (decoded[i] = convert(element)));
  return { dtype, shape, data: decoded };
}

/** JSON, with each tensor in it decoded. */
export function parseRecorded(json: string): any {
  return JSON.parse(json, (_, value) => (Array.isArray(value?.data) ? decode(value) : value));
}

function readCases(file: string | URL): RecordedCase[] {
  return readFileSync(file, 'utf8').trim().split('\n').map(parseRecorded);
}

const FILES = ['ops.jsonl', 'extra-ops.jsonl', 'composite-ops.jsonl', 'bit-ops.jsonl', 'torch-ops.jsonl'].map(
  (name) => new URL(name, import.meta.url),
);
export const RECORDED_CASES = process.env.RECORDED_OPS ? readCases(process.env.RECORDED_OPS) : FILES.flatMap(readCases);

/** For a 16-bit float, one step: a float32 result near a midpoint may round either way. */
const STANDARD_TOLERANCES: Record<string, number> = { float32: 1e-5, float16: 2 ** -10, bfloat16: 2 ** -7 };
export const valuesOf = ({ dtype, data }: HostTensor) => (data instanceof Uint16Array ? decodeData(dtype, data) : data);

/** How `got` departs from `want`, if it does. With `signedZeros`, 0 and -0 differ. */
export function mismatch(
  got: HostTensor,
  want: HostTensor,
  tolerance: Tolerance = {},
  signedZeros = false,
): string | undefined {
  if (formatSpec(got) !== formatSpec(want)) return `got ${formatSpec(got)}, want ${formatSpec(want)}`;
  const standard = STANDARD_TOLERANCES[want.dtype] ?? 1e-12;
  const [gotten, wanted] = [got, want].map(valuesOf);
  const { rtol = standard, atol = standard } = tolerance;
  for (let i = 0; i < want.data.length; i++) {
    const [x, y] = [gotten[i] as number, wanted[i] as number];
    const close = isFloat(want.dtype) && Number.isFinite(y) && Math.abs(x - y) <= atol + rtol * Math.abs(y);
    if (!Object.is(x, y) && (!close || (signedZeros && x === y))) return `element ${i} is ${x}, want ${y}`;
  }
  return undefined;
}
