// Attention and its gradient, a tile of scores at a time. The scores stay in registers, and the gradient computes them again.
// The query heads that share a key head are taken as one head with more rows. All arithmetic is in float32.
import { bytesPerElement, sizeOf, type GraphNode, type OpSpec, type Support } from '../../../sdk/index.js';
import { broadcastStrides } from '../../../sdk/ops/geometry/strides.js';
import type { TakesStrides } from '../../views.js';
import { encoded } from '../narrow.js';
import type { Call, Kernel, KernelTable, Plan, Target, Value } from '../plan.js';
import { ceilDiv, GROUP_SIZE, lines, type Shader } from '../shader.js';
import { defineAt } from './matmul.js';
import { combiner, monoidOf, sumOf, type Monoid } from './monoids.js';
import { eachResult, SLAB_DEPTH, slabProduct, type Side, type SlabProduct, type TileShape } from './slabs.js';

/** A slab is as deep as the workgroup is wide, so each thread holds the very scores that it must load into one. */
const TILE: TileShape = { threads: [GROUP_SIZE / SLAB_DEPTH, SLAB_DEPTH], each: [4, 4] };
const [HEIGHT, WIDTH] = [0, 1].map((side) => TILE.threads[side] * TILE.each[side]);
/** A thread holds its share of whole rows of the result. */
const MAX_DEPTH = 2 * WIDTH;
/** A head with no more scores than this would leave its one tile all but empty. */
const MAX_TINY_SCORES = 64;
const ANY: Monoid = { type: 'u32', start: '0u', combine: 'a | b' };

const eachScore = (line: (at: string, y: number, x: number) => string): string =>
  eachResult(TILE.each, (y, x) => line(`${y}_${x}`, y, x));
const eachLine = (line: (index: number) => string): string => lines(4, line);

function sizesOf({ inputs: [query, , value] }: OpSpec) {
  const [[batch, queryHeads, queries, depth], [, keyHeads, keys, valueDepth]] = [query.shape, value.shape];
  return { heads: batch * keyHeads, rows: (queryHeads / keyHeads) * queries, queries, keys, depth, valueDepth };
}

export function fusesAttention({ tiling }: Target, op: OpSpec): Support {
  const { rows, keys, depth, valueDepth } = sizesOf(op);
  if (tiling !== 'workgroup') return "it fuses attention only under 'workgroup' tiling";
  if (op.inputs[0].dtype === 'float64') return 'its attention kernel does not take float64';
  if (op.inputs.some(({ shape }) => sizeOf(shape) === 0)) return 'its attention kernel takes no empty tensor';
  if (Math.max(depth, valueDepth) > MAX_DEPTH) return `its attention kernel takes heads of up to ${MAX_DEPTH} elements`;
  if (rows * keys <= MAX_TINY_SCORES) return 'products are faster for such small heads';
  // As in decoding. One workgroup would go through all of a head's keys, with a tile that is mostly empty.
  return rows >= HEIGHT / 2 || keys <= 2 * WIDTH || 'products are faster for so few queries and so many keys';
}

/** Every operand but the mask may be a view whose last axis stays adjacent. */
export function stridesOfAttention({ name, inputs, attrs, fusion }: GraphNode): TakesStrides | undefined {
  if (fusion || !Object.hasOwn(ATTENTION_KERNELS, name)) return undefined;
  const mask = attrs.N ? inputs.length - 1 : undefined;
  return (operand, strides) => operand !== mask && strides[3] === bytesPerElement(inputs[0].dtype);
}

/**
 * One dispatch. A workgroup owns some lines of one head, either rows of queries or keys, and goes through the other kind
 * in tiles. A thread has the scores of its lines `own0` to `own3` with the lines `other0` to `other3`.
 */
