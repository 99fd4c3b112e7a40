// One node as its rule sees it: its inputs, in whatever form the rule wants them, and its attributes.
import {
  invalid,
  isTensor,
  normalizeAxis,
  show,
  sizeOf,
  StatusError,
  type Context,
  type Operand,
  type Tensor,
  type ValueType,
} from '../../../sdk/index.js';
import { checkArray, type Stored } from '../../importer/index.js';
import type { Constants } from './constants.js';
import { Graph, type Attribute, type Edge, type Node } from './graph.js';
import { dtypeOf } from './stored-tensor.js';
import { arrange, count, Sequence, Value, type Item, type Order } from './value.js';

/** The run that a node is part of. */
export interface Runner {
  readonly constants: Constants;
  readonly isTraced: boolean;
  /** A known value on the scope's device. Borrowed. */
  upload(ctx: Context, stored: Stored): Tensor;
  /** The values of a tensor that decides a shape or a branch. In a trace that fails, and the model runs op by op. */
  read(tensor: Tensor, edge: Edge | undefined): number[];
  /** If the edge depends on small integer inputs alone, abandons the trace for one in which those are known. */
  specialize(edge: Edge | undefined): void;
  /** Runs a branch or a loop's body. */
  run(graph: Graph, inputs: readonly Item[]): Item[];
  sizeOf(graph: Graph): number;
  /** Whether it is a weight, or a value of the graphs that are running. */
  isBorrowed(tensor: Tensor): boolean;
  /** One that is new for each call and each run. */
  seed(): Tensor;
}

export type Result = Tensor | Item;

/** One of ONNX's ops, written in ours. It may return its inputs. A fused rule gives undefined for shapes that it does not take. */
export type Rule = (node: Call) => Result | readonly Result[] | undefined;
export type Rules = Readonly<Record<string, Rule>>;

export function itemsOf(results: Result | readonly Result[]): Item[] {
  return (Array.isArray(results) ? (results as Result[]) : [results as Result]).map((each) =>
    isTensor(each) ? new Value(each) : each,
  );
}

/** An input in the order that it is stored in. */
export interface AsStored {
  readonly x: Tensor;
  readonly order: Order;
  /** Where an axis of the model's, which may be negative, lies in `x`. */
  readonly at: (axis: number) => number;
  /** A result whose axes are in the same order. */
  readonly wrap: (y: Tensor) => Value;
}

const isNumber = (value: unknown): boolean => typeof value === 'number';
const isString = (value: unknown): boolean => typeof value === 'string';

export class Call {
  constructor(
    readonly ctx: Context,
    readonly runner: Runner,
    readonly node: Node,
    readonly inputs: readonly (Item | undefined)[],
  ) {}

  get opset(): number {
    return this.node.opset;
  }

  /** The same node with other inputs, for a rule that builds on another. */
  with(inputs: readonly (Result | undefined)[]): Call {
    return new Call(
      this.ctx,
      this.runner,
      this.node,
      inputs.map((input) => (isTensor(input) ? new Value(input) : input)),
    );
  }

  has(input: number): boolean {
    return this.inputs[input] !== undefined;
  }

  wants(output: number): boolean {
    return this.node.outputs[output] !== undefined;
  }

  value(input: number): Value {
    const item = this.inputs[input];
    if (item instanceof Value) return item;
    throw invalid(`input ${input} is ${item ? 'a sequence' : 'missing'}, but must be a tensor.`);
  }

  sequence(input: number): readonly Value[] {
    const item = this.inputs[input];
    if (item instanceof Sequence) return item.values;
    throw invalid(`input ${input} must be a sequence.`);
  }

  /** @param order Default: the model's. */
  tensor(input: number, order?: Order): Tensor {
    const value = this.value(input);
    if (!value.known || !order) return this.tensorOf(value, order);
    return this.derive([input], (x) => arrange(x, undefined, order), `in order ${order.join()}`);
  }

  tensorOf({ known, tensor, order: from }: Value, order?: Order): Tensor {
    return arrange(known ? this.runner.upload(this.ctx, known) : tensor!, from, order);
  }

  optional(input: number): Tensor | undefined {
    return this.has(input) ? this.tensor(input) : undefined;
  }

  /** For an input of one element, beside a tensor of its dtype: a JavaScript value if it is known, which a kernel can take in. */
  literal(input: number): Operand | undefined {
    const value = this.value(input);
    if (!value.known || sizeOf(value.shape) !== 1) return undefined;
    return value.dtype === 'bool' ? value.data[0] === 1 : value.data[0];
  }

  asStored(input: number): AsStored {
    const value = this.value(input);
    const order = value.order ?? count(value.rank);
    return {
      x: this.tensor(input, value.order),
      order,
      at: (axis) => order.indexOf(normalizeAxis(axis, value.rank)),
      wrap: (y) => new Value(y, order),
    };
  }

