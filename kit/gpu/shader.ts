// Builds one dispatch: its statements, the buffers that it binds, and its sizes as uniforms, so that shapes share code.
import type { DType } from '../../sdk/index.js';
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

  constructor(plan: Plan) {
    this.plan = plan;
  }

  typeOf(dtype: DType): string {
    return this.plan.typeOf(dtype);
  }

  /** The name of an array over `value`. */
  read(value: Value, type = this.typeOf(value.dtype)): string {
    return this.#bind(value, type, 'read');
  }

  write(value: Value, type = this.typeOf(value.dtype)): string {
    return this.#bind(value, type, 'write');
  }

  /** An array of `u32` for the atomic functions. */
  atomic(value: Value): string {
    return this.#bind(value, 'u32', 'atomic');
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

  #bind({ slot }: Value, type: string, access: Access): string {
    const known = this.#buffers.findIndex((each) => each.slot === slot && each.type === type && each.access === access);
    return `b${known >= 0 ? known : this.#buffers.push({ slot, type, access }) - 1}`;
  }

  #uniform(type: string, value: number | bigint): string {
    return `P.p${this.#uniforms.push({ type, value }) - 1}`;
  }
}