class Sweep {
  readonly shader: Shader;
  /** Minus infinity. */
  readonly lowest: string;
  /** Makes each thread's variable the total over its whole line of the tile. */
  readonly combine: (monoid: Monoid, total: string) => string;
  readonly #sizes: ReturnType<typeof sizesOf>;
  readonly #product: SlabProduct;
  /** The uniforms that count a head's own lines and its other lines. */
  readonly #counts: readonly string[];
  /** Statements that find where the head starts in each operand. */
  readonly #starts: string[] = [];

  constructor(
    readonly plan: Plan,
    readonly call: Call,
    readonly owns: 'rows' | 'keys',
  ) {
    const shader = (this.shader = plan.shader());
    this.#sizes = sizesOf(call);
    this.#product = slabProduct(shader, 'float32', TILE);
    this.#counts = this.#ordered('rows', 'keys');
    this.lowest = monoidOf(plan, 'Max', 'float32').start;
    this.combine = combiner(shader, { size: TILE.threads[1], isAdjacent: true, groupSize: GROUP_SIZE });
  }

  /** Declares `<name>0_0` and so on: the products of the tile's rows of `ofRows` with its keys of `ofKeys`. */
  dots(name: string, ofRows: Value, ofKeys: Value): string {
    const depth = this.shader.u32(ofRows.shape[3]);
    const [own, other] = this.#ordered(ofRows, ofKeys).map((x, side): Side => {
      const [at, startOf] = [defineAt(this.shader, x), this.#linesOf(x)];
      const [count, first] = [this.#counts[side], ['top', 'left'][side]];
      return {
        alongSteps: true,
        line: (index) => startOf(`min(${first} + ${index}, ${count} - 1u)`),
        at: (line, step) => `${at}(${line} + ${step})`,
      };
    });
    return this.#product(name, own, other, '0u', depth);
  }

  /** Declares `seen0_0` and so on, and the scores `z0_0` and so on, which are minus infinity where the key is hidden. */
  scores(): string {
    const [{ inputs, attrs }, { shader }] = [this.call, this];
    const scale = shader.constant('float32', attrs.scale as number);
    const mask = attrs.N ? inputs.at(-1) : undefined;
    const isAdditive = mask && mask.dtype !== 'bool';
    const element = mask && this.#defineMask(mask);
    return `${this.dots('dot', inputs[0], inputs[1])}
    ${eachScore((at, y, x) => {
      const [row, key] = this.#ordered(`own${y}`, `other${x}`);
      const isAllowed = isAdditive ? `f_ne(mask${at}, ${this.lowest})` : `mask${at} != f32()`;
      // Every sweep must round a score alike, so the product is kept from being joined to what follows.
      const score = `opaque(dot${at} * ${scale})${isAdditive ? ` + mask${at}` : ''}`;
      return `${mask ? `let mask${at} = ${element}(head * rows + min(${row}, rows - 1u), min(${key}, keys - 1u));` : ''}
      let seen${at} = ${row} < rows && ${key} < keys && i32(${key}) < i32(${row} % queries) + reach${mask ? ` && ${isAllowed}` : ''};
      let z${at} = select(${this.lowest}, ${score}, seen${at});`;
    })}`;
  }

