// Prints planned dispatches as CUDA C++. A kernel is a struct of its buffers and uniforms, and takes that by value.
import { createHash } from 'node:crypto';
import { bytesOfType, calledFunctions, SHARED_FUNCTIONS, type Dispatch } from '../../kit/index.js';
import { FUNCTIONS, PRELUDE } from './library.js';

export interface KernelSource {
  /** The same for kernels with the same source. */
  readonly name: string;
  readonly text: string;
}

/** @param members Among them `run(group, lane)`. */
export function kernelOf(members: string, groupSize: number): KernelSource {
  const hash = createHash('sha256').update(`${groupSize} ${members}`).digest('hex').slice(0, 24);
  const text = `namespace ty {\nstruct K${hash} {\n${members}\n};\n}
extern "C" __global__ void __launch_bounds__(${groupSize}) k${hash}(const ty::K${hash} self) { self.run(blockIdx.x, threadIdx.x); }`;
  return { name: `k${hash}`, text };
}

/** `(name: type, ...) -> type { statements }`, in the order that C++ wants. */
function printFunction(name: string, text: string, qualifier = ''): string {
  const [, parameters, returns, body] = /^\((.*?)\) -> (\S+) (\{.*)$/s.exec(text)!;
  return `FN ${returns} ${name}(${parameters.replace(/(\w+): ([^,]+)/g, '$2 $1')})${qualifier} ${body}`;
}

const LIBRARY = {
  ...FUNCTIONS,
  ...Object.fromEntries(Object.entries(SHARED_FUNCTIONS).map(([name, text]) => [name, printFunction(name, text)])),
};

export function printKernel({ buffers, uniforms, shared, functions, body, groupSize }: Dispatch): KernelSource {
  const members = [
    ...buffers.map(({ type, access }, i) => `${access === 'read' ? 'const ' : ''}${type}* b${i};`),
    `struct alignas(8) { ${uniforms.map(({ type }, i) => `${type} p${i};`).join(' ')} } P;`,
    ...functions.map((text, i) => printFunction(`f${i}`, text, ' const')),
    'FN void run(const u32 group, const u32 lane) const {',
    ...shared.map(({ type, length }, i) => `__shared__ ${type} w${i}[${length}];`),
    `${body}\n}`,
  ];
  return kernelOf(members.join('\n'), groupSize);
}

export function printProgram(kernels: readonly KernelSource[]): string {
  const text = kernels.map((kernel) => kernel.text).join('\n');
  const functions = calledFunctions(text, LIBRARY).map((name) => LIBRARY[name]);
  return `${PRELUDE}\nnamespace ty {\n${functions.join('\n')}\n}\n${text}\n`;
}

const WRITERS: Readonly<Record<string, (view: DataView, at: number, value: number | bigint) => void>> = {
  f32: (view, at, value) => view.setFloat32(at, Number(value), true),
  f64: (view, at, value) => view.setFloat64(at, Number(value), true),
  i32: (view, at, value) => view.setInt32(at, Number(value), true),
  u32: (view, at, value) => view.setUint32(at, Number(value), true),
  i64: (view, at, value) => view.setBigInt64(at, BigInt(value), true),
  u8: (view, at, value) => view.setUint8(at, Number(value)),
};

/** The bytes of the kernel's struct, with the addresses at its start left to fill in. */
export function argumentOf({ buffers, uniforms }: Dispatch): Uint32Array {
  const view = new DataView(new ArrayBuffer(8 * (buffers.length + uniforms.length)));
  let at = 8 * buffers.length;
  for (const { type, value } of uniforms) {
    const bytes = bytesOfType(type);
    at = Math.ceil(at / bytes) * bytes;
    WRITERS[type](view, at, value);
    at += bytes;
  }
  return new Uint32Array(view.buffer, 0, Math.ceil(at / 4));
}
