// Machine code on one of a device's threads. Nothing is loaded or emitted until a product needs it.
import { uninterrupted } from '../../worker/index.js';
import type { MachineCode } from '../kernels/tiles.js';
import type { Machine } from '../machine.js';
import { createParameters } from './assembler.js';
import type { Linker, Routine } from './linker.js';
import { machineCodeOf, tilesOf } from './products.js';
import type { MachineCodeSetting } from './setting.js';
import { findInstructions, loadSystem, type NativeFunction } from './system.js';

const Verdict = { UNKNOWN: 0, NONE: 1, AVX2: 2, AVX512: 3 };

/** @param memory A view from the first byte of the memory, which stays where it is as it grows. */
export function linker(memory: ArrayBufferView, load: (id: number, emit: () => Uint8Array) => NativeFunction): Linker {
  const words = createParameters();
  const routines = new Map<number, Routine>();
  return (id, emit) => {
    let routine = routines.get(id);
    if (routine) return routine;
    const call = load(id, emit);
    routine = (...parameters) => {
      for (let i = 0; i < parameters.length; i++) words[2 * i] = parameters[i];
      call(words, memory);
    };
    routines.set(id, routine);
    return routine;
  };
}

/** If two threads emit a routine at once, the first to finish gives it to both. */
export function sharedLoader(routines: BigInt64Array): (id: number, emit: () => Uint8Array) => NativeFunction {
  return (id, emit) =>
    uninterrupted(() => {
      const system = loadSystem();
      if (Atomics.load(routines, id) === 0n) {
        const code = emit();
        const address = system.install(code);
        if (Atomics.compareExchange(routines, id, 0n, address) !== 0n) system.remove(address, code);
      }
      return system.functionAt(Atomics.load(routines, id));
    });
}

/** Tries whole and ragged tiles on small whole numbers, whose product is exact. */
export function multipliesRightly(linkTo: (memory: Float32Array) => Linker, isWide: boolean): boolean {
  const [rows, depth, columns] = [6, 5, 83];
  const [a, b, c, panels] = [0, 64, 512, 1024];
  const memory = new Float32Array(4096).map((_, i) => (i < c ? (i % 13) - 6 : 0));
  const tiles = tilesOf(linkTo(memory), isWide);
  const panelStep = depth * tiles.panelBytes;
  tiles.packB(4 * panels, panelStep, 4 * b, { transposed: false, pitch: 4 * columns }, depth, columns);
  for (const adds of [false, true])
    tiles.multiply(
      4 * a,
      { transposed: false, pitch: 4 * depth },
      4 * panels,
      panelStep,
      4 * c,
      4 * columns,
      rows,
      columns,
      depth,
      adds,
    );
  return memory.subarray(c, c + rows * columns).every((value, i) => {
    const [row, column] = [Math.floor(i / columns), i % columns];
    for (let k = 0; k < depth; k++) value -= 2 * memory[a + row * depth + k] * memory[b + k * columns + column];
    return value === 0;
  });
}

function judge({ allowsWide, routines }: MachineCodeSetting): number {
  try {
    if (uninterrupted(findInstructions) === 'AVX2' || !allowsWide) return Verdict.AVX2;
    return multipliesRightly((memory) => linker(memory, sharedLoader(routines)), true) ? Verdict.AVX512 : Verdict.AVX2;
  } catch {
    return Verdict.NONE;
  }
}

export function machineCodeLoader(machine: Machine, setting: MachineCodeSetting): () => MachineCode | undefined {
  const { verdict, routines } = setting;
  let code: MachineCode | undefined;
  return () => {
    if (code) return code;
    if (Atomics.load(verdict, 0) === Verdict.UNKNOWN)
      Atomics.compareExchange(verdict, 0, Verdict.UNKNOWN, judge(setting));
    if (verdict[0] === Verdict.NONE) return undefined;
    const link = linker(new Uint8Array(machine.memory.buffer, 0, 1), sharedLoader(routines));
    return (code = machineCodeOf(machine, link, verdict[0] === Verdict.AVX512));
  };
}