  /**
   * `compute` of some inputs. If they are weights it runs once, on the host, and only its result goes to the device.
   * @param key Tells apart the calls that one node makes for the same inputs.
   */
  derive(inputs: readonly number[], compute: (...tensors: Tensor[]) => Tensor, key = ''): Tensor {
    const { constants } = this.runner;
    const values = inputs.map((input) => this.value(input));
    const stored = values.map(({ known }) => known!);
    const onHost = (ctx: Context): Tensor[] => [compute(...stored.map((each) => constants.tensorOf(ctx, each)))];
    const isKnown = stored.every(Boolean) && !constants.isHost(this.ctx);
    const folded = isKnown ? constants.fold(this.node, `${inputs.join()} ${key}`, stored, onHost) : undefined;
    return folded ? this.runner.upload(this.ctx, folded[0]) : compute(...values.map((value) => this.tensorOf(value)));
  }

  /** The elements of an input that decides a shape. */
  numbers(input: number): number[] {
    const value = this.value(input);
    if (!value.known) return this.runner.read(this.tensorOf(value), this.node.inputs[input]);
    checkArray('the values of an input', sizeOf(value.shape));
    return Array.from(value.data as ArrayLike<unknown>, Number);
  }

  /** @param absent The result if the input is left out. Without it, the input is required. */
  number(input: number, absent?: number): number {
    if (absent !== undefined && !this.has(input)) return absent;
    const values = this.numbers(input);
    if (values.length === 1) return values[0];
    throw invalid(`input ${input} has ${values.length} elements, but must have one.`);
  }

  /** A list that earlier operator sets give as an attribute, and later ones as an input. */
  list(input: number, attribute: string): readonly number[] | undefined {
    return this.has(input) ? this.numbers(input) : this.ints(attribute);
  }

  /** An int or a float. @param absent The default. Without one, the attribute is required. */
  attr(name: string, absent?: number): number {
    return this.#attribute(name, 'a number', isNumber, absent);
  }

  /** A size or a number of parts. */
  count(name: string, absent?: number): number {
    const value = this.attr(name, absent);
    if (Number.isInteger(value) && value > 0 && value < 2 ** 31) return value;
    throw invalid(`attribute ${name} is ${value}, but must be a whole number from 1 to ${2 ** 31 - 1}.`);
  }

  flag(name: string, absent = false): boolean {
    return this.attr(name, +absent) !== 0;
  }

  /** The attribute `axis`, counted from the front of input 0. */
  axis(absent?: number): number {
    return normalizeAxis(this.attr('axis', absent), this.value(0).rank);
  }

  /** A list of ints or floats. */
  ints(name: string): readonly number[] | undefined {
    return this.#list(name, 'numbers', isNumber);
  }

  texts(name: string): readonly string[] | undefined {
    return this.#list(name, 'strings', isString);
  }

  text(name: string): string {
    return this.#attribute(name, 'a string', isString);
  }

  /** One of some strings, of which the first is the default. */
  choice<Option extends string>(name: string, ...options: Option[]): Option {
    const value = this.#attribute<Option>(name, 'a string', isString, options[0]);
    if (options.includes(value)) return value;
    throw new StatusError('UNIMPLEMENTED', `${name} = ${show(value)} is not supported. Use ${options.join(', ')}.`);
  }

  /** An element type, which 0 leaves unset. */
  dtype(name: string, absent?: ValueType): ValueType {
    const type = this.attr(name, absent && 0);
    return type === 0 && absent ? absent : dtypeOf(type);
  }

  stored(name: string): Value | undefined {
    if (!this.node.attributes.has(name)) return undefined;
    return new Value(
      this.#attribute<Stored>(name, 'a tensor', (value) => typeof value === 'object' && 'spec' in value),
    );
  }

  graph(name: string): Graph {
    return this.#attribute(name, 'a graph', (value) => value instanceof Graph);
  }

  #list<T>(name: string, kind: string, isItem: (item: unknown) => boolean): readonly T[] | undefined {
    if (!this.node.attributes.has(name)) return undefined;
    return this.#attribute<T[]>(name, `a list of ${kind}`, (value) => Array.isArray(value) && value.every(isItem));
  }

  #attribute<T>(name: string, kind: string, accepts: (value: Attribute) => boolean, absent?: T): T {
    const value = this.node.attributes.get(name);
    if (value === undefined ? absent !== undefined : accepts(value)) return (value as T | undefined) ?? absent!;
    throw invalid(`attribute ${name} is ${value === undefined ? 'missing' : 'of another kind'}, but must be ${kind}.`);
  }
}