  /** For each own line, a sum of the other lines of `x`. It is written to `output`, whose lines are the own ones. */
  weightedSum(name: string, x: Value, output: Value) {
    const { shader } = this;
    const [at, depth, [owned]] = [defineAt(shader, x), shader.u32(x.shape[3]), this.#counts];
    const [read, written] = [x, output].map((each) => this.#linesOf(each));
    const eachChunk = (line: (chunk: number) => string): string => lines(ceilDiv(x.shape[3], WIDTH), line);
    const eachSum = (line: (sum: string, y: number, column: string) => string): string =>
      eachChunk((chunk) =>
        eachScore((at, y, x) => line(`${name}${chunk}_${at}`, y, `(across + ${chunk * WIDTH + x * SLAB_DEPTH}u)`)),
      );
    return {
      declare: eachSum((sum) => `var ${sum} = f32();`),
      scale: (factor: string): string => eachSum((sum, y) => `${sum} *= ${factor}${y};`),
      /** @param isBlank Whether an other line is to be read as zeros. */
      add: (weights: string, isBlank?: (line: string) => string): string =>
        eachChunk((chunk) => {
          const pick = (y: number, turn: string): string =>
            [1, 2, 3].reduce((rest, x) => `select(${rest}, ${weights}${y}_${x}, ${turn} == ${x}u)`, `${weights}${y}_0`);
          const held: Side = {
            alongSteps: true,
            line: () => '0u',
            at: (_, step, y) => pick(y, `(${step} - left) / ${SLAB_DEPTH}u`),
          };
          const columns: Side = {
            alongSteps: false,
            line: (index) => `min(${chunk * WIDTH}u + ${index}, ${depth} - 1u)`,
            at(line, step) {
              const element = `${at}(${read(step)} + ${line})`;
              return isBlank ? `select(${element}, f32(), ${isBlank(step)})` : element;
            },
          };
          // A tile's terms are summed by themselves, which keeps a long sum accurate.
          return `{
            ${this.#product('part', held, columns, 'left', 'right')}
            ${eachScore((at) => `${name}${chunk}_${at} += part${at};`)}
          }`;
        }),
      store: (finish: (sum: string, y: number) => string): string =>
        eachSum((sum, y, column) => {
          const index = `${written(`own${y}`)} + ${column}`;
          const store = shader.store(output, index, encoded(output.dtype, finish(sum, y)));
          return `if (own${y} < ${owned} && ${column} < ${depth}) { ${store} }`;
        }),
    };
  }

  /** @param eachTile Is skipped for a tile that causality hides. */
  dispatch(before: string, eachTile: string, after: string): void {
    const [{ shader }, { heads, rows, queries, keys, depth, valueDepth }] = [this, this.#sizes];
    const [owned, others] = this.#counts;
    const blocks = ceilDiv(this.#sizes[this.owns], HEIGHT);
    const [[firstRow, endRow], [firstKey]] = this.#ordered(['top', 'bottom'], ['left', 'right']);
    const turn = `group / ${shader.u32(heads)}`;
    // The last rows and the first keys have the most tiles, so they start first.
    const block = this.owns === 'rows' ? `${shader.u32(blocks - 1)} - ${turn}` : turn;
    const body = `let rows = ${shader.u32(rows)};
    let queries = ${shader.u32(queries)};
    let keys = ${shader.u32(keys)};
    let reach = ${shader.i32(this.call.attrs.causal ? keys - queries + 1 : keys)};
    let head = group % ${shader.u32(heads)};
    ${this.#starts.join('\n')}
    let top = (${block}) * ${HEIGHT}u;
    let bottom = min(top + ${HEIGHT}u, ${owned});
    let down = lane / ${TILE.threads[1]}u;
    let across = lane % ${TILE.threads[1]}u;
    ${eachLine((y) => `let own${y} = top + down + ${y * TILE.threads[0]}u;`)}
    ${before}
    for (var left = 0u; left < ${others}; left += ${WIDTH}u) {
      let right = min(left + ${WIDTH}u, ${others});
      let latest = select(queries - 1u, (${endRow} - 1u) % queries, ${firstRow} / queries == (${endRow} - 1u) / queries);
      if (i32(${firstKey}) >= i32(latest) + reach) { continue; }
      ${eachLine((x) => `let other${x} = left + across + ${x * TILE.threads[1]}u;`)}
      ${eachTile}
    }
    ${after}`;
    shader.forGroups(heads * blocks, GROUP_SIZE, body, 2 * heads * rows * keys * (depth + valueDepth));
  }

  /** Turns what is of the rows and of the keys into what is of the own lines and of the others, and back. */
  #ordered<T>(first: T, second: T): [T, T] {
    return this.owns === 'rows' ? [first, second] : [second, first];
  }

  /** For a line of the workgroup's head, where it starts in `x`. */
  #linesOf({ shape, view }: Value): (line: string) => string {
    const { first, strides } = view ?? { first: 0, strides: broadcastStrides(shape) };
    const [keyHeads, length] = [this.call.inputs[1].shape[1], shape[2]];
    const stacked = shape[1] / keyHeads;
    const u32 = (value: number): string => this.shader.u32(value);
    const [start, count, pitch] = [`start${this.#starts.length}`, u32(keyHeads), u32(strides[length > 1 ? 2 : 1])];
    this.#starts.push(
      `let ${start} = ${u32(first)} + head / ${count} * ${u32(strides[0])} + head % ${count} * ${u32(stacked * strides[1])};`,
    );
    if (stacked === 1 || length === 1 || strides[1] === length * strides[2])
      return (line) => `${start} + ${line} * ${pitch}`;
    const byHead = u32(strides[1]);
    return (line) => `${start} + ${line} / queries * ${byHead} + ${line} % queries * ${pitch}`;
  }

  /** A function from a row, counted through all heads, and a key to the mask's element. */
  #defineMask(mask: Value): string {
    const { shader } = this;
    const [heads, queries] = this.call.inputs[0].shape.slice(1, 3).map((length) => shader.u32(length));
    const strides = broadcastStrides(mask.shape, 4);
    const coordinates = [`row / (${heads} * ${queries})`, `row / ${queries} % ${heads}`, `row % ${queries}`, 'key'];
    const index = coordinates.map((coordinate, axis) => `${coordinate} * ${shader.u32(strides[axis])}`).join(' + ');
    const at = defineAt(shader, mask, 'float32');
    return shader.define(`(row: u32, key: u32) -> f32 { return ${at}(${index}); }`);
  }
}

