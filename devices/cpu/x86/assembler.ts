// Encodes the few x86-64 instructions that products need.
//
// A routine is `void routine(uint64_t *parameters, char *memory)` under the System V convention. An address among its
// parameters is an offset into `memory`, so the code depends on no thread and no device.
import { times } from '../codegen/wat.js';

/** A general or a vector register, by its number in the encoding. */
export type Register = number;

export interface Memory {
  readonly base: Register;
  readonly offset: number;
  readonly index?: Register;
  readonly scale?: 1 | 2 | 4;
}

type Operand = Register | Memory;

const [PARAMETERS, MEMORY] = [7, 6];
const CALLEE_SAVED = [3, 5, 12, 13, 14, 15];
const FREE_REGISTERS = [0, 1, 2, 8, 9, 10, 11, ...CALLEE_SAVED];

const MAX_PARAMETERS = 16;

/** Each lane takes `size` bytes, in order, and puts them `shift` bytes up. An index with its top bit set gives zero. */
const byteOrder = (size: number, shift: number): number[] =>
  times(32, (i) => ((i % 4) - shift >= 0 && (i % 4) - shift < size ? (i >> 2) * size + (i % 4) - shift : 0x80));

/** They follow the parameters. AVX2's masks are read from somewhere between the first two. */
const CONSTANTS = {
  ones: times(32, () => 255),
  zeros: times(32, () => 0),
  bfloat16: byteOrder(2, 2),
  int8: byteOrder(1, 3),
  uint8: byteOrder(1, 0),
};

export const constant = (name: keyof typeof CONSTANTS): Memory => ({
  base: PARAMETERS,
  offset: 8 * MAX_PARAMETERS + 32 * Object.keys(CONSTANTS).indexOf(name),
});

/** What a routine's first argument points to. Each parameter is in the lower of two words. */
export function createParameters(): Uint32Array {
  return new Uint32Array(
    Uint8Array.from([...times(8 * MAX_PARAMETERS, () => 0), ...Object.values(CONSTANTS).flat()]).buffer,
  );
}

/** Each has its opcode map (0F, 0F38, 0F3A), its implied prefix (none, 66, F3), and its opcode. */
const VECTOR_OPCODES = {
  load: [1, 0, 0x10],
  store: [1, 0, 0x11],
  storeFirst: [1, 2, 0x11],
  loadMasked: [2, 1, 0x2c],
  storeMasked: [2, 1, 0x2e],
  splat: [2, 1, 0x18],
  splat8Bytes: [2, 1, 0x19],
  splat16Bytes: [2, 1, 0x1a],
  pickBytes: [2, 1, 0x00],
  add: [1, 0, 0x58],
  and: [1, 0, 0x54],
  xor: [1, 1, 0xef],
  mulAdd: [2, 1, 0xb8],
  interleaveLow: [1, 0, 0x14],
  interleaveHigh: [1, 0, 0x15],
  shuffle: [1, 0, 0xc6],
  pickHalves: [3, 1, 0x06],
  shift: [1, 1, 0x72],
  fromFloat16: [2, 1, 0x13],
  fromUint16: [2, 1, 0x33],
  fromInt8: [2, 1, 0x21],
  fromUint8: [2, 1, 0x31],
  toFloat: [1, 0, 0x5b],
} as const;

export const at = (base: Register, offset = 0): Memory => ({ base, offset });

const int32 = (value: number): number[] => [0, 8, 16, 24].map((shift) => (value >> shift) & 255);
const isInt8 = (value: number): boolean => value >= -128 && value < 128;
const bit = (register: Register, position: number): number => (register >> position) & 1;

/** The bits R, X and B, which extend the three register fields. In EVEX, X also extends a register operand. */
function extensionsOf(register: Register, operand: Operand): number {
  const [x, b] =
    typeof operand === 'number'
      ? [bit(operand, 4), bit(operand, 3)]
      : [bit(operand.index ?? 0, 3), bit(operand.base, 3)];
  return (bit(register, 3) << 2) | (x << 1) | b;
}

/** ModRM, SIB and the displacement. EVEX would scale a short displacement, so it gets none. */
function operandBytes(register: Register, operand: Operand, mayBeShort = true): number[] {
  const field = (register & 7) << 3;
  if (typeof operand === 'number') return [0xc0 | field | (operand & 7)];
  const { base, offset, index, scale = 1 } = operand;
  const isShort = isInt8(offset) && (mayBeShort || offset === 0);
  const [mode, displacement] = isShort ? [0x40, [offset & 255]] : [0x80, int32(offset)];
  if (index === undefined && (base & 7) !== 4) return [mode | field | (base & 7), ...displacement];
  return [mode | field | 4, (Math.log2(scale) << 6) | (((index ?? 4) & 7) << 3) | (base & 7), ...displacement];
}

export class Assembler {
  readonly #code: number[] = [];
  #registers = 0;
  #parameters = 0;

  /** @param isWide Vectors have 512 bits and not 256. */
  private constructor(readonly isWide: boolean) {}

