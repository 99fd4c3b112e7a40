// The generated kernels that a device has loaded, and their launching.
import type { Compiler } from './compiler.js';
import type { Driver } from './driver.js';
import { resultOf, setAddress, withKoffi } from './native.js';
import { printProgram, type KernelSource } from './print.js';

/** The most that a kernel's parameters can take, and the list that points at them. */
const BLOCK_BYTES = (32 << 10) + 16;

export class Kernels {
  readonly #cu: Driver;
  readonly #compiler: Compiler;
  readonly #modules: number[] = [];
  readonly #functions = new Map<string, number>();
  /** The driver copies a kernel's argument during the call, so one block serves every launch. */
  readonly #block: unknown = withKoffi((koffi): unknown => koffi.alloc('uint8', BLOCK_BYTES));
  readonly #list = Number(withKoffi((koffi) => koffi.address(this.#block)));
  /** Where the next launch takes its argument from. */
  readonly argument: Uint32Array;

  constructor(cu: Driver, compiler: Compiler) {
    this.#cu = cu;
    this.#compiler = compiler;
    const words = new Uint32Array(withKoffi((koffi) => koffi.view(this.#block, BLOCK_BYTES)));
    setAddress(words, 0, this.#list + 16);
    this.argument = words.subarray(4);
  }

  get size(): number {
    return this.#functions.size;
  }

  /** Those that are new are compiled as one program, which takes a fraction of the time of each by itself. */
  load(sources: readonly KernelSource[]): void {
    if (sources.every(({ name }) => this.#functions.has(name))) return;
    const missing = new Map(sources.filter(({ name }) => !this.#functions.has(name)).map((each) => [each.name, each]));
    const module = resultOf(this.#cu.cuModuleLoadData, this.#compiler.compile(printProgram([...missing.values()])));
    this.#modules.push(module);
    for (const name of missing.keys()) this.#functions.set(name, resultOf(this.#cu.cuModuleGetFunction, module, name));
  }

  launch({ name }: KernelSource, groups: number, groupSize: number, stream: number): void {
    this.#cu.cuLaunchKernel(this.#functions.get(name), groups, 1, 1, groupSize, 1, 1, 0, stream, this.#list, 0);
  }

  /** Nothing that is queued or captured may use them any more. */
  unload(): void {
    this.#functions.clear();
    for (const module of this.#modules.splice(0)) this.#cu.raw.cuModuleUnload(module);
  }

  close(): void {
    this.unload();
    withKoffi((koffi) => koffi.free(this.#block));
  }
}
