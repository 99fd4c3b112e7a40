// Checks that values of each dtype survive the way onto the device and back.
import { VALUE_TYPES, type Scalar, type Shape, type Tensor, type ValueType } from '../../sdk/index.js';
import { LARGE_LENGTH, SPECIAL_VALUES, valuesOf, type CaseInput } from './cases.js';
import { expectSame } from './compare.js';
import type { Harness, Target } from './harness.js';
import type { Check } from './runner.js';

const SHAPES: readonly Shape[] = [[], [0], [3, 0, 2], [1], [2, 3, 5], [LARGE_LENGTH]];

// Floats start with values that the next narrower type cannot hold.
const PATTERNS: Record<ValueType, readonly Scalar[]> = {
  float32: [Math.fround(0.1), 2 ** -149, 2 ** 127, ...SPECIAL_VALUES.float32!],
  float64: [0.1, Number.MIN_VALUE, Number.MAX_VALUE, ...SPECIAL_VALUES.float64!],
  int32: [...SPECIAL_VALUES.int32!, 0],
  int64: [...SPECIAL_VALUES.int64!, 0n],
  uint8: [...SPECIAL_VALUES.uint8!, 0],
  bool: [1, 0, 0, 1, 1],
  string: ['text', '', 'ünï 日本 🙂', 'a\0b'],
};

/** Values to store. Each `shift` gives different ones. */
function probeOf(dtype: ValueType, shape: Shape, shift = 0): CaseInput {
  const pattern = PATTERNS[dtype];
  return { dtype, shape, pattern: pattern.map((_, i) => pattern[(i + shift) % pattern.length]) };
}

/**
 * A tensor that only the device knows the values of. The dispatcher remembers small integer literals, and would
 * answer reads of those itself.
 */
export function probeFor(harness: Harness, shift = 0): CaseInput {
  const dtype = VALUE_TYPES.find((each) => harness.stores(each))!;
  return probeOf(dtype, [5, 14], shift);
}

export async function expectHolds(target: Target, what: string, tensor: Tensor, probe: CaseInput): Promise<void> {
  for (const part of await target.read(tensor)) expectSame(what, part, valuesOf(probe));
}

export function storageChecks(harness: Harness): Check[] {
  return VALUE_TYPES.filter((dtype) => harness.stores(dtype)).flatMap((dtype) =>
    SHAPES.map((shape) => ({
      id: `storage/${dtype}/shape-${shape.join('x') || 'scalar'}`,
      group: 'storage',
      run: (harness) =>
        harness.tidy(() => {
          const probe = probeOf(dtype, shape);
          return expectHolds(harness, 'after copyIn and copyOut, the tensor', harness.put(probe), probe);
        }),
    })),
  );
}
