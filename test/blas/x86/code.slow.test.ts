// The emitted code itself: what a disassembler reads in it, what it computes, and which memory it touches.
import koffi from 'koffi';
import { describe, expect, test } from 'vitest';
/* eslint-disable tensoryard/layering -- The emitter is under test, and the package does not export it. */
import { INT8_FACTOR } from '../../../devices/cpu/codegen/thin-matmul.js';
import { Assembler, at } from '../../../devices/cpu/x86/assembler.js';
import { depthwiseRoutine } from '../../../devices/cpu/x86/depthwise.js';
import { linker, multipliesRightly, sharedLoader } from '../../../devices/cpu/x86/index.js';
import type { Linker } from '../../../devices/cpu/x86/linker.js';
import { machineCodeOf, tilesOf } from '../../../devices/cpu/x86/products.js';
import {
  alongRowsRoutine,
  dotsRoutine,
  FORMS,
  packRoutine,
  transposingPackRoutine,
} from '../../../devices/cpu/x86/routines.js';
import { instructionsOf, QUERIES } from '../../../devices/cpu/x86/system.js';
import { blockMultiplier, storedMatrix } from '../../../devices/cpu/kernels/product.js';

import { Machine } from '../../../devices/cpu/machine.js';
import { bytesPerElement, encodeData, type DType } from '../../../sdk/index.js';
/* eslint-enable tensoryard/layering */
import { HAS_OBJDUMP, INSTRUCTIONS } from '../support.js';
import { disassemble, emulate, type Instruction } from './emulator.js';

const DTYPES = ['float32', 'float16', 'bfloat16', 'int8', 'uint8'] as const;
const range = (length: number, first = 0) => Array.from({ length }, (_, i) => first + i);
const textOf = (code: readonly Instruction[]) => code.map(({ name, operands }) => `${name} ${operands.join()}`.trim());

/** Small whole numbers, whose products are exact in any order and in every dtype. */
const aAt = (row: number, k: number) => ((row * 7 + k * 3) % 11) - 5;
const bAt = (k: number, column: number, dtype: DType = 'float32') =>
  ((k * 5 + column * 11) % 13) - (dtype === 'uint8' ? -200 : 6);
const productAt = (row: number, column: number, depth: number, dtype?: DType) =>
  range(depth).reduce((sum, k) => sum + aAt(row, k) * bAt(k, column, dtype), 0);

