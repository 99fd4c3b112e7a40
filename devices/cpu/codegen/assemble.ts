// Assembles the folded text that `wat.ts` writes. A general assembler took 20 ms to load and warm, on every thread.
import { MAX_PAGES } from '../machine.js';
import { OPCODES, VECTOR_PAGE } from './opcodes.js';

export type ValueType = keyof typeof VALUE_TYPES;

/** It is exported by its name, and others call it as `$name`. Its parameters are i32, and it has no result. */
export interface FunctionText {
  readonly name: string;
  readonly parameters: number;
  readonly locals: readonly ValueType[];
  readonly text: string;
}

const VALUE_TYPES = { i32: 0x7f, f64: 0x7c, v128: 0x7b };
const HEADER = [0x00, 0x61, 0x73, 0x6d, 1, 0, 0, 0];
const Section = { TYPE: 1, IMPORT: 2, FUNCTION: 3, EXPORT: 7, CODE: 10 } as const;
const Kind = { FUNCTION: 0, MEMORY: 2 } as const;
const [SIGNATURE, SHARED_LIMITS, VECTOR_PREFIX, NO_RESULT, END] = [0x60, 0x03, 0xfd, 0x40, 0x0b];

/** What is written where each of these opens and where it closes. An `if` starts at `then`, after its condition. */
const STRUCTURES = new Map<string, readonly [number[], number[]]>([
  ['block', [[0x02, NO_RESULT], [END]]],
  ['loop', [[0x03, NO_RESULT], [END]]],
  ['if', [[], [END]]],
  ['then', [[0x04, NO_RESULT], []]],
  ['else', [[0x05], []]],
]);

/** LEB128. */
function unsigned(value: number): number[] {
  return value < 0x80 ? [value] : [(value & 0x7f) | 0x80, ...unsigned(value >>> 7)];
}

function signed(value: number): number[] {
  return value >= -0x40 && value < 0x40 ? [value & 0x7f] : [(value & 0x7f) | 0x80, ...signed(value >> 7)];
}

const sized = (bytes: number[]) => unsigned(bytes.length).concat(bytes);
const list = (items: number[][]) => unsigned(items.length).concat(...items);
const nameOf = (name: string) => sized([...Buffer.from(name)]);
const section = (id: number, items: number[][]) => [id].concat(sized(list(items)));
const repeated = (type: ValueType, count: number) => sized(new Array<number>(count).fill(VALUE_TYPES[type]));

function immediatesOf(name: string, words: string[], callees: readonly string[]): number[] {
  if (name === 'call') return unsigned(callees.indexOf(words[0].slice(1)));
  if (name === 'i32.const') return signed(Number(words[0]));
  if (name === 'v128.const') return [...new Uint8Array(Int32Array.from(words.slice(1), Number).buffer)];
  const bytes: number[] = [];
  // An access promises no alignment, and its offset comes before its lane.
  if (/\.(load|store)/.test(name)) {
    bytes.push(0, ...unsigned(words[0]?.startsWith('offset=') ? Number(words.shift()!.split('=')[1]) : 0));
  }
  for (const word of words) bytes.push(...unsigned(Number(word)));
  return bytes;
}

/** @param head An instruction with its immediates, and without its operands. */
function encode(head: string, callees: readonly string[]): readonly [opening: number[], closing: number[]] {
  const [name, ...words] = head.trim().split(' ');
  const structure = STRUCTURES.get(name);
  if (structure) return structure;
  const opcode = OPCODES.get(name);
  if (opcode === undefined) throw new Error(`The instruction ${name} is not in the table of opcodes.`);
  const bytes = opcode < VECTOR_PAGE ? [opcode] : [VECTOR_PREFIX, ...unsigned(opcode - VECTOR_PAGE)];
  return [[], bytes.concat(immediatesOf(name, words, callees))];
}

function bodyOf({ locals, text }: FunctionText, callees: readonly string[]): number[] {
  const bytes = list(locals.map((type) => [1, VALUE_TYPES[type]]));
  const encoded = new Map<string, ReturnType<typeof encode>>();
  const open: number[][] = [];
  for (const token of text.match(/\([^()]*|\)/g) ?? []) {
    let now: number[];
    if (token === ')') now = open.pop()!;
    else {
      let parts = encoded.get(token);
      if (!parts) encoded.set(token, (parts = encode(token.slice(1), callees)));
      now = parts[0];
      open.push(parts[1]);
    }
    for (let i = 0; i < now.length; i++) bytes.push(now[i]);
  }
  bytes.push(END);
  return sized(bytes);
}

/** A module that imports `env.memory`, and each function of `Math` that is called as `$Math.name/arity`. */
export function assemble(functions: readonly FunctionText[]): Uint8Array {
  const mathImports = [...new Set(functions.flatMap(({ text }) => text.match(/Math\.\w+\/\d/g) ?? []))];
  const callees = [...mathImports, ...functions.map(({ name }) => name)];
  // Each function has a type of its own, with the same index.
  const types = [
    ...mathImports.map((id) => [SIGNATURE, ...repeated('f64', Number(id.at(-1))), ...repeated('f64', 1)]),
    ...functions.map(({ parameters }) => [SIGNATURE, ...repeated('i32', parameters), 0]),
  ];
  const imports = [
    [...nameOf('env'), ...nameOf('memory'), Kind.MEMORY, SHARED_LIMITS, 1, ...unsigned(MAX_PAGES)],
    ...mathImports.map((id, index) => [...nameOf('Math'), ...nameOf(id.split(/[./]/)[1]), Kind.FUNCTION, index]),
  ];
  const indices = functions.map((_, place) => unsigned(mathImports.length + place));
  const exports = functions.map(({ name }, place) => [...nameOf(name), Kind.FUNCTION, ...indices[place]]);
  const bodies = functions.map((each) => bodyOf(each, callees));
  return Uint8Array.from(
    HEADER.concat(
      section(Section.TYPE, types),
      section(Section.IMPORT, imports),
      section(Section.FUNCTION, indices),
      section(Section.EXPORT, exports),
      section(Section.CODE, bodies),
    ),
  );
}
