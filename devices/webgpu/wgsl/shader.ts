// Builds one dispatch: its WGSL, the buffers that it binds, and its sizes as uniforms, so that shapes share pipelines.
import type { DType } from '../../../sdk/index.js';
import type { Plan, Value } from '../plan.js';

/** What every adapter allows, and a multiple of every GPU's SIMD width. */
export const GROUP_SIZE = 128;

const STORED_TYPES: Partial<Record<DType, string>> = { float32: 'f32', int32: 'i32', bool: 'u32' };
const floatBits = new DataView(new ArrayBuffer(4));

/** The WGSL type of an element in a buffer. A bool is 0 or 1 in four bytes. */
export const storedType = (dtype: DType): string => STORED_TYPES[dtype]!;
export const ceilDiv = (a: number, b: number): number => Math.ceil(a / b);
export const lines = (count: number, line: (index: number) => string): string =>
  Array.from({ length: count }, (_, index) => line(index)).join('\n');

export class Shader {
  readonly #plan: Plan;
  readonly #declarations: string[] = [];
  readonly #bindings: { readonly slot: number; readonly writes: boolean }[] = [];
  readonly #fields = ['zero: u32'];
  readonly #words = [0];
  #names = 0;

  constructor(plan: Plan) {
    this.#plan = plan;
  }

  /** The name of an array over `value`. */
  read(value: Value, type = storedType(value.dtype)): string {
    return this.#bind(value, type, false);
  }

  write(value: Value, type = storedType(value.dtype)): string {
    return this.#bind(value, type, true);
  }

  /** A uniform. Index arithmetic wraps, so a negative stride is a u32 too. */
  u32(value: number): string {
    return this.#uniform('u32', value);
  }

  i32(value: number): string {
    return this.#uniform('i32', value);
  }

  f32(value: number): string {
    floatBits.setFloat32(0, value);
    return this.#uniform('f32', floatBits.getUint32(0));
  }

  /** Declares a function, and gives its name. */
  define(signatureAndBody: string): string {
    const name = `f${this.#names++}`;
    this.#declarations.push(`fn ${name}${signatureAndBody}`);
    return name;
  }

  declare(declaration: string): void {
    this.#declarations.push(declaration);
  }

  /**
   * Runs `body` for each `i` below `count`.
   * @param cost Roughly the operations for one `i`.
   */
  forEach(count: number, body: string, cost = 1): void {
    const guarded = `let i = group * ${GROUP_SIZE}u + lane;\nif (i >= ${this.u32(count)}) { return; }\n${body}`;
    this.forGroups(ceilDiv(count, GROUP_SIZE), GROUP_SIZE, guarded, count * cost);
  }

  /** Runs `body` for each `lane` below `size` of each `group` below `count`. Many groups take a second dimension. */
  forGroups(count: number, size: number, body: string, work: number): void {
    if (count === 0) return;
    const height = ceilDiv(count, this.#plan.target.maxGroups);
    const width = ceilDiv(count, height);
    const main = `@compute @workgroup_size(${size})
fn main(@builtin(workgroup_id) place: vec3u, @builtin(local_invocation_index) lane: u32) {
let group = place.y * ${this.u32(width)} + place.x;
if (group >= ${this.u32(count)}) { return; }
${body}
}`;
    const uniforms = `struct Uniforms { ${this.#fields.join(', ')} }\n@group(0) @binding(0) var<uniform> P: Uniforms;`;
    this.#plan.dispatches.push({
      source: `${uniforms}\n${this.#declarations.join('\n')}\n${main}`,
      slots: this.#bindings.map(({ slot }) => slot),
      access: this.#bindings.map(({ writes }) => (writes ? 'w' : 'r')).join(''),
      uniforms: Uint32Array.from(this.#words),
      grid: [width, height],
      work,
    });
  }

  #bind({ slot }: Value, type: string, writes: boolean): string {
    const binding = this.#bindings.push({ slot, writes });
    const access = writes ? 'read_write' : 'read';
    this.#declarations.push(`@group(0) @binding(${binding}) var<storage, ${access}> b${binding}: array<${type}>;`);
    return `b${binding}`;
  }

  #uniform(type: string, word: number): string {
    const name = `p${this.#words.push(word)}`;
    this.#fields.push(`${name}: ${type}`);
    return `P.${name}`;
  }
}