describe.runIf(HAS_OBJDUMP)('objdump', () => {
  const bodyOf = (isWide: boolean, write: (x: Assembler) => void) =>
    textOf(disassemble([Assembler.routine(isWide, write)])[0]).slice(6, -8);

  test.each([false, true])('reads each register in each place (512 bits: %s)', (isWide) => {
    const [count, v] = isWide ? [32, 'zmm'] : [16, 'ymm'];
    const names = ['rax', 'rcx', 'rdx', 'rbx', 'rsp', 'rbp', 'rsi', 'rdi', ...range(8, 8).map((i) => `r${i}`)];
    const wanted: string[] = [];
    const got = bodyOf(isWide, (x) => {
      for (const i of range(count)) {
        const [j, k, base, index] = [(i + 11) % count, (i + 23) % count, i % 16, 5 + (i % 11)];
        const offset = [0, 4, 64, 127, 128, 70_000][i % 6];
        x.vector('mulAdd', i, j, k);
        x.load(i, at(base, offset));
        x.vector('splat', i, 0, { base, index, scale: 2, offset });
        x.add(base, index);
        wanted.push(
          `vfmadd231ps ${v}${i},${v}${j},${v}${k}`,
          `vmovups ${v}${i},${v.toUpperCase()}WORD PTR [${names[base]}+0x${offset.toString(16)}]`,
          `vbroadcastss ${v}${i},DWORD PTR [${names[base]}+${names[index]}*2+0x${offset.toString(16)}]`,
          `add ${names[base]},${names[index]}`,
        );
      }
    });
    expect(got).toEqual(wanted);
  });

  test('reads the queries as their comments say', () => {
    const codes = disassemble(Object.values(QUERIES).map((hex) => Buffer.from(hex, 'hex')));
    expect(codes.map((code) => textOf(code).join('; ').replaceAll('DWORD PTR ', ''))).toEqual([
      'push rbx; mov eax,[rdi]; xor ecx,ecx; cpuid; mov [rdi],eax; mov [rdi+0x4],ebx; mov [rdi+0x8],ecx; pop rbx; ret',
      'xor ecx,ecx; xgetbv; mov [rdi],eax; ret',
    ]);
  });

  test('finds only the intended instructions in packing, thin products and depthwise convolutions', () => {
    const routines = DTYPES.flatMap((dtype) => [
      ...[16, 64].flatMap((width) => [packRoutine(dtype, width), transposingPackRoutine(dtype, width)]),
      alongRowsRoutine(dtype, 4, 8),
      dotsRoutine(dtype, 4, 2),
      dotsRoutine(dtype, 1, 8),
    ]);
    routines.push(depthwiseRoutine(6, 2), depthwiseRoutine(1, 1));
    const codes = disassemble(routines);
    expect(codes).toHaveLength(routines.length);
    expect([...new Set(codes.flat().map(({ name }) => name))].sort().join(' ')).toBe(
      'add cmova cmp je jne lea mov pop prefetcht0 prefetcht1 push ret test vaddps vandps vbroadcastf128 vbroadcastsd vbroadcastss vcvtdq2ps ' +
        'vcvtph2ps vfmadd231ps vmaskmovps vmovss vmovups vperm2f128 vpmovsxbd vpmovzxbd vpmovzxwd vpshufb vpslld vpxor vshufps ' +
        'vunpckhps vunpcklps vzeroupper',
    );
  });

  test.each([false, true])('every tile, as it reads it, multiplies rightly in an emulator (512 bits: %s)', (isWide) => {
    const [lanes, width, depth] = isWide ? [16, 64, 6] : [8, 16, 6];
    const widths = range(width / lanes, 1).flatMap((vectors) => [vectors * lanes, vectors * lanes - 1 - vectors]);
    const cases = FORMS.flatMap((form) =>
      [...range(6, 1).flatMap((rows) => widths.map((columns) => [rows, columns])), [13, 2 * width + 1]].map(
        ([rows, columns], i) => ({ form, rows, columns, adds: i % 3 === 0 }),
      ),
    );
    const run = (linkTo: (memory: Float32Array) => Linker, { form, rows, columns, adds }: (typeof cases)[0]) => {
      const [isPacked, isIndirect, table] = [form === 'columns', form === 'pointers', 200];
      // C comes last, and has a gap after each row but the last.
      const [a, b, c, pitch] = [0, 256, 256 + 3 * depth * width, columns + 1];
      const memory = new Float32Array(c + rows * pitch - 1).fill(NaN).fill(100, c);
      for (const k of range(depth)) {
        for (const row of range(rows))
          memory[a + (isPacked ? (Math.floor(row / 6) * (depth + 1) + k) * 6 + (row % 6) : row * depth + k)] = aAt(
            row,
            k,
          );
        for (const column of range(columns))
          memory[b + (Math.floor(column / width) * depth + k) * width + (column % width)] = bAt(k, column);
      }
      const { multiply } = tilesOf(linkTo(memory), isWide);
      new Uint32Array(memory.buffer).set(
        range(rows).flatMap((row) => [4 * row * depth, 0]),
        table,
      );
      multiply(
        4 * (isIndirect ? table : a),
        isPacked ? undefined : { transposed: false, pitch: isIndirect ? 8 : 4 * depth, isIndirect },
        4 * b,
        4 * depth * width,
        4 * c,
        4 * pitch,
        rows,
        columns,
        depth,
        adds,
      );
      return [...memory.subarray(c)];
    };

    const emitted = new Map<number, Uint8Array>();
    for (const each of cases) run(() => (id, emit) => (emitted.set(id, emit()), () => undefined), each);
    expect(emitted.size).toBe(3 * 6 * widths.length);
    const codes = new Map(disassemble([...emitted.values()]).map((code, i) => [[...emitted.keys()][i], code]));
    const emulated = (memory: Float32Array) =>
      linker(memory, (id) => (words) => emulate(codes.get(id)!, words as Uint32Array, memory));
    for (const each of cases) {
      const { rows, columns, adds } = each;
      const wanted = range(rows * (columns + 1) - 1).map((i) => {
        const [row, column] = [Math.floor(i / (columns + 1)), i % (columns + 1)];
        return column === columns ? 100 : productAt(row, column, depth) + (adds ? 100 : 0);
      });
      expect(run(emulated, each), JSON.stringify(each)).toEqual(wanted);
    }
  });
});

