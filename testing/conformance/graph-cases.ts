// Functions to trace, as plain data: one for each op's samples, and seeded random ones.
import { isFloat, type Attrs, type DType, type Shape } from '../../sdk/index.js';
import type { CaseInput } from './cases.js';
import type { Closeness } from './compare.js';
import type { PassedCase } from './ops.js';

export interface GraphSource extends CaseInput {
  readonly name: string;
  /** The function takes an `argument`, captures a `constant`, and has a `literal` as a JavaScript number. */
  readonly role: 'argument' | 'constant' | 'literal';
  /** Its values would make no sense in another order, as with indices. Other sources change from run to run. */
  readonly fixed?: boolean;
}

export interface GraphStep {
  readonly op: string;
  readonly attrs?: Attrs;
  /** Names of sources and of earlier results. */
  readonly operands: readonly string[];
  readonly results: readonly string[];
}

export class GraphCase {
  readonly sources: GraphSource[] = [];
  readonly steps: GraphStep[] = [];
  readonly outputs: { readonly name: string; readonly closeness: Closeness }[] = [];

  addSource(source: Omit<GraphSource, 'name'>): string {
    const name = `x${this.sources.length}`;
    this.sources.push({ ...source, name, role: source.host ? 'constant' : source.role });
    return name;
  }

  addStep(op: string, operands: readonly string[], attrs?: Attrs, count = 1): string[] {
    const results = Array.from({ length: count }, (_, i) => `y${this.steps.length}${count > 1 ? `_${i}` : ''}`);
    this.steps.push({ op, attrs, operands, results });
    return results;
  }

  /** @param prepare Gives the name of what the op takes in place of its first input. */
  addSample(
    { call, expected, closeness }: PassedCase,
    others: GraphSource['role'],
    prepare = (name: string) => name,
  ): this {
    const first = call.inputs.findIndex(({ host }) => !host);
    const operands = call.inputs.map((input, i) => {
      const fixed = input.host || !isFloat(input.dtype) || call.coupled;
      const name = this.addSource({ ...input, role: i === first ? 'argument' : others, fixed });
      return i === first ? prepare(name) : name;
    });
    for (const name of this.addStep(call.op, operands, call.attrs, expected.length))
      this.outputs.push({ name, closeness });
    return this;
  }
}

/** `source` with its values in another order, which differs for each `turn`. */
export function turned(source: GraphSource, turn: number): GraphSource {
  const { pattern, fixed } = source;
  return fixed ? source : { ...source, pattern: pattern.map((_, i) => pattern[(i + turn) % pattern.length]) };
}

const KINDS = {
  unary: ['Neg', 'Abs', 'Relu', 'Square'],
  binary: ['AddV2', 'Sub', 'Mul', 'Maximum', 'Minimum'],
  product: ['MatMul'],
  reduction: ['Sum', 'Max', 'Min'],
  move: ['Transpose', 'Reshape'],
  select: ['SelectV2'],
};
export const RANDOM_OPS = [...Object.values(KINDS).flat(), 'Less', 'Cast'];
export type StepKind = keyof typeof KINDS;
const MIX: readonly StepKind[] = ['unary', 'binary', 'binary', 'binary', 'product', 'reduction', 'move', 'select'];

/** Whole numbers up to this are exact even in bfloat16, so a random graph has one right answer at any precision. */
const MAX_MAGNITUDE = 256;
export const ROW_COUNTS = [3, 37];
const COLUMNS = 4;
const STEPS = 10;

export interface RandomGraphOptions {
  readonly seed: number;
  readonly dtype: DType;
  /** One of `ROW_COUNTS`. It changes the shapes and nothing else. */
  readonly rows: number;
  readonly closeness: Closeness;
  /** The steps of a chain, in place of a random mix. */
  readonly chain?: readonly StepKind[];
  readonly canRun: (op: string, dtype: DType) => boolean;
}

/** Whether there is an op for that kind of step. A reshape is no node, so it does not count. */
export const canRunKind = (kind: StepKind, { canRun, dtype }: Pick<RandomGraphOptions, 'canRun' | 'dtype'>): boolean =>
  KINDS[kind].some((op) => op !== 'Reshape' && canRun(op, dtype)) && (kind !== 'select' || canRun('Less', dtype));

export const canRunAnyKind = (options: Pick<RandomGraphOptions, 'canRun' | 'dtype'>): boolean =>
  MIX.some((kind) => canRunKind(kind, options));

interface Matrix {
  readonly name: string;
  readonly shape: Shape;
  /** No element is further from zero. */
  readonly bound: number;
}

export const randomGraph = (options: RandomGraphOptions): GraphCase => new RandomGraph(options).build();

class RandomGraph {
  readonly #graph = new GraphCase();
  readonly #values: Matrix[] = [];
  #state: number;

  constructor(readonly options: RandomGraphOptions) {
    this.#state = Math.imul(options.seed + 1, 0x9e3779b1);
  }

