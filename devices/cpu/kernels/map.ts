// Elementwise kernels: any expression, and so any op whose record has a scalar form.
import { inputsOf, LruCache, termsOf } from '../../../kit/index.js';
import {
  byteStrides,
  coalesce,
  bytesPerElement,
  expr,
  sizeOf,
  type Attrs,
  type Expr,
  type OpRecord,
  type OpSpec,
  type TensorSpec,
} from '../../../sdk/index.js';
import { canRender } from '../codegen/expression.js';
import { renderMap, type MapCode } from '../codegen/map.js';
import { FLOAT32_FUNCTIONS } from '../codegen/math.js';
import type { WalkFunction } from '../codegen/walk.js';
import {
  linesUp,
  type CpuKernel,
  type Head,
  type KernelCall,
  type KernelStep,
  type Located,
  type Shortcut,
} from '../kernel.js';
import type { Machine } from '../machine.js';
import { walkArguments } from './layout.js';
import { template, WalkStep } from './steps.js';

/** Each input takes a bit of a mask, and a parameter for each axis. */
export const MAX_OPERANDS = 24;
const CACHED_ATTRS = 8;
/** Attributes are constants in an expression, so one that keeps changing would otherwise add kernels without end. */
const CACHED_EXPRESSIONS = 512;

function nanosecondsOf({ op, dtype }: Expr): number {
  if (op in FLOAT32_FUNCTIONS) return dtype === 'float64' ? 20 : op === 'pow' ? 5 : 1.5;
  return op === 'const' ? 0 : op === 'input' ? 0.1 : 0.05;
}

/** A text that is the same for equal expressions. Each term names its arguments by their line numbers. */
function keyOf(roots: readonly Expr[], terms: readonly Expr[]): string {
  const numbers = new Map(terms.map((term, line) => [term, line]));
  const listed = (some: readonly Expr[]) => some.map((term) => numbers.get(term)).join();
  const detailOf = (term: Expr) =>
    term.op === 'input'
      ? term.index
      : term.op !== 'const'
        ? listed(term.args)
        : Object.is(term.value, -0)
          ? '-0'
          : term.value;
  return [...terms.map((term) => `${term.op} ${term.dtype} ${detailOf(term)}`), listed(roots)].join('\n');
}

export class MapKernel implements CpuKernel {
  /** A kernel owns its code, which is collected with it. */
  static readonly #byExpression = new LruCache<string, MapKernel>(CACHED_EXPRESSIONS);

  readonly #code: (machine: Machine, rank: number, splats: number) => MapCode;
  readonly #inputs: readonly number[];
  readonly #nanoseconds: number;
  /** For each machine, the walks of one axis, by their mask of splats. */
  readonly #flatWalks = new WeakMap<Machine, WalkFunction[]>();

  private constructor(roots: readonly Expr[], nodes: readonly Expr[]) {
    this.#code = template((rank: number, splats: number) => renderMap(roots, rank, splats));
    this.#inputs = inputsOf(...roots).map(({ index }) => index);
    this.#nanoseconds = nodes.reduce((sum, node) => sum + nanosecondsOf(node), 0.1);
  }

  /** The kernel with an output for each expression, shared by all that are equal. Undefined if one has no vector form. */
  static of(...roots: Expr[]): MapKernel | undefined {
    const nodes = termsOf(...roots);
    if (!nodes.every(canRender) || inputsOf(...roots).length > MAX_OPERANDS) return undefined;
    const key = keyOf(roots, nodes);
    return MapKernel.#byExpression.get(key) ?? MapKernel.#byExpression.set(key, new MapKernel(roots, nodes));
  }

  cost(op: OpSpec): number {
    return sizeOf(op.outputs[0].shape) * this.#nanoseconds;
  }

  overwrites(op: OpSpec, input: number, output?: number): boolean {
    return linesUp(op, input, output);
  }

  plan(call: KernelCall, machine: Machine): KernelStep[] {
    return [this.step(machine, call.inputs, ...call.outputs)];
  }

