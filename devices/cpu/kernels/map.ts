// Elementwise kernels: any expression, and so any op whose record has a scalar form.
import { foldExpr, inputsOf, LruCache, termsOf } from '../../../kit/index.js';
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
const MAX_INPUTS = 24;
const CACHED_ATTRS = 8;
/** Attributes are constants in an expression, so one that keeps changing would otherwise add kernels without end. */
const CACHED_EXPRESSIONS = 512;

function nanosecondsOf({ op, dtype }: Expr): number {
  if (op in FLOAT32_FUNCTIONS) return dtype === 'float64' ? 20 : op === 'pow' ? 5 : 1.5;
  return op === 'const' ? 0 : op === 'input' ? 0.1 : 0.05;
}

/** A text that is the same for equal expressions. Each term names its arguments by their line numbers. */
function keyOf(root: Expr): string {
  const lines: string[] = [];
  foldExpr<number>(root, (term, args) => {
    let detail: string | number = args.join();
    if (term.op === 'input') detail = term.index;
    if (term.op === 'const') detail = Object.is(term.value, -0) ? '-0' : term.value;
    return lines.push(`${term.op} ${term.dtype} ${detail}`);
  });
  return lines.join('\n');
}

export class MapKernel implements CpuKernel {
  /** A kernel owns its code, which is collected with it. */
  static readonly #byExpression = new LruCache<string, MapKernel>(CACHED_EXPRESSIONS);

  readonly #code: (machine: Machine, rank: number, splats: number) => MapCode;
  readonly #inputs: readonly number[];
  readonly #nanoseconds: number;
  /** For each machine, the walks of one axis, by their mask of splats. */
  readonly #flatWalks = new WeakMap<Machine, WalkFunction[]>();

  private constructor(root: Expr, nodes: readonly Expr[]) {
    this.#code = template((rank: number, splats: number) => renderMap(root, rank, splats));
    this.#inputs = inputsOf(root).map(({ index }) => index);
    this.#nanoseconds = nodes.reduce((sum, node) => sum + nanosecondsOf(node), 0.1);
  }

  /** The kernel of an expression, shared by all that are equal to it. Undefined if it has no vector form. */
  static of(root: Expr): MapKernel | undefined {
    const nodes = termsOf(root);
    if (!nodes.every(canRender) || inputsOf(root).length > MAX_INPUTS) return undefined;
    const key = keyOf(root);
    return MapKernel.#byExpression.get(key) ?? MapKernel.#byExpression.set(key, new MapKernel(root, nodes));
  }

  cost(op: OpSpec): number {
    return sizeOf(op.outputs[0].shape) * this.#nanoseconds;
  }

  overwrites(op: OpSpec, input: number): boolean {
    return linesUp(op, input);
  }

  plan(call: KernelCall, machine: Machine): KernelStep[] {
    return [this.step(machine, call.inputs, call.outputs[0])];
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

  /** The output may be one of the inputs. */
  step(machine: Machine, inputs: readonly Located[], output: Located): WalkStep {
    const size = sizeOf(output.shape);
    const addresses = new Array<number>(this.#inputs.length + 1);
    addresses[0] = output.address;
    let splats = 0;
    for (let i = 0; i < this.#inputs.length; i++) {
      const { shape, address } = inputs[this.#inputs[i]];
      const inputSize = sizeOf(shape);
      if (inputSize !== size) {
        if (inputSize !== 1) return this.#broadcastStep(machine, inputs, output);
        splats |= 1 << i;
      }
      addresses[i + 1] = address;
    }
    let walks = this.#flatWalks.get(machine);
    if (!walks) this.#flatWalks.set(machine, (walks = []));
    return new WalkStep(size, (walks[splats] ??= this.#code(machine, 1, splats).map), addresses);
  }

  #broadcastStep(machine: Machine, inputs: readonly Located[], output: Located): WalkStep {
    const operands = [output, ...this.#inputs.map((index) => inputs[index])];
    const strides = operands.map((operand) => byteStrides(operand, output.shape.length));
    const axes = coalesce(output.shape, strides);
    const splats = this.#inputs.reduce((mask, _, i) => (axes[0].strides[i + 1] === 0 ? mask | (1 << i) : mask), 0);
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
