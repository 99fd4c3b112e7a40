// Checks that values of each dtype survive the way onto the device and back.
import { ALL_TYPES, DTYPES, type Scalar, type Shape, type Tensor, type ValueType } from '../../sdk/index.js';
import { LARGE_LENGTH, SPECIAL_VALUES, valuesOf, type CaseInput } from './cases.js';
import { CheckError, expectSame } from './compare.js';
import type { Harness, Target } from './harness.js';
import { roundTo, storedAs } from './precision.js';
import type { Check } from './runner.js';

const SHAPES: readonly Shape[] = [[], [0], [3, 0, 2], [1], [2, 3, 5], [LARGE_LENGTH]];

// Floats start with values that no other dtype of their size, or of a smaller one, can hold.
const PATTERNS: Record<ValueType, readonly Scalar[]> = {
  float32: [Math.fround(0.1), 2 ** -149, 2 ** 127, ...SPECIAL_VALUES.float32!],
  float64: [0.1, Number.MIN_VALUE, Number.MAX_VALUE, ...SPECIAL_VALUES.float64!],
  int32: [...SPECIAL_VALUES.int32!, 0],
  int64: [...SPECIAL_VALUES.int64!, 0n],
  uint8: [...SPECIAL_VALUES.uint8!, 0],
  float16: [1 + 2 ** -10, 2 ** -24, 65504, ...SPECIAL_VALUES.float16!],
  bfloat16: [1 + 2 ** -7, 2 ** -133, 2 ** 127, ...SPECIAL_VALUES.bfloat16!],
  int8: [...SPECIAL_VALUES.int8!, 0],
  bool: [1, 0, 0, 1, 1],
  string: ['text', '', 'ünï 日本 🙂', 'a\0b'],
};

/** Values that the device must keep exactly. Each `shift` gives different ones. */
export function probeOf({ precision }: Harness, dtype: ValueType, shape: Shape, shift = 0): CaseInput {
  const pattern = PATTERNS[storedAs(dtype, precision) as ValueType];
  return { dtype, shape, pattern: pattern.map((_, i) => pattern[(i + shift) % pattern.length]) };
}

/**
 * A tensor that only the device knows the values of. The dispatcher remembers small integer literals, and would
 * answer reads of those itself.
 */
export function probeFor(harness: Harness, shift = 0): CaseInput {
  return probeOf(harness, storedTypes(harness)[0], [5, 14], shift);
}

export const storedTypes = (harness: Harness): ValueType[] => ALL_TYPES.filter((dtype) => harness.stores(dtype));

export async function expectHolds(target: Target, what: string, tensor: Tensor, probe: CaseInput): Promise<void> {
  for (const part of await target.read(tensor)) expectSame(what, part, valuesOf(probe));
}

/** As `expectHolds`, for a tensor that has only been stored. */
async function expectStored(target: Target, what: string, probe: CaseInput): Promise<void> {
  try {
    await expectHolds(target, what, target.put(probe), probe);
  } catch (error) {
    if (!(error instanceof CheckError && probe.dtype === 'float32')) throw error;
    throw new CheckError(
      `${error.message} If the device is meant to keep fewer bits, its precision must say how many.`,
    );
  }
}

/** Settles as `check` does. But if that finds a fault, and `inputs` do not even survive being stored, it says that instead. */
export async function unlessStorageFails(
  target: Target,
  inputs: readonly CaseInput[],
  check: Promise<void>,
): Promise<void> {
  try {
    await check;
  } catch (error) {
    if (!(error instanceof CheckError)) throw error;
    for (const input of inputs) await expectStored(target, 'after nothing but copyIn and copyOut, a tensor', input);
    throw error;
  }
}

const STORED = 'after copyIn and copyOut, the tensor';

function keepsExactly(harness: Harness, dtype: ValueType, shape: Shape): Promise<void> {
  return expectStored(harness, STORED, probeOf(harness, dtype, shape));
}

/** Values that the declared precision cannot hold have to come back as a neighbour that it can, or better. */
async function rounds(harness: Harness, dtype: ValueType): Promise<void> {
  const stored = storedAs(dtype, harness.precision);
  const pattern = Array.from({ length: 101 }, (_, i) => roundTo(dtype, (-1.07) ** (i + 1)));
  const probe = { dtype, shape: [pattern.length], pattern };
  for (const part of await harness.read(harness.put(probe))) {
    expectSame(`with ${dtype} kept as ${stored}, ${STORED}`, part, valuesOf(probe), {
      tolerance: DTYPES[stored as ValueType].epsilon!,
    });
  }
}

export function storageChecks(harness: Harness): Check[] {
  const check = (id: string, run: Check['run']): Check => ({
    id: `storage/${id}`,
    group: 'storage',
    run: (harness) => harness.tidy(() => run(harness)),
  });
  return storedTypes(harness).flatMap((dtype) => [
    ...SHAPES.map((shape) =>
      check(`${dtype}/shape-${shape.join('x') || 'scalar'}`, (harness) => keepsExactly(harness, dtype, shape)),
    ),
    ...(storedAs(dtype, harness.precision) === dtype
      ? []
      : [check(`${dtype}/rounding`, (harness) => rounds(harness, dtype))]),
  ]);
}
