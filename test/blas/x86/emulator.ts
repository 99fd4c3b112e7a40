// Disassembles routines with objdump, and interprets its text. So it shares no knowledge of encodings with the emitter.
import { execFileSync } from 'node:child_process';
import { join } from 'node:path';
import { writeFileSync } from 'node:fs';
import { project } from '../../support/processes.js';

export interface Instruction {
  readonly address: number;
  readonly name: string;
  readonly operands: readonly string[];
}

/** The instructions of each routine. */
export function disassemble(routines: readonly Uint8Array[]): Instruction[][] {
  const file = join(project(), 'code.bin');
  writeFileSync(file, Buffer.concat(routines));
  const flags = ['-D', '-b', 'binary', '-m', 'i386:x86-64', '-M', 'intel', '--no-show-raw-insn', file];
  const text = execFileSync('objdump', flags, { encoding: 'utf8', maxBuffer: 1 << 26 });
  const results: Instruction[][] = [[]];
  for (const [, address, name, operands] of text.matchAll(/^ *([0-9a-f]+):\t(?:rex )?(\S+) *(.*)$/gm)) {
    results.at(-1)!.push({ address: parseInt(address, 16), name, operands: operands ? operands.split(',') : [] });
    if (name === 'ret') results.push([]);
  }
  return results.slice(0, -1);
}

const [PARAMETERS, MEMORY] = [2 ** 40, 2 ** 41];
const SAVED = { rbx: -1, rbp: -2, r12: -3, r13: -4, r14: -5, r15: -6 };

/** Runs a tile's routine. It throws at an access outside `memory`, or if the routine breaks the calling convention. */
export function emulate(code: readonly Instruction[], parameters: Uint32Array, memory: Float32Array): void {
  const general: Record<string, number> = { ...SAVED, rdi: PARAMETERS, rsi: MEMORY };
  const vectors = Array.from({ length: 32 }, () => new Float32Array(16).fill(NaN));
  const words = new Float32Array(parameters.buffer);
  const stack: number[] = [];
  let [isZero, k1] = [false, 0];

  const term = (text: string) =>
    text.split('*').reduce((product, factor) => product * (general[factor] ?? Number(factor)), 1);
  const addressOf = (operand: string) =>
    [.../\[(.*)\]/.exec(operand)![1].matchAll(/(-?)([^+-]+)/g)].reduce(
      (sum, [, minus, text]) => sum + (minus ? -1 : 1) * term(text),
      0,
    );
  const valueOf = (operand: string) => {
    if (operand.includes('[')) {
      const [{ buffer }, first] = placeOf(operand);
      return Number(new DataView(buffer).getBigUint64(4 * first, true));
    }
    return general[operand] ?? Number(BigInt.asIntN(64, BigInt(operand)));
  };
  /** The array that holds an operand's lanes, and the index of its first. */
  const placeOf = (operand: string): [Float32Array, number] => {
    if (!operand.includes('[')) return [vectors[parseInt(operand.slice(3))], 0];
    const address = addressOf(operand);
    return address < MEMORY ? [words, (address - PARAMETERS) / 4] : [memory, (address - MEMORY) / 4];
  };
  const reader = (operand: string) => {
    const [array, first] = placeOf(operand);
    return (lane: number) => {
      if (array[first + lane] === undefined) throw new Error(`${operand} is outside the memory.`);
      return array[first + lane];
    };
  };
  const write = (
    operand: string,
    value: (lane: number) => number,
    isOn = (lane: number) => !operand.includes('{k1}') || ((k1 >> lane) & 1) === 1,
    zeroes = operand.includes('{z}'),
  ) => {
    const [array, first] = placeOf(operand);
    for (let lane = 0; lane < (/^z/i.test(operand) ? 16 : 8); lane++) {
      if (!isOn(lane) && !zeroes) continue;
      if (array[first + lane] === undefined) throw new Error(`${operand} is outside the memory.`);
      array[first + lane] = isOn(lane) ? value(lane) : 0;
    }
  };

  for (let next = 0; ;) {
    const { name, operands } = code[next++];
    const [to, from, other] = operands;
    const [a, b, c] = name.startsWith('v') ? operands.map(reader) : [];
    if (name === 'ret') break;
    else if (name === 'push') stack.push(general[to]);
    else if (name === 'pop') general[to] = stack.pop()!;
    else if (name === 'mov') general[to] = valueOf(from);
    else if (name === 'lea') general[to] = addressOf(from);
    else if (name === 'add') isZero = (general[to] += valueOf(from)) === 0;
    else if (name === 'test' && to === from) isZero = general[to] === 0;
    else if (name === 'je' || name === 'jne') {
      if (isZero === (name === 'je')) next = code.findIndex(({ address }) => address === Number(to));
    } else if (name === 'kmovw' && to === 'k1') k1 = valueOf(from) & 0xffff;
    else if (name === 'vmovups') write(to, b);
    else if (name === 'vbroadcastss') write(to, () => b(0));
    else if (/^vpxord?$/.test(name) && from === other) write(to, () => 0);
    else if (name === 'vaddps') write(to, (lane) => b(lane) + c(lane));
    else if (name === 'vfmadd231ps') write(to, (lane) => a(lane) + b(lane) * c(lane));
    // A mask's lanes are all ones, which is a NaN, or zero.
    else if (name === 'vmaskmovps') write(to, c, (lane) => b(lane) !== 0, !to.includes('['));
    else if (!/^(prefetcht[01]|vzeroupper)$/.test(name)) throw new Error(`${name} ${operands.join()} is not emulated.`);
  }
  if (stack.length > 0 || Object.entries(SAVED).some(([name, value]) => general[name] !== value))
    throw new Error("The caller's registers were not restored.");
}