  shortcut({ inputs, outputs }: OpSpec, machine: Machine): Shortcut | undefined {
    const size = sizeOf(outputs[0].shape);
    const sizes = inputs.map(({ shape }) => sizeOf(shape));
    const usesAllInOrder = inputs.length === this.#inputs.length && this.#inputs.every((index, i) => index === i);
    if (inputs.length > 2 || !usesAllInOrder || sizes.some((each) => each !== size && each !== 1)) return undefined;
    const splats = sizes.reduce((mask, each, i) => (each === size ? mask : mask | (1 << i)), 0);
    const { map } = this.#code(machine, 1, splats);
    return inputs.length === 2 ? (output, x, y) => map(0, size, output, x, y) : (output, x) => map(0, size, output, x);
  }

  /** The code for inputs that all run along the last of `rank` axes. */
  walk(machine: Machine, rank: number): WalkFunction {
    return this.#code(machine, rank, 0).map;
  }

  head(machine: Machine, inputs: readonly Located[], { dtype, shape }: TensorSpec): Head {
    const step = this.step(machine, inputs, { dtype, shape, address: 0 });
    const size = bytesPerElement(dtype);
    return (to, begin, end) => {
      // Where element 0 would lie. That may be below zero, as a walk's addresses wrap.
      step.args[0] = to - begin * size;
      step.run(begin, end);
    };
  }

  /** The outputs have one shape, and may be among the inputs. */
  step(machine: Machine, inputs: readonly Located[], ...outputs: Located[]): WalkStep {
    const size = sizeOf(outputs[0].shape);
    const addresses = outputs.map(({ address }) => address);
    let splats = 0;
    for (let i = 0; i < this.#inputs.length; i++) {
      const { shape, address } = inputs[this.#inputs[i]];
      const inputSize = sizeOf(shape);
      if (inputSize !== size) {
        if (inputSize !== 1) return this.#broadcastStep(machine, inputs, outputs);
        splats |= 1 << i;
      }
      addresses.push(address);
    }
    let walks = this.#flatWalks.get(machine);
    if (!walks) this.#flatWalks.set(machine, (walks = []));
    return new WalkStep(size, (walks[splats] ??= this.#code(machine, 1, splats).map), addresses);
  }

  #broadcastStep(machine: Machine, inputs: readonly Located[], outputs: readonly Located[]): WalkStep {
    const [output] = outputs;
    const operands = [...outputs, ...this.#inputs.map((index) => inputs[index])];
    const strides = operands.map((operand) => byteStrides(operand, output.shape.length));
    const axes = coalesce(output.shape, strides);
    const splats = this.#inputs.reduce(
      (mask, _, i) => (axes[0].strides[i + outputs.length] === 0 ? mask | (1 << i) : mask),
      0,
    );
    const addresses = operands.map(({ address }) => address);
    const { map } = this.#code(machine, axes.length, splats);
    return new WalkStep(sizeOf(output.shape), map, walkArguments(addresses, axes));
  }
}

interface Choice {
  attrs: Attrs;
  readonly kernel: MapKernel | undefined;
}

function sameAttrs(a: Attrs, b: Attrs): boolean {
  for (const name in a) if (!Object.is(a[name], b[name])) return false;
  return true;
}

/** Chooses the kernels of a record with a scalar form. Its attributes, which include its dtypes, decide. */
export function mapChooser(record: OpRecord): (op: OpSpec) => CpuKernel | undefined {
  const choices = new LruCache<Attrs, Choice>(CACHED_ATTRS);
  let last: Choice | undefined;
  return ({ attrs, inputs }) => {
    if (last?.attrs === attrs) return last.kernel;
    last = choices.find((choice) => sameAttrs(choice.attrs, attrs));
    if (!last) {
      const terms = inputs.map(({ dtype }, index) => expr.input(index, dtype));
      const root = record.scalar?.(terms, attrs);
      last = choices.set(attrs, { attrs, kernel: root && MapKernel.of(root) });
    }
    last.attrs = attrs;
    return last.kernel;
  };
}