/**
 * The softmax of a sweep over rows, a tile at a time. A tile's weights `p0_0` and so on are relative to the largest score
 * so far, and what has been summed before must be multiplied by `fade0` and so on. At the end a weight is
 * `exp(z - shift) * inverse`, and `inverse` is 0 for a row that sees no key.
 */
function runningSoftmax(sweep: Sweep) {
  const { plan, lowest } = sweep;

  const over = (term: (x: number) => string, operator: string): string => [0, 1, 2, 3].map(term).join(operator);
  return {
    declare: eachLine(
      (y) => `var high${y} = ${lowest}; var shift${y} = f32(); var total${y} = f32(); var sees${y} = 0u;`,
    ),
    update: `${sweep.scores()}
    ${eachLine(
      (y) => `let former${y} = high${y};
      ${eachLine((x) => `high${y} = f_max(high${y}, z${y}_${x});`)}
      ${sweep.combine(monoidOf(plan, 'Max', 'float32'), `high${y}`)}
      shift${y} = select(high${y}, f32(), f_eq(high${y}, ${lowest}));
      let fade${y} = f_exp(former${y} - shift${y});
      ${eachLine((x) => `let p${y}_${x} = f_exp(z${y}_${x} - shift${y});`)}
      total${y} = total${y} * fade${y} + (${over((x) => `p${y}_${x}`, ' + ')});
      sees${y} |= u32(${over((x) => `seen${y}_${x}`, ' || ')});`,
    )}`,
    finish: eachLine(
      (y) => `${sweep.combine(sumOf(plan, 'float32'), `total${y}`)}
      ${sweep.combine(ANY, `sees${y}`)}
      let inverse${y} = select(f32(), f32(1) / total${y}, sees${y} != 0u);`,
    ),
  };
}

