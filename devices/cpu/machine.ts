// One thread's view of a CPU device: its memory, its scratch space and the WebAssembly instantiated over them.
import { bytesPerElement, viewOf, type DType, type NumericData } from '../../sdk/index.js';
import type { MachineCode } from './kernels/tiles.js';

export const PAGE_BYTES = 65536;
export const MAX_PAGES = 65536;
export const SCRATCH_BYTES = 4 << 20;

/** Where a thread's scratch space lies. The device's threads come first, then the dispatching one. Page 0 is unused. */
export function scratchOf(thread: number): number {
  return PAGE_BYTES + thread * SCRATCH_BYTES;
}

export type WasmFunction = (...args: number[]) => number;
export type WasmExports = Readonly<Record<string, WasmFunction>>;

export class Machine {
  readonly #instances = new WeakMap<WebAssembly.Module, WasmExports>();
  #buffer: ArrayBufferLike;
  /** Only on the device's own threads, and where machine code is on. It gives undefined if the system refuses. */
  loadMachineCode: (() => MachineCode | undefined) | undefined;

  /** @param scratch Address of `SCRATCH_BYTES` that only this thread uses, aligned to 64. Nothing there outlives a `run`. */
  constructor(
    readonly memory: WebAssembly.Memory,
    readonly scratch: number,
  ) {
    this.#buffer = memory.buffer;
  }

  /** The exports of a module that imports `env.memory` and `Math`. They are kept for as long as the module is. */
  instance(module: WebAssembly.Module): WasmExports {
    let exports = this.#instances.get(module);
    if (!exports) {
      exports = new WebAssembly.Instance(module, { env: { memory: this.memory }, Math }).exports as WasmExports;
      this.#instances.set(module, exports);
    }
    return exports;
  }

  /** A buffer that reaches at least to `end`. */
  bufferTo(end: number): ArrayBufferLike {
    if (end > this.#buffer.byteLength) {
      // Growing by nothing makes this thread notice at once that another has grown the memory.
      if (end > this.memory.buffer.byteLength) this.memory.grow(0);
      this.#buffer = this.memory.buffer;
    }
    return this.#buffer;
  }

  view(dtype: DType, address: number, length: number): NumericData {
    return viewOf(dtype, this.bufferTo(address + length * bytesPerElement(dtype)), address, length);
  }

  zero(address: number, bytes: number): void {
    new Uint8Array(this.bufferTo(address + bytes), address, bytes).fill(0);
  }

  copy(to: number, from: number, bytes: number): void {
    const buffer = this.bufferTo(Math.max(to, from) + bytes);
    new Uint8Array(buffer, to, bytes).set(new Uint8Array(buffer, from, bytes));
  }
}
