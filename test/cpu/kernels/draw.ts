// Random shapes and tensors for the kernel tests, drawn through fast-check so that failures shrink.
import fc from 'fast-check';
import { allocate, isFloat, sizeOf, type Attrs, type DType, type HostTensor, type Shape } from 'tensoryard/sdk';

export interface Call {
  readonly name: string;
  readonly inputs: readonly HostTensor[];
  readonly attrs?: Attrs;
  /** The kernel only moves or compares elements, so that not even the sign of a zero may differ. */
  readonly exact?: boolean;
}

const SPECIAL_FLOATS = [0, -0, NaN, Infinity, -Infinity, 1, -1, 0.5, -2.5, 3, -3, 1e-30, 1e30, -1e30];
const SPECIAL_INTEGERS = [0, 1, -1, 255, 2 ** 31 - 1, -(2 ** 31)];

export function tensorOf(dtype: DType, shape: Shape, valueAt: (index: number) => number): HostTensor {
  const data: any = allocate(dtype, sizeOf(shape));
  for (let i = 0; i < data.length; i++) data[i] = dtype === 'int64' ? BigInt(valueAt(i)) : valueAt(i);
  return { dtype, shape, data };
}

export const ints = (values: readonly number[], shape: Shape = [values.length]) =>
  tensorOf('int32', shape, (i) => values[i]);
export const scalar = (value: number) => ints([value], []);

/** A linear congruential stream in [0, 1). */
export function streamFrom(seed: number): () => number {
  return () => (seed = (Math.imul(seed, 1664525) + 1013904223) >>> 0) / 2 ** 32;
}

export interface ValueOptions {
  /** The bounds of floats. */
  readonly range?: readonly [number, number];
  /** The share of the elements that are NaN, infinite, zero, huge and so on. */
  readonly special?: number;
}

export class Draw {
  /** @param large Asks for calls that are tiled and split across threads. */
  constructor(
    private readonly generate: fc.GeneratorValue,
    readonly large: boolean,
  ) {}

  int(min: number, max: number): number {
    return this.generate(fc.integer, { min, max });
  }

  bool(): boolean {
    return this.int(0, 1) === 1;
  }

  oneOf<const T>(...choices: T[]): T {
    return choices[this.int(0, choices.length - 1)];
  }

  shuffled<T>(items: readonly T[]): T[] {
    return items.reduce<T[]>((order, item) => order.toSpliced(this.int(0, order.length), 0, item), []);
  }

  /** Small shapes are now and then empty. Large ones have about `size` elements, very unevenly spread. */
  shape(minRank = 0, maxRank = 4, size = 400_000): number[] {
    const rank = this.int(this.large ? Math.max(minRank, 1) : minRank, maxRank);
    if (!this.large) {
      const length = () => (this.int(0, 40) === 40 ? 0 : this.oneOf(1, 2, 3, 4, 5, rank > 3 ? 6 : this.int(6, 40)));
      return Array.from({ length: rank }, length);
    }
    const shape: number[] = [];
    for (let axis = 1; axis < rank; axis++) shape.push(Math.ceil((size / sizeOf(shape)) ** (this.int(0, 70) / 100)));
    return this.shuffled([...shape, Math.ceil(size / sizeOf(shape))]);
  }

  /** A shape that broadcasts to `shape`. */
  narrowed(shape: Shape): number[] {
    return shape.slice(this.oneOf(0, 0, this.int(0, shape.length))).map((length) => this.oneOf(length, length, 1));
  }

  /** Whole numbers from `min` to `max`. */
  indices(dtype: DType, shape: Shape, min: number, max: number): HostTensor {
    const next = streamFrom(this.int(0, 2 ** 30));
    return tensorOf(dtype, shape, () => min + Math.floor(next() * (max - min + 1)));
  }

  values(dtype: DType, shape: Shape, { range: [low, high] = [-4, 4], special = 0 }: ValueOptions = {}): HostTensor {
    const next = streamFrom(this.int(0, 2 ** 30));
    const specials = isFloat(dtype) ? SPECIAL_FLOATS : SPECIAL_INTEGERS;
    return tensorOf(dtype, shape, () => {
      if (dtype === 'bool') return next() < 0.5 ? 0 : 1;
      if (next() < special) return specials[Math.floor(next() * specials.length)];
      return isFloat(dtype) ? low + next() * (high - low) : Math.floor(next() * 41) - 20;
    });
  }
}
