// A workgroup multiplies one tile: it loads a slab of each operand into its shared memory, where every thread reads it.
import { isFloat, type DType } from '../../../sdk/index.js';
import { ceilDiv, GROUP_SIZE, lines, type Shader } from '../shader.js';

/** Steps in a slab. */
export const SLAB_DEPTH = 16;
/** Steps in the loop that a compiler unrolls. A last slab is multiplied only as far as it is filled. */
const UNROLLED = 4;
const FIELDS = ['x', 'y', 'z', 'w'];

export interface TileShape {
  /** Threads in a workgroup, down and across. */
  readonly threads: readonly [number, number];
  /** Results for each thread. They lie a workgroup's height or width apart, so that neighbours read neighbours. */
  readonly each: readonly [number, number];
}

/** One side of a tile: its rows or its columns, each of which has an element for every step. */
export interface Side {
  /** Whether steps are neighbours in memory, rather than lines. Neighbouring threads follow that. */
  readonly alongSteps: boolean;
  /** What `at` needs of the line with this index in the tile. It is computed once. */
  line(index: string): string;
  /** @param part Which quarter of the tile's lines it is in. */
  at(line: string, step: string, part: number): string;
}

export const eachResult = ([height, width]: TileShape['each'], line: (y: number, x: number) => string): string =>
  lines(height, (y) => lines(width, (x) => line(y, x)));

/** Adds the products of `a0`, `a1`, ... and `b0`, `b1`, ... to the variables `<sums>0_0`, `<sums>0_1`, ... */
export const multiplyAll = (each: TileShape['each'], dtype: DType, sums: string): string =>
  eachResult(each, (y, x) => `${sums}${y}_${x} = ${isFloat(dtype) ? 'f' : 'i'}_mad(a${y}, b${x}, ${sums}${y}_${x});`);

/** Statements that declare `<sums>0_0`, `<sums>0_1`, ..., each the sum over the steps from `begin` up to `end`. */
export type SlabProduct = (sums: string, a: Side, b: Side, begin: string, end: string) => string;

/**
 * For a shader of `GROUP_SIZE` threads that knows each one's place as `down` and `across`. A slab is kept as vectors of
 * four lines that lie a quarter of the tile apart, so that one read serves four of a thread's rows or columns.
 */
export function slabProduct(shader: Shader, dtype: DType, { threads, each }: TileShape): SlabProduct {
  const type = shader.typeOf(dtype);
  const slabs = ['a', 'b'].map((name, side) => {
    const vectors = (threads[side] * each[side]) / 4;
    // The odd pitch spreads the steps over the banks.
    const pitch = vectors + 1;
    const shared = shader.share(`vec4<${type}>`, pitch * SLAB_DEPTH);
    const own = each[side] / 4;
    const position = (n: number): string => `k * ${pitch}u + ${side === 0 ? 'down' : 'across'} + ${n * threads[side]}u`;
    const read = `${lines(own, (n) => `let four_${name}${n} = ${shared}[${position(n)}];`)}
    ${lines(each[side], (n) => `let ${name}${n} = four_${name}${n % own}.${FIELDS[Math.floor(n / own)]};`)}`;
    return { name, vectors, pitch, shared, read };
  });

  function loadsOf(operand: Side, { name, vectors, pitch, shared }: (typeof slabs)[number], end: string) {
    const count = vectors * SLAB_DEPTH;
    return Array.from({ length: ceilDiv(count, GROUP_SIZE) }, (_, n) => {
      const turn = `(lane + ${n * GROUP_SIZE}u)`;
      const [vector, k] = operand.alongSteps
        ? [`${turn} / ${SLAB_DEPTH}u`, `lane % ${SLAB_DEPTH}u`]
        : [`lane % ${vectors}u`, `${turn} / ${vectors}u`];
      const [next, line] = [`next_${name}${n}`, `line_${name}${n}_`];
      const elements = FIELDS.map((_, part) => operand.at(line + part, 'clamped', part));
      const kept = `select(vec4<${type}>(), ${next}, base + ${k} < ${end})`;
      return {
        prepare: `${lines(4, (part) => `let ${line}${part} = ${operand.line(`(${vector} + ${part * vectors}u)`)};`)}
        var ${next} = vec4<${type}>();`,
        fetch: `{ let clamped = min(base + ${k}, ${end} - 1u); ${next} = vec4<${type}>(${elements.join(', ')}); }`,
        store: `${count < GROUP_SIZE ? `if (lane < ${count}u) ` : ''}{ ${shared}[${k} * ${pitch}u + ${vector}] = ${kept}; }`,
      };
    });
  }

  // The next slab is on its way from memory while the last is multiplied. A product with few tiles has no other work to hide that wait.
  return (sums, a, b, begin, end) => {
    const loads = [a, b].flatMap((operand, side) => loadsOf(operand, slabs[side], end));
    const all = (stage: keyof (typeof loads)[number]): string => loads.map((load) => load[stage]).join('\n');
    return `${eachResult(each, (y, x) => `var ${sums}${y}_${x} = ${type}();`)}
    {
      ${all('prepare')}
      for (var base = ${begin}; ; base += ${SLAB_DEPTH}u) {
        if (base < ${end}) {\n${all('fetch')}\n}
        if (base > ${begin}) {
          let steps = min(${end} + ${SLAB_DEPTH}u - base, ${SLAB_DEPTH}u);
          for (var first = 0u; first < steps; first += ${UNROLLED}u) {
            for (var j = 0u; j < ${UNROLLED}u; j++) {
              let k = first + j;
              ${slabs[0].read}\n${slabs[1].read}\n${multiplyAll(each, dtype, sums)}
            }
          }
          workgroupBarrier();
        }
        if (base >= ${end}) { break; }
        ${all('store')}
        workgroupBarrier();
      }
    }`;
  };
}
