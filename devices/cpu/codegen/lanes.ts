// Vector instructions by dtype: arithmetic, loads and stores.
import { add, and, op, renderModule, sub, times, type Body, type Code, type Int } from './wat.js';

export const VECTOR_BYTES = 16;

export const load = (address: Int, offset = 0): Code => op(`v128.load offset=${offset}`, address);
export const store = (address: Int, value: Code, offset = 0): Code => op(`v128.store offset=${offset}`, address, value);
/** One element of `size` bytes, in every lane. */
export const loadSplat = (size: number, address: Int, offset = 0): Code =>
  op(`v128.load${size * 8}_splat offset=${offset}`, address);
/** Stores the lowest `size` bytes. */
export const storeLow = (size: number, address: Int, value: Code): Code =>
  size === VECTOR_BYTES ? store(address, value) : op(`v128.store${size * 8}_lane 0`, address, value);

export const select = (mask: Code, then: Code, otherwise: Code): Code => op('v128.bitselect', then, otherwise, mask);
export const bitAnd = (a: Code, b: Code): Code => op('v128.and', a, b);
export const bitOr = (a: Code, b: Code): Code => op('v128.or', a, b);
export const bitXor = (a: Code, b: Code): Code => op('v128.xor', a, b);
/** `value`, with zeros where `mask` is set. */
export const clearWhere = (mask: Code, value: Code): Code => op('v128.andnot', value, mask);

/** Picks lanes of `size` bytes from `a` and `b`, which are numbered as one sequence. */
export function shuffle(size: number, picks: readonly number[], a: Code, b: Code = a): Code {
  const bytes = picks.flatMap((lane) => times(size, (byte) => lane * size + byte));
  return op(`i8x16.shuffle ${bytes.join(' ')}`, a, b);
}

/** The lanes moved down by `bytes`, the lowest coming round to the top. */
function rotate(value: Code, bytes: number): Code {
  const picks = times(VECTOR_BYTES, (byte) => (byte + bytes) % VECTOR_BYTES);
  return shuffle(1, picks, value);
}

/** Stores the lowest `bytes` bytes: fewer than 16, and a multiple of `size`. */
export function storePart(body: Body, size: number, address: Int, value: Code, bytes: Code): void {
  const [to, rest] = [body.int(address), body.vector(value)];
  for (let piece = VECTOR_BYTES / 2; piece >= size; piece /= 2) {
    body.if(and(bytes, piece), () => {
      body.emit(storeLow(piece, to, rest));
      if (piece === size) return;
      body.set(rest, rotate(rest, piece));
      body.advance(to, piece);
    });
  }
}

/** Writes `bytes` bytes at `to`, and none beyond. `valueAt` gives the vector for a byte offset. */
export function storeRun(body: Body, size: number, to: Code, bytes: Code, valueAt: (offset: Code) => Code): void {
  const whole = body.int(and(bytes, -VECTOR_BYTES));
  body.for(0, whole, VECTOR_BYTES, (offset) => body.emit(store(add(to, offset), valueAt(offset))));
  const rest = body.int(sub(bytes, whole));
  body.if(rest, () => storePart(body, size, add(to, whole), valueAt(whole), rest));
}

let relaxed: boolean | undefined;

/** Whether this engine has relaxed SIMD, as Node does from version 22. */
function hasRelaxedSimd(): boolean {
  const probe = (body: Body) => body.vector(F32.op('relaxed_madd', 0, 0, 0));
  return (relaxed ??= WebAssembly.validate(renderModule({ probe })));
}

/** A vector, or a number to put in every lane. */
export type Term = Code | number;

/** One way to divide a vector into lanes. */
export class Lanes {
  readonly count: number;
  readonly isFloat: boolean;

  /** @param size Bytes in a lane. */
  constructor(
    readonly shape: string,
    readonly size: number,
  ) {
    this.count = VECTOR_BYTES / size;
    this.isFloat = shape.startsWith('f');
  }

  constant(value: number): Code {
    return this.constants(times(this.count, () => value));
  }

  constants(values: readonly number[]): Code {
    const classes = { f32x4: Float32Array, f64x2: Float64Array, i32x4: Int32Array, i8x16: Uint8Array };
    const words = new Int32Array(new classes[this.shape as keyof typeof classes](values).buffer);
    return `(v128.const i32x4 ${words.join(' ')})`;
  }

  op(name: string, ...terms: Term[]): Code {
    return op(`${this.shape}.${name}`, ...terms.map((term) => (typeof term === 'number' ? this.constant(term) : term)));
  }

  add(a: Term, b: Term): Code {
    return this.op('add', a, b);
  }

  sub(a: Term, b: Term): Code {
    return this.op('sub', a, b);
  }

  mul(a: Term, b: Term): Code {
    return this.op('mul', a, b);
  }

  /** `a * b + c`, with one rounding or two. */
  mulAdd(a: Term, b: Term, c: Term): Code {
    return this.isFloat && hasRelaxedSimd() ? this.op('relaxed_madd', a, b, c) : this.add(this.mul(a, b), c);
  }

  /** `min`, `max`, `lt`, `le` or `gt`. Lanes of one byte are unsigned. */
  ordered(name: string, a: Term, b: Term): Code {
    return this.op(this.isFloat ? name : `${name}_${this.size === 1 ? 'u' : 's'}`, a, b);
  }

  /** A mask of the lanes that lie in the lowest `bytes` bytes, which may be -128 to 127. */
  static below(bytes: Code): Code {
    return op('i8x16.lt_s', U8.constants(times(VECTOR_BYTES, (byte) => byte)), op('i8x16.splat', bytes));
  }

  /** All lanes combined, in every lane. */
  fold(body: Body, value: Code, combine: (a: Code, b: Code) => Code): Code {
    const folded = body.vector(value);
    for (let bytes = VECTOR_BYTES / 2; bytes >= this.size; bytes /= 2) {
      body.set(folded, combine(folded, body.vector(rotate(folded, bytes))));
    }
    return folded;
  }
}

/** A square of vectors, transposed by rounds of interleaving. */
export function transpose(body: Body, { count, size }: Lanes, square: Code[]): Code[] {
  const half = count / 2;
  for (let round = 1; round < count; round *= 2) {
    const rows = square;
    square = times(count, (row) => {
      const picks = times(count, (lane) => (row % 2) * half + (lane >> 1) + (lane % 2) * count);
      return body.vector(shuffle(size, picks, rows[row >> 1], rows[(row >> 1) + half]));
    });
  }
  return square;
}

export const F32 = new Lanes('f32x4', 4);
export const F64 = new Lanes('f64x2', 8);
export const I32 = new Lanes('i32x4', 4);
/** Only for moving elements. */
export const U16 = new Lanes('i16x8', 2);
export const U8 = new Lanes('i8x16', 1);

/** How each dtype that has vector arithmetic lies in memory. */
export const LANES: Readonly<Record<string, Lanes>> = { float32: F32, float64: F64, int32: I32, uint8: U8, bool: U8 };