  build(): GraphCase {
    const { rows, chain, closeness } = this.options;
    const [graph, values] = [this.#graph, this.#values];
    const kinds = MIX.filter((kind) => canRunKind(kind, this.options));
    values.push(this.#source([rows, COLUMNS], 'argument'));
    for (const kind of chain ?? Array.from({ length: STEPS }, () => this.#pick(kinds))) {
      // A step that could pass the bound is tried again on other operands.
      for (let tries = 0; tries < 8; tries++) {
        const result = this.#step(kind, chain || this.#below(3) > 0 ? values.at(-1)! : this.#pick(values));
        if (result && values.push(result)) break;
      }
    }
    const used = new Set(graph.steps.flatMap(({ operands }) => operands));
    // Some results are both outputs and the inputs of later nodes.
    for (const { name } of values.slice(1))
      if (!used.has(name) || (!chain && this.#below(5) === 0)) graph.outputs.push({ name, closeness });
    return graph;
  }

  #step(kind: StepKind, x: Matrix): Matrix | undefined {
    const { canRun, dtype } = this.options;
    const op = this.#pick(KINDS[kind].filter((each) => each === 'Reshape' || canRun(each, dtype)));
    const add = (operands: readonly string[], shape: Shape, bound: number, attrs?: Attrs): Matrix | undefined =>
      bound > MAX_MAGNITUDE ? undefined : { name: this.#graph.addStep(op, operands, attrs)[0], shape, bound };
    const termsIn = (length: number): number => (ROW_COUNTS.includes(length) ? Math.max(...ROW_COUNTS) : length);
    switch (kind) {
      case 'unary':
        return add([x.name], x.shape, op === 'Square' ? x.bound ** 2 : x.bound);
      case 'binary': {
        const y = this.#partnerOf(x);
        const bound = op === 'Mul' ? x.bound * y.bound : x.bound + y.bound;
        return add(this.#below(2) === 0 ? [x.name, y.name] : [y.name, x.name], x.shape, bound);
      }
      case 'product': {
        const [transpose_a, transpose_b] = [!this.options.chain && this.#below(4) === 0, this.#below(2) === 0];
        const [outer, inner] = transpose_a ? x.shape.toReversed() : x.shape;
        const w = this.#weights(transpose_b ? [COLUMNS, inner] : [inner, COLUMNS]);
        return add([x.name, w.name], [outer, COLUMNS], termsIn(inner) * x.bound * w.bound, {
          transpose_a,
          transpose_b,
        });
      }
      case 'reduction': {
        const axis = this.options.chain ? 1 : this.#below(2);
        const bound = op === 'Sum' ? termsIn(x.shape[axis]) * x.bound : x.bound;
        return add([x.name, this.#ints([axis])], x.shape.with(axis, 1), bound, { keep_dims: true });
      }
      case 'move':
        return add(
          [x.name, this.#ints(op === 'Reshape' ? x.shape.toReversed() : [1, 0])],
          x.shape.toReversed(),
          x.bound,
        );
      case 'select': {
        const [condition] = this.#graph.addStep('Less', [x.name, this.#partnerOf(x).name]);
        const y = this.#partnerOf(x);
        return add([condition, x.name, y.name], x.shape, Math.max(x.bound, y.bound));
      }
    }
  }

  /** Something that broadcasts to `x`: an earlier value, which may be `x` itself, or a new source. */
  #partnerOf(x: Matrix): Matrix {
    const fits = ({ shape }: Matrix): boolean =>
      shape.every((length, axis) => length === 1 || length === x.shape[axis]);
    const choice = this.#below(5);
    if (choice < 2 && !this.options.chain) return this.#pick(this.#values.filter(fits));
    if (choice === 2) return this.#source([], 'literal');
    return this.#source(this.#pick([x.shape, x.shape.slice(1), [x.shape[0], 1]]), this.#pick(['argument', 'constant']));
  }

  /** At times they are of a narrow dtype, with a cast after them that the product may take in. */
  #weights(shape: Shape): Matrix {
    const { canRun, dtype } = this.options;
    const narrow = this.#pick([undefined, undefined, 'bfloat16', 'float16', 'int8'] as const);
    if (!narrow || dtype !== 'float32' || !canRun('Cast', narrow)) return this.#source(shape, 'constant');
    const stored = this.#source(shape, this.#pick(['argument', 'constant']), narrow);
    return { ...stored, name: this.#graph.addStep('Cast', [stored.name], { DstT: dtype })[0] };
  }

  #source(shape: Shape, role: GraphSource['role'], dtype = this.options.dtype): Matrix {
    const pattern = [2, -1, -2, 1, ...Array.from({ length: 19 }, () => this.#below(5) - 2)];
    return { name: this.#graph.addSource({ dtype, shape, pattern, role }), shape, bound: 2 };
  }

  #ints(pattern: readonly number[]): string {
    return this.#graph.addSource({
      dtype: 'int32',
      shape: [pattern.length],
      pattern,
      role: 'constant',
      host: true,
      fixed: true,
    });
  }

  #pick<T>(items: readonly T[]): T {
    return items[this.#below(items.length)];
  }

  #below(limit: number): number {
    this.#state = (Math.imul(this.#state, 1664525) + 1013904223) >>> 0;
    return Math.floor((this.#state / 2 ** 32) * limit);
  }
}