const attention: Kernel = (plan, call) => {
  const sweep = new Sweep(plan, call, 'rows');
  const [softmax, result] = [runningSoftmax(sweep), sweep.weightedSum('result', call.inputs[2], call.outputs[0])];
  sweep.dispatch(
    `${softmax.declare}\n${result.declare}`,
    `${softmax.update}\n${result.scale('fade')}\n${result.add('p')}`,
    `${softmax.finish}\n${result.store((sum, y) => `select(f32(), ${sum} * inverse${y}, sees${y} != 0u)`)}`,
  );
};

/** For each row a vector: the softmax's `shift` and `inverse`, and the weighted mean of the weights' gradients. */
function planSummaries(plan: Plan, call: Call): Value {
  const [query, , value, dy] = call.inputs;
  const sweep = new Sweep(plan, call, 'rows');
  const [softmax, { shader }] = [runningSoftmax(sweep), sweep];
  const summaries = plan.temporary('float32', query.shape.slice(0, 3), 'vec4<f32>');
  const summaryOf = (y: number): string => `vec4<f32>(shift${y}, inverse${y}, mean${y} * inverse${y}, f32())`;
  sweep.dispatch(
    `${softmax.declare}\n${eachLine((y) => `var mean${y} = f32();`)}`,
    `${softmax.update}
    ${sweep.dots('slope', dy, value)}
    ${eachLine((y) => `mean${y} *= fade${y};`)}
    ${eachScore((at, y) => `mean${y} += select(f32(), p${at} * slope${at}, seen${at});`)}`,
    `${softmax.finish}
    ${eachLine(
      (y) => `${sweep.combine(sumOf(plan, 'float32'), `mean${y}`)}
      if (across == 0u && own${y} < rows) { ${shader.write(summaries, 'vec4<f32>')}[head * rows + own${y}] = ${summaryOf(y)}; }`,
    )}`,
  );
  return summaries;
}

/** One sweep sums over keys and another over rows, so that each sum is one thread's and has a fixed order. */
const attentionGrad: Kernel = (plan, call) => {
  const [[query, key, value, dy], [dQuery, dKey, dValue]] = [call.inputs, call.outputs];
  const summaries = planSummaries(plan, call);
  for (const owns of ['rows', 'keys'] as const) {
    const sweep = new Sweep(plan, call, owns);
    const { shader } = sweep;
    const summaryOf = (row: string): string => `${shader.read(summaries, 'vec4<f32>')}[head * rows + ${row}]`;
    const scale = shader.constant('float32', call.attrs.scale as number);
    const gradients = `${sweep.scores()}
    ${sweep.dots('slope', dy, value)}
    ${eachLine((n) => `let summary${n} = ${summaryOf(`min(${owns === 'rows' ? 'own' : 'other'}${n}, rows - 1u)`)};`)}
    ${eachScore((at, y, x) => {
      const summary = `summary${owns === 'rows' ? y : x}`;
      return `let p${at} = select(f32(), f_exp(z${at} - ${summary}.x) * ${summary}.y, seen${at});
      let dz${at} = select(f32(), p${at} * (slope${at} - ${summary}.z), seen${at});`;
    })}`;
    const first = owns === 'rows' ? sweep.weightedSum('first', key, dQuery) : sweep.weightedSum('first', query, dKey);
    const stages = [[first.declare, `${gradients}\n${first.add('dz')}`, first.store((sum) => `${sum} * ${scale}`)]];
    if (owns === 'keys') {
      const second = sweep.weightedSum('second', dy, dValue);
      // A row that sees no key passes on no gradient, even one that is not finite.
      const isBlank = (row: string): string => `f_eq(${summaryOf(row)}.y, f32())`;
      stages.push([second.declare, second.add('p', isBlank), second.store((sum) => sum)]);
    }
    const [before, eachTile, after] = [0, 1, 2].map((stage) => stages.map((parts) => parts[stage]).join('\n'));
    sweep.dispatch(before, eachTile, after);
  }
};

export const ATTENTION_KERNELS: KernelTable = { Attention: attention, AttentionGrad: attentionGrad };
