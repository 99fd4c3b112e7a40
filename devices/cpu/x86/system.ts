// Asks the system for executable memory, and the processor for its instructions. No page is ever writable and executable at once.
import { createRequire } from 'node:module';
import type * as Koffi from 'koffi';
import { loadPeer, StatusError } from '../../../sdk/index.js';

export type NativeFunction = (first: ArrayBufferView, second: ArrayBufferView) => void;

export interface System {
  /** Copies code to pages of its own, and returns their address. */
  install(code: Uint8Array): bigint;
  remove(address: bigint, code: Uint8Array): void;
  functionAt(address: bigint): NativeFunction;
}

export const INSTRUCTION_SETS = ['AVX2', 'AVX-512'] as const;
export type InstructionSet = (typeof INSTRUCTION_SETS)[number];

const [READ, WRITE, EXECUTE] = [1, 2, 4];
const PRIVATE_ANONYMOUS = 0x22;

/** Each reads its inputs from the words at its first argument, and writes its results there. */
export const QUERIES = {
  // push rbx; mov eax, [rdi]; xor ecx, ecx; cpuid; mov [rdi], eax; mov [rdi+4], ebx; mov [rdi+8], ecx; pop rbx; ret
  cpuid: '538b0731c90fa28907895f04894f085bc3',
  // xor ecx, ecx; xgetbv; mov [rdi], eax; ret
  xgetbv: '31c90f01d08907c3',
};

let system: System | undefined;

/** On a device's thread, call this and its members `uninterrupted`. */
export function loadSystem(): System {
  if (system) return system;
  const koffi = loadPeer('Machine code', 'koffi', () => createRequire(import.meta.url)('koffi') as typeof Koffi);
  const libc = koffi.load(null);
  const map = libc.func('int64_t mmap(void *, size_t, int, int, int, int64_t)');
  const copy = libc.func('void memcpy(int64_t, void *, size_t)');
  const protect = libc.func('int mprotect(int64_t, size_t, int)');
  const unmap = libc.func('int munmap(int64_t, size_t)');
  const prototype = koffi.proto('void', ['void *', 'void *']);
  return (system = {
    install(code) {
      const address = BigInt(map(null, code.length, READ | WRITE, PRIVATE_ANONYMOUS, -1, 0) as number);
      if (address === -1n) throw new StatusError('RESOURCE_EXHAUSTED', 'The system gave no memory for machine code.');
      copy(address, code, code.length);
      if (protect(address, code.length, READ | EXECUTE) === 0) return address;
      unmap(address, code.length);
      throw new StatusError('PERMISSION_DENIED', 'The system refuses to make memory executable.');
    },
    remove: (address, code) => void unmap(address, code.length),
    functionAt: (address) => koffi.decode(address, prototype) as NativeFunction,
  });
}

/** The widest that the processor has, and whose registers the system saves. */
export function instructionsOf(
  ask: (query: keyof typeof QUERIES, input: number) => ArrayLike<number>,
): InstructionSet | undefined {
  const has = (word: number, ...bits: number[]) => bits.every((bit) => (word >>> bit) & 1);
  // FMA, xgetbv, AVX and F16C.
  if (ask('cpuid', 0)[0] < 7 || !has(ask('cpuid', 1)[2], 12, 27, 28, 29)) return undefined;
  const [features, saved] = [ask('cpuid', 7)[1], ask('xgetbv', 0)[0]];
  if (!has(features, 5) || !has(saved, 1, 2)) return undefined;
  return has(features, 16) && has(saved, 5, 6, 7) ? 'AVX-512' : 'AVX2';
}

/** Throws the reason if machine code cannot run. */
export function findInstructions(): InstructionSet {
  const system = loadSystem();
  const found = instructionsOf((query, input) => {
    const [code, words] = [Buffer.from(QUERIES[query], 'hex'), Uint32Array.of(input, 0, 0)];
    const address = system.install(code);
    system.functionAt(address)(words, words);
    system.remove(address, code);
    return words;
  });
  if (!found) throw new StatusError('UNIMPLEMENTED', 'Machine code needs a processor with AVX2, FMA and F16C.');
  return found;
}
