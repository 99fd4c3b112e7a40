// Each function and constant that the device binds is as NVIDIA's headers declare it. g++ does the comparing.
import { spawnSync } from 'node:child_process';
import { describe, expect, test } from 'vitest';
import { C, CUBLAS, CUDNN, DRIVER, NVRTC } from './library.js';
import { includeFolders, TOOLKIT } from './toolkit.js';

if (!TOOLKIT) console.warn("The tests against NVIDIA's headers and NVRTC are skipped. Set TENSORYARD_CUDA_TOOLKIT.");

/** For each of koffi's types, the C types `T` that it can stand for. */
const RULES: Record<string, string> = {
  int: 'same<T, int> || (__is_enum(T) && sizeof(T) == 4)',
  uint: 'same<T, unsigned>',
  int64: 'same<T, long long>',
  uint64: 'same<T, unsigned long long> || isPointer<T>',
  size_t: 'same<T, size_t>',
  'void*': 'isPointer<T>',
  str: 'same<T, const char *>',
  'const char**': 'same<T, const char *const *>',
};

const PREAMBLE = `
  template <class T, class U> constexpr bool same = __is_same(T, U);
  template <class T> constexpr bool isPointer = false;
  template <class T> constexpr bool isPointer<T *> = true;
  ${Object.values(RULES)
    .map((rule, i) => `struct Rule${i} { template <class T> static constexpr bool accepts = ${rule}; };`)
    .join('\n')}
  template <class... Rules> struct Bound {
    template <class Status, class... Types> static constexpr bool is(Status (*)(Types...)) {
      if constexpr (sizeof...(Types) != sizeof...(Rules)) return false;
      else return Rule0::accepts<Status> && (Rules::template accepts<Types> && ...);
    }
  };`;

function gpp(headers: readonly string[], options: string[], text = '') {
  const input = [...headers.map((header) => `#include <${header}>`), text].join('\n');
  const folders = includeFolders().map((folder) => `-I${folder}`);
  const result = spawnSync('g++', ['-w', ...folders, ...options, '-'], { input, encoding: 'utf8', maxBuffer: 1 << 26 });
  if (result.error) throw result.error;
  return result;
}

/** The names whose conditions do not hold, and any other error. */
function faultsOf(headers: readonly string[], preamble: string, conditions: [string, string][]): string[] {
  const text = [preamble, ...conditions.map(([name, holds]) => `static_assert(${holds}, "<${name}>");`)].join('\n');
  const { status, stderr } = gpp(headers, ['-std=c++17', '-fsyntax-only', '-x', 'c++'], text);
  const faults = [...stderr.matchAll(/error: .*/g)].map(([line]) => /<(\w+)>$/.exec(line)?.[1] ?? line);
  expect(status === 0, stderr).toBe(faults.length === 0);
  return faults;
}

/**
 * Prototypes are taken from the header as C reads it. That leaves out the overloads for C++, and the names that are
 * macros: under those the library exports older functions, with other parameters.
 */
function wrongFunctions(header: string, table: Record<string, string>): string[] {
  const declarations = gpp([header], ['-E', '-P', '-x', 'c']).stdout;
  const conditions = Object.entries(table).map(([name, types]): [string, string] => {
    const [, status, parameters] = new RegExp(`\\b(\\w+)\\s+${name}\\s*(\\([^)]*\\))\\s*;`).exec(declarations) ?? [];
    const rules = types.split(', ').map((type) => `Rule${Object.keys(RULES).indexOf(type)}`);
    return [name, status ? `Bound<${rules}>::is((${status} (*)${parameters})nullptr)` : 'false'];
  });
  return faultsOf([header], PREAMBLE, conditions);
}

function wrongConstants(headers: readonly string[], table: Record<string, number>): string[] {
  const conditions = Object.entries(table).map(([name, value]): [string, string] => [name, `${name} == ${value}`]);
  return faultsOf(headers, '', conditions);
}

describe.skipIf(!TOOLKIT)("NVIDIA's headers", () => {
  const TABLES = { 'cuda.h': DRIVER, 'nvrtc.h': NVRTC, 'cublas_v2.h': CUBLAS, 'cudnn.h': CUDNN };

  test.each(Object.entries(TABLES))('agree with the functions bound from %s', (header, table) => {
    expect(wrongFunctions(header, table)).toEqual([]);
  });

  test('agree with the constants', () => {
    expect(wrongConstants(Object.keys(TABLES), C)).toEqual([]);
  });

  test('would show a wrong width, count, version or value', () => {
    const wrong = { cuMemAlloc_v2: 'void*, uint', cuEventRecord: 'uint64', cuMemFree: 'uint64' };
    expect(wrongFunctions('cuda.h', wrong)).toEqual(Object.keys(wrong));
    expect(wrongConstants(['cuda.h'], { CUDA_ERROR_NOT_READY: 601 })).toEqual(['CUDA_ERROR_NOT_READY']);
  });
});
