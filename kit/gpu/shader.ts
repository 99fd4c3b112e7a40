// Builds one dispatch: its statements, the buffers that it binds, and its sizes as uniforms, so that shapes share code.
import { bytesPerElement, isNarrow, type DType } from '../../sdk/index.js';
import type { Access, Dispatch, Plan, Value } from './plan.js';

/** What every adapter allows, and a multiple of every GPU's SIMD width. */
export const GROUP_SIZE = 128;

export const ceilDiv = (a: number, b: number): number => Math.ceil(a / b);
export const powerOfTwoFrom = (n: number): number => 2 ** Math.ceil(Math.log2(Math.max(n, 1)));
export const lines = (count: number, line: (index: number) => string): string =>
  Array.from({ length: count }, (_, index) => line(index)).join('\n');

/** Of a type such as `u8` or `vec2<f32>`. */
export function bytesOfType(type: string): number {
  const [, count = '1', bits] = /^(?:vec(\d)<)?[fiu](\d+)/.exec(type)!;
  return (Number(count) * Number(bits)) / 8;
}

/** The threads of a workgroup that work on one item. */
export interface LaneGroup {
  /** A power of two. */
  readonly size: number;
  /** Whether its members are neighbouring threads, rather than the same member of neighbouring lane groups. */
  readonly isAdjacent: boolean;
  readonly groupSize: number;
}

export class Shader {
  readonly plan: Plan;
  readonly #buffers: Dispatch['buffers'][number][] = [];
  readonly #uniforms: Dispatch['uniforms'][number][] = [];
  readonly #shared: Dispatch['shared'][number][] = [];
  readonly #functions: string[] = [];
  /** The functions that reach narrow elements, by their text. */
  readonly #accessors = new Map<string, string>();

  constructor(plan: Plan) {
    this.plan = plan;
  }

  typeOf(dtype: DType): string {
    return this.plan.typeOf(dtype);
  }

  /** The name of an array over `value`. Narrow elements are reached by `load` and `store` instead. */
  read(value: Value, type = this.typeOf(value.dtype)): string {
    // WebGPU refuses a second binding of a buffer that is written.
    return this.#bind(value, type, this.#isOverwritten(value) ? 'write' : 'read');
  }

  write(value: Value, type = this.typeOf(value.dtype)): string {
    return this.#bind(value, type, 'write');
  }

  /** An array of `u32` for the atomic functions. */
  atomic(value: Value): string {
    return this.#bind(value, 'u32', 'atomic');
  }

  /** Element `index` of `value`, of any dtype. */
  load(value: Value, index: string, type = this.typeOf(value.dtype)): string {
    if (!isNarrow(value.dtype)) return `${this.read(value, type)}[${index}]`;
    const { types, wordsOnly } = this.plan.target;
    if (!wordsOnly) return `u32(${this.read(value, types[value.dtype])}[${index}])`;
    const { word, shift, mask } = placeInWord(value.dtype);
    const read = this.#isOverwritten(value)
      ? `atomicLoad(&${this.atomic(value)}[${word}])`
      : `${this.read(value)}[${word}]`;
    return `${this.#accessor(`(at: u32) -> u32 { return (${read} >> ${shift}) & ${mask}; }`)}(${index})`;
  }

  /** A statement that sets element `index` of `value`, of any dtype. */
  store(value: Value, index: string, x: string, type = this.typeOf(value.dtype)): string {
    if (!isNarrow(value.dtype)) return `${this.write(value, type)}[${index}] = ${x};`;
    const { types, wordsOnly } = this.plan.target;
    const element = types[value.dtype]!;
    if (!wordsOnly) return `${this.write(value, element)}[${index}] = ${element}(${x});`;
    // Other threads are writing the rest of the word, so this one flips just the bits of its own that differ.
    const { word, shift, mask } = placeInWord(value.dtype);
    const shared = `&${this.atomic(value)}[${word}]`;
    const flips = `(((atomicLoad(${shared}) >> ${shift}) ^ bits) & ${mask}) << ${shift}`;
    return `${this.#accessor(`(at: u32, bits: u32) -> u32 { return atomicXor(${shared}, ${flips}); }`)}(${index}, ${x});`;
  }

  /** Elements `4 * index` to `4 * index + 3` of `value`, as a vector. */
  loadFour(value: Value, index: string, type = this.typeOf(value.dtype)): string {
    if (!isNarrow(value.dtype)) return `${this.read(value, `vec4<${type}>`)}[${index}]`;
    const [words, elements] =
      bytesPerElement(value.dtype) === 2
        ? ['vec2<u32>', 'all.x & 0xffffu, all.x >> 16u, all.y & 0xffffu, all.y >> 16u']
        : ['u32', 'all & 0xffu, (all >> 8u) & 0xffu, (all >> 16u) & 0xffu, all >> 24u'];
    const body = `let all = ${this.read(value, words)}[at]; return vec4<u32>(${elements});`;
    return `${this.#accessor(`(at: u32) -> vec4<u32> { ${body} }`)}(${index})`;
  }