test.each([
  ['AVX-512', {}],
  ['AVX2', { features: 1 << 5 }],
  ['AVX2', { saved: 0x7 }],
  [undefined, { saved: 0x3 }],
  [undefined, { features: 0 }],
  [undefined, { leaves: 6 }],
  [undefined, { basics: 0x38000000 }],
  [undefined, { basics: 0x30001000, saved: undefined }],
])('%s is chosen on a full processor that differs by %j', (wanted, changes) => {
  const { leaves, basics, features, saved } = {
    leaves: 13,
    basics: 0x38001000,
    features: 0x10020,
    saved: 0xe7,
    ...changes,
  };
  const chosen = instructionsOf((query, leaf) => {
    // Without the system's support, xgetbv is an illegal instruction.
    if (query === 'xgetbv') return [saved ?? expect.unreachable()];
    return [leaves, leaf === 7 ? features : 0, leaf === 1 ? basics : 0];
  });
  expect(chosen).toBe(wanted);
});

// A stray access ends the test's process.
describe.runIf(INSTRUCTIONS)('between guard pages', () => {
  const [PAGE, SLOT, SCRATCH, SLACK] = [4096, 1 << 20, 3 << 20, 64];
  const load = sharedLoader(new BigInt64Array(8192));
  const runsWide = INSTRUCTIONS === 'AVX-512';

  /** Operand `i` may use the megabyte at `i * SLOT`, but for its first and last page. */
  function guardedMachine(): Machine {
    const libc = koffi.load(null);
    const base = BigInt(
      libc.func('int64_t mmap(void *, size_t, int, int, int, int64_t)')(null, 4 * SLOT, 0, 0x22, -1, 0),
    );
    const protect = libc.func('int mprotect(int64_t, size_t, int)');
    for (const i of range(4)) expect(protect(base + BigInt(i * SLOT + PAGE), SLOT - 2 * PAGE, 3)).toBe(0);
    return new Machine({ buffer: koffi.view(base, 4 * SLOT) } as WebAssembly.Memory, SCRATCH + PAGE);
  }

  function check(
    machine: Machine,
    dtype: DType,
    [rows, depth, columns]: number[],
    [flipA, flipB]: boolean[],
    multiply: (a: number, b: number, c: number) => void,
  ): void {
    for (const isAtEnd of [false, true]) {
      const place = (
        slot: number,
        type: DType,
        [lines, length]: number[],
        valueAt: (i: number, j: number) => number,
        slack: number,
      ) => {
        const values = Float32Array.from({ length: lines * length }, (_, i) =>
          valueAt(Math.floor(i / length), i % length),
        );
        const bytes = values.length * bytesPerElement(type);
        const address = isAtEnd ? (slot + 1) * SLOT - PAGE - slack - bytes : slot * SLOT + PAGE;
        machine.view('uint8', address + bytes, slack).fill(255 as never);
        (machine.view(type, address, values.length) as Float32Array).set(encodeData(type, values) as Float32Array);
        return address;
      };
      // Kernels may read a little past a tensor. Only packing and the matrix of a thin product do.
      const a = flipA
        ? place(0, 'float32', [depth, rows], (k, i) => aAt(i, k), SLACK)
        : place(0, 'float32', [rows, depth], aAt, 0);
      const b = place(
        1,
        dtype,
        flipB ? [columns, depth] : [depth, columns],
        (i, j) => (flipB ? bAt(j, i, dtype) : bAt(i, j, dtype)),
        SLACK,
      );
      const c = place(2, 'float32', [rows, columns], () => NaN, 0);
      multiply(a, b, c);
      const wrong = (machine.view('float32', c, rows * columns) as Float32Array).findIndex(
        (value, i) => value !== productAt(Math.floor(i / columns), i % columns, depth, dtype),
      );
      expect(wrong, `${dtype} ${[rows, depth, columns]} ${[flipA, flipB]}`).toBe(-1);
    }
  }

  const codeOn = (machine: Machine, isWide: boolean) =>
    machineCodeOf(machine, linker(new Uint8Array(machine.memory.buffer), load), isWide);

  test.each(runsWide ? [false, true] : [false])('tiles of every shape (512 bits: %s)', (isWide) => {
    const machine = guardedMachine();
    const multiply = blockMultiplier(machine, codeOn(machine, isWide).tiles);
    for (const i of range(280)) {
      const [rows, depth, columns] = [1 + (i % 13), 1 + (i % 19), 1 + (i % 71) + (i % 7 === 0 ? 130 : 0)];
      const [dtype, flipA, flipB] = [DTYPES[i % 5], i % 2 === 1, i % 4 > 1];
      check(machine, dtype, [rows, depth, columns], [flipA, flipB], (a, b, c) =>
        multiply(
          storedMatrix(a, flipA ? rows : depth, { size: 4 }, flipA),
          { ...storedMatrix(b, flipB ? depth : columns, { size: bytesPerElement(dtype) }, flipB), dtype },
          { rowBegin: 0, rowEnd: rows, columnBegin: 0, columnEnd: columns, depthBegin: 0, depthEnd: depth },
          c,
          4 * columns,
        ),
      );
    }
  });

  test('depthwise convolutions', () => {
    const machine = guardedMachine();
    const { depthwise } = codeOn(machine, false);
    for (const i of range(60)) {
      const [width, channels, size, stride, isAtEnd] = [
        1 + (i % 15),
        8 * (1 + (i % 4)),
        1 + (i % 3),
        1 + (i % 2),
        i % 7 < 3,
      ];
      const line = (width - 1) * stride + size;
      const [from, weights, to] = [2 * line, 2 * size, width].map((pixels, slot) => {
        const address = isAtEnd ? (slot + 1) * SLOT - PAGE - 4 * pixels * channels : slot * SLOT + PAGE;
        (machine.view('float32', address, pixels * channels) as Float32Array).set(
          range(pixels * channels).map((at) => aAt(slot, at)),
        );
        return address;
      });
      const pixelBytes = 4 * channels;
      depthwise.run(
        to,
        from,
        weights,
        width,
        { pixelBytes, pixelStep: stride * pixelBytes, lineStep: line * pixelBytes, tapStep: pixelBytes, size },
        2,
        size,
      );
      const expected = range(width * channels).map((at) =>
        range(2 * size).reduce((sum, tap) => {
          const pixel = Math.floor(tap / size) * line + Math.floor(at / channels) * stride + (tap % size);
          return sum + aAt(0, pixel * channels + (at % channels)) * aAt(1, tap * channels + (at % channels));
        }, 0),
      );
      expect([...(machine.view('float32', to, width * channels) as Float32Array)]).toEqual(expected);
    }
  });

  test.each(DTYPES)('thin products with %s', (dtype) => {
    const machine = guardedMachine();
    const { thin } = codeOn(machine, false);
    for (const i of range(80)) {
      const [rows, depth, columns, flipB] = [1 + (i % 8), 1 + ((i * 7) % 73), 1 + (i % 37), i % 16 > 7];
      const pitch = (flipB ? depth : columns) * bytesPerElement(dtype);
      check(machine, dtype, [rows, depth, columns], [false, flipB], (a, b, c) => {
        const factors = machine.view('float32', a, rows * depth) as Float32Array;
        if (dtype === 'int8') factors.set(factors.map((value) => value / INT8_FACTOR));
        thin(dtype, rows, flipB).multiply(c, 4 * columns, a, 4 * depth, b, pitch, depth, columns, machine.scratch);
      });
    }
  });

  test('the trial product tells right code from wrong', () => {
    expect(multipliesRightly((memory) => linker(memory, load), runsWide)).toBe(true);
    expect(multipliesRightly(() => () => () => undefined, runsWide)).toBe(false);
  });

  test.runIf(HAS_OBJDUMP)('AVX-512 passes it, with the packing run here and the tiles emulated', () => {
    const mixed = (memory: Float32Array) =>
      linker(memory, (id, emit) => {
        const [code] = disassemble([emit()]);
        const isWide = code.some(({ operands }) => operands[0]?.startsWith('zmm'));
        return isWide ? (words) => emulate(code, words as Uint32Array, memory) : load(id, emit);
      });
    expect(multipliesRightly(mixed, true)).toBe(true);
  });

  test.each(DTYPES)("AVX-512's wider panels of %s, which AVX2 packs", (dtype) => {
    const machine = guardedMachine();
    const { packB } = codeOn(machine, true).tiles;
    for (const [columns, transposed] of [1, 63, 64, 137].flatMap((n) => [[n, false] as const, [n, true] as const])) {
      const [depth, step] = [11, 19 * 256];
      check(machine, dtype, [2, depth, columns], [false, transposed], (_, b, c) => {
        const pitch = (transposed ? depth : columns) * bytesPerElement(dtype);
        packB(machine.scratch, step, b, { transposed, pitch, dtype }, depth, columns);
        const panels = machine.view('float32', machine.scratch, step) as Float32Array;
        const packedAt = (k: number, column: number) => panels[(column >> 6) * (step / 4) + k * 64 + (column & 63)];
        const sumAt = (i: number) =>
          range(depth).reduce((sum, k) => sum + aAt(Math.floor(i / columns), k) * packedAt(k, i % columns), 0);
        (machine.view('float32', c, 2 * columns) as Float32Array).set(range(2 * columns).map(sumAt));
      });
    }
  });
});