  static routine(isWide: boolean, write: (x: Assembler) => void): Uint8Array {
    const x = new Assembler(isWide);
    const onStack = (opcode: number) => (register: Register) =>
      x.#code.push(...(register < 8 ? [] : [0x41]), opcode | (register & 7));
    CALLEE_SAVED.forEach(onStack(0x50));
    write(x);
    [...CALLEE_SAVED].reverse().forEach(onStack(0x58));
    // vzeroupper, ret
    return Uint8Array.from([...x.#code, 0xc5, 0xf8, 0x77, 0xc3]);
  }

  /** Names the next parameters. */
  parameters<Name extends string>(...names: Name[]): Record<Name, Memory> {
    return Object.fromEntries(names.map((name) => [name, at(PARAMETERS, 8 * this.#parameters++)])) as Record<
      Name,
      Memory
    >;
  }

  /** A general register with this value. It is free again at the end of the enclosing `scope` or `repeat`. */
  copy(value: Operand): Register {
    const register = FREE_REGISTERS[this.#registers++];
    if (register === undefined) throw new Error('A routine needs more registers than there are.');
    this.#general([0x8b], register, value);
    return register;
  }

  /** A register that points to an address in the device's memory. */
  pointer(address: Memory): Register {
    const register = this.copy(address);
    this.add(register, MEMORY);
    return register;
  }

  /** Replaces a pointer to an address in the device's memory with a pointer to what lies there. */
  follow(register: Register): void {
    this.#general([0x8b], register, at(register));
    this.add(register, MEMORY);
  }

  add(register: Register, value: Operand): void {
    this.#general([0x03], register, value);
  }

  /** lea */
  point(register: Register, to: Memory): void {
    this.#general([0x8d], register, to);
  }

  advance(register: Register, bytes: number): void {
    this.#general([isInt8(bytes) ? 0x83 : 0x81], 0, register);
    this.#code.push(...(isInt8(bytes) ? [bytes & 255] : int32(bytes)));
  }

  /** cmp, cmova */
  limit(register: Register, most: Register): void {
    this.#general([0x3b], register, most);
    this.#general([0x0f, 0x47], register, most);
  }

  /** It never faults, whatever the address. */
  prefetch(memory: Memory, level: 1 | 2 = 1): void {
    this.#code.push(0x40 | extensionsOf(0, memory), 0x0f, 0x18, ...operandBytes(level, memory));
  }

  scope(write: () => void): void {
    const registers = this.#registers;
    write();
    this.#registers = registers;
  }

  /** A loop, whose count may be 0. */
  repeat(count: Memory, write: () => void): void {
    const code = this.#code;
    this.scope(() => {
      const counter = this.copy(count);
      // test, jz
      this.#general([0x85], counter, counter);
      const top = code.push(0x0f, 0x84, ...int32(0));
      write();
      this.advance(counter, -1);
      // jnz
      code.push(0x0f, 0x85, ...int32(top - code.length - 6));
      code.splice(top - 4, 4, ...int32(code.length - top));
    });
  }

  /** Operands are in Intel's order, but a store names its register first. `second` is 0 where there is none. */
  vector(name: keyof typeof VECTOR_OPCODES, first: Register, second: Register, third: Operand, byte?: number): void {
    this.#vector(name, first, second, third, 0);
    if (byte !== undefined) this.#code.push(byte);
  }

  load(register: Register, from: Memory): void {
    this.vector('load', register, 0, from);
  }

  store(to: Memory, register: Register): void {
    this.vector('store', register, 0, to);
  }

  clear(register: Register): void {
    this.vector('xor', register, register, register);
  }

  /** Makes a mask from a parameter that `maskOf` gave. AVX2 keeps it in `register`, and AVX-512 in k1. */
  setMask(register: Register, parameter: Memory): void {
    if (this.isWide) this.#code.push(0xc5, 0xf8, 0x90, ...operandBytes(1, parameter));
    else this.scope(() => this.load(register, { ...constant('ones'), index: this.copy(parameter) }));
  }

  /** The other lanes become zero, and their memory is not touched. */
  loadMasked(register: Register, mask: Register, from: Memory): void {
    if (this.isWide) this.#vector('load', register, 0, from, 0x81);
    else this.vector('loadMasked', register, mask, from);
  }

  storeMasked(to: Memory, mask: Register, register: Register): void {
    if (this.isWide) this.#vector('store', register, 0, to, 0x01);
    else this.vector('storeMasked', register, mask, to);
  }

  #general(opcode: readonly number[], register: Register, operand: Operand): void {
    this.#code.push(0x48 | extensionsOf(register, operand), ...opcode, ...operandBytes(register, operand));
  }

  /** @param masking EVEX's bits for zeroing and for the mask register. */
  #vector(name: keyof typeof VECTOR_OPCODES, first: Register, second: Register, third: Operand, masking: number): void {
    const [map, prefix, opcode] = VECTOR_OPCODES[name];
    const head = ((~extensionsOf(first, third) & 7) << 5) | map;
    const middle = ((~second & 15) << 3) | (name === 'storeFirst' ? 0 : 4) | prefix;
    if (this.isWide)
      this.#code.push(0x62, head | (bit(~first, 4) << 4), middle, 0x40 | (bit(~second, 4) << 3) | masking);
    else this.#code.push(0xc4, head, middle);
    this.#code.push(opcode, ...operandBytes(first, third, !this.isWide));
  }
}

/** The parameter for a mask of the first `lanes` lanes. */
export function maskOf(isWide: boolean, lanes: number): number {
  return isWide ? 2 ** lanes - 1 : 4 * (8 - lanes);
}