  /** A statement that sets the elements that `loadFour` reads. Narrow ones fill whole words, and so need no atomics. */
  storeFour(value: Value, index: string, four: string, type = this.typeOf(value.dtype)): string {
    if (!isNarrow(value.dtype)) return `${this.write(value, `vec4<${type}>`)}[${index}] = ${four};`;
    const [words, joined] =
      bytesPerElement(value.dtype) === 2
        ? ['vec2<u32>', 'four.x | (four.y << 16u), four.z | (four.w << 16u)']
        : ['u32', 'four.x | (four.y << 8u) | (four.z << 16u) | (four.w << 24u)'];
    return `{ let four = ${four}; ${this.write(value, words)}[${index}] = ${words}(${joined}); }`;
  }

  /** A uniform. Index arithmetic wraps, so a negative stride is a u32 too. */
  u32(value: number): string {
    return this.#uniform('u32', value >>> 0);
  }

  i32(value: number): string {
    return this.#uniform('i32', value);
  }

  /** A uniform of the type that holds `dtype`. */
  constant(dtype: DType, value: number | bigint): string {
    return this.#uniform(this.typeOf(dtype), value);
  }

  /** Declares a function, and gives its name. */
  define(signatureAndBody: string): string {
    return `f${this.#functions.push(signatureAndBody) - 1}`;
  }

  /** Declares an array in workgroup memory, and gives its name. */
  share(type: string, length: number): string {
    return `w${this.#shared.push({ type, length }) - 1}`;
  }

  /**
   * Runs `body` for each `i` below `count`.
   * @param cost Roughly the operations for one `i`.
   */
  forEach(count: number, body: string, cost = 1): void {
    const guarded = `let i = group * ${GROUP_SIZE}u + lane;\nif (i >= ${this.u32(count)}) { return; }\n${body}`;
    this.forGroups(ceilDiv(count, GROUP_SIZE), GROUP_SIZE, guarded, count * cost);
  }

  /**
   * Runs `body` for each `member` of a lane group for each `i` below `count`. Spare groups must reach every barrier
   * too, so they repeat the last item, with `isNeeded` false.
   */
  forLaneGroups(count: number, { size, isAdjacent, groupSize }: LaneGroup, body: string, cost: number): void {
    if (size === 1) return this.forEach(count, `let member = 0u;\nlet isNeeded = true;\n${body}`, cost);
    const items = groupSize / size;
    const [item, member] = isAdjacent ? [`/ ${size}u`, `% ${size}u`] : [`% ${items}u`, `/ ${items}u`];
    const place = `let item = group * ${items}u + lane ${item};
    let member = lane ${member};
    let i = min(item, ${this.u32(count - 1)});
    let isNeeded = i == item;`;
    this.forGroups(ceilDiv(count, items), groupSize, `${place}\n${body}`, count * size * cost);
  }

  /** Runs `body` for each `lane` below `groupSize` of each `group` below `groups`. */
  forGroups(groups: number, groupSize: number, body: string, work: number): void {
    if (groups === 0) return;
    this.plan.dispatches.push({
      buffers: this.#buffers,
      uniforms: this.#uniforms,
      shared: this.#shared,
      functions: this.#functions,
      body,
      groups,
      groupSize,
      work,
    });
  }

  #isOverwritten({ slot }: Value): boolean {
    return this.plan.overwrites.includes(slot);
  }

  #accessor(text: string): string {
    if (!this.#accessors.has(text)) this.#accessors.set(text, this.define(text));
    return this.#accessors.get(text)!;
  }

  #bind({ slot }: Value, type: string, access: Access): string {
    const known = this.#buffers.findIndex((each) => each.slot === slot && each.type === type && each.access === access);
    return `b${known >= 0 ? known : this.#buffers.push({ slot, type, access }) - 1}`;
  }

  #uniform(type: string, value: number | bigint): string {
    return `P.p${this.#uniforms.push({ type, value }) - 1}`;
  }
}

/** Where narrow element `at` lies among words of 32 bits. */
function placeInWord(dtype: DType): { word: string; shift: string; mask: string } {
  const bits = 8 * bytesPerElement(dtype);
  return { word: `at / ${32 / bits}u`, shift: `(at % ${32 / bits}u * ${bits}u)`, mask: `${2 ** bits - 1}u` };
}
