// Builds an ONNX model node by node.
import {
  bytesOf,
  encodeData,
  sameShape,
  sizeOf,
  StatusError,
  widen,
  type DType,
  type HostTensor,
  type NumericData,
  type Shape,
  type TensorData,
  type TensorSpec,
  type ValueType,
} from '../../../sdk/index.js';
import {
  ATTRIBUTE_TYPES,
  codec,
  elementTypeOf,
  MAX_MODEL_BYTES,
  type AttributeProto,
  type GraphProto,
  type NodeProto,
  type ValueInfoProto,
} from '../schema.js';

export const OPSET = 21;
const IR_VERSION = 10;

/** ONNX Runtime's CPU provider, which runs whatever the others do not, has these ops for float32 alone. */
const FLOAT32_ONLY = new Set(['AveragePool', 'Conv', 'ConvTranspose', 'Erf', 'Resize']);
/** Other numbers are integers. */
const FLOAT_ATTRIBUTES = new Set(['alpha', 'epsilon']);
/** The start of the name of a node that fails on bad data. The rest says what was wrong. */
const CHECK_NAME = /Name:'check \d+: ([^']*)'/;

/** A tensor of the model. */
export interface Value {
  readonly name: string;
  readonly dtype: DType;
  /** Set where it is known without inference. */
  readonly shape?: Shape;
  /** The values of a constant. */
  readonly data?: TensorData;
  /** The ONNX op that makes it. */
  readonly op?: string;
}

export type Shaped = Value & TensorSpec;
type Attributes = Readonly<Record<string, number | string | readonly number[] | GraphProto>>;

/** ONNX cannot do this call as we define it, or ONNX Runtime has no kernel for it. */
export class Declined extends Error {}

/** What was wrong with the data, if this error of ONNX Runtime's comes from a node that `checked` added. */
export const faultIn = (message: string): string | undefined => CHECK_NAME.exec(message)?.[1];

/** The dtype that arithmetic on `dtype` is done in. Kernels for the smaller ones are few, and differ between versions. */
export const computedAs = (dtype: DType): DType => (dtype === 'uint8' ? 'int32' : widen(dtype));

export class Writer {
  readonly #reserved: ReadonlySet<string>;
  readonly #constants = new Map<string, HostTensor>();
  /** Scalars and lists of integers, by their text, so that each is written once. */
  readonly #literals = new Map<string, Shaped>();
  readonly #used = new Set<string>();
  /** Those of the graph or subgraph that is being written. */
  #nodes: NodeProto[] = [];
  #count = 0;

  /** @param reserved The names of the model's inputs and outputs. */
  constructor(reserved: readonly string[] = []) {
    this.#reserved = new Set(reserved);
  }

  newName(stem: string): string {
    let name = `${stem}_${this.#count++}`;
    while (this.#reserved.has(name)) name += '_';
    return name;
  }

  /** A node with one output. An undefined input is an optional one that is left out. */
  add(op: string, inputs: readonly (Value | undefined)[], attrs: Attributes = {}, dtype = inputs[0]!.dtype): Value {
    return this.addMany(op, inputs, attrs, [dtype])[0];
  }

  addMany(op: string, inputs: readonly (Value | undefined)[], attrs: Attributes, dtypes: readonly DType[]): Value[] {
    if (FLOAT32_ONLY.has(op) && dtypes[0] !== 'float32') throw new Declined();
    const outputs = dtypes.map((dtype) => ({ name: this.newName(op), dtype, op }));
    this.#push(op, inputs, attrs, outputs, outputs[0].name);
    return outputs;
  }

  /** It becomes an initialiser if a node uses it. `data` is borrowed until the model is encoded. */
  constant({ dtype, shape, data }: HostTensor): Shaped {
    const name = this.newName('constant');
    this.#constants.set(name, { dtype, shape, data });
    return { name, dtype, shape, data };
  }

  scalar(value: number, dtype: DType): Shaped {
    return this.#literal(Object.is(value, -0) ? '-0' : String(value), dtype, [], [value]);
  }

  ints(values: readonly number[]): Shaped {
    return this.#literal(`[${values.join()}]`, 'int64', [values.length], values);
  }

  cast(x: Value, dtype: DType): Value {
    if (x.dtype === dtype) return x;
    return { ...this.add('Cast', [x], { to: elementTypeOf(dtype as ValueType) }, dtype), shape: x.shape };
  }

  reshape(x: Value, shape: Shape): Shaped {
    if (x.shape && sameShape(x.shape, shape)) return x as Shaped;
    return { ...this.add('Reshape', [x, this.ints(shape)], { allowzero: 1 }), shape, data: x.data };
  }

  transpose(x: Value, perm: readonly number[]): Value {
    return perm.every((axis, i) => axis === i) ? x : this.add('Transpose', [x], { perm });
  }

  expand(x: Value, shape: Shape): Value {
    if (x.shape && sameShape(x.shape, shape)) return x;
    return this.widened([x], ([wide]) => this.add('Expand', [wide, this.ints(shape)]));
  }

  slice(x: Value, starts: Shape, ends: Shape, steps: Shape = starts.map(() => 1)): Value {
    return this.add('Slice', [x, ...[starts, ends, [...starts.keys()], steps].map((list) => this.ints(list))]);
  }

  /** An op that gives bools. A number stands for a scalar of the other side's dtype. */
  compare(op: string, x: Value, y: Value | number): Value {
    const pair = [x, this.#like(y, x)].map((each) => this.cast(each, computedAs(x.dtype)));
    return this.add(op, pair, {}, 'bool');
  }

  where(condition: Value, x: Value | number, y: Value): Value {
    const dtype = y.dtype === 'bool' ? 'int32' : computedAs(y.dtype);
    const branches = [this.#like(x, y), y].map((each) => this.cast(each, dtype));
    return this.cast(this.add('Where', [condition, ...branches], {}, dtype), y.dtype);
  }

  /** Has `compute` work in the dtype that the inputs are computed as, and gives its result in theirs. */
  widened(inputs: readonly Value[], compute: (wide: Value[]) => Value): Value {
    return this.cast(compute(inputs.map((x) => this.cast(x, computedAs(x.dtype)))), inputs[0].dtype);
  }

  /**
   * `x`, if `isBad` is false everywhere. Otherwise the run fails: ONNX has no assertion, so a Gather is given an index
   * out of range. That node's name holds the `fault`, and so does the engine's error.
   */
  checked(x: Shaped, isBad: Value, fault: string): Shaped {
    const index = this.add('ReduceMax', [this.cast(isBad, 'int32')], { keepdims: 0 });
    const result = { name: this.newName('checked'), dtype: x.dtype, shape: x.shape };
    this.#push('Gather', [this.reshape(x, [1, ...x.shape]), index], {}, [result], `check ${this.#count}: ${fault}`);
    return result;
  }

  /** A graph of the nodes that `write` adds. They may use the values of the graphs around it. */
  graph(inputs: readonly Shaped[], write: () => readonly Shaped[], outputNames?: readonly string[]): GraphProto {
    const outer = this.#nodes;
    const node = (this.#nodes = []);
    // An output must be made by a node of its own graph, and no two may be the same.
    const output = write().map((x, i) => {
      const result = { ...x, name: outputNames?.[i] ?? this.newName('result') };
      this.#push('Identity', [x], {}, [result], this.newName('Identity'));
      return describe(result);
    });
    this.#nodes = outer;
    return { name: this.newName('graph'), node, initializer: [], input: inputs.map(describe), output };
  }

  /** The codec must be loaded. */
  encode(graph: GraphProto): Uint8Array {
    const constants = [...this.#constants].filter(([name]) => this.#used.has(name));
    checkSize(constants.reduce((bytes, [, tensor]) => bytes + bytesOf(tensor), 0));
    const initializer = constants.map(([name, { dtype, shape, data }]) => {
      const { buffer, byteOffset, byteLength } = data as NumericData;
      const raw_data = new Uint8Array(buffer, byteOffset, byteLength);
      return codec.encode('TensorProto', { name, dims: shape, data_type: elementTypeOf(dtype as ValueType), raw_data });
    });
    const bytes = codec.encode('ModelProto', {
      ir_version: IR_VERSION,
      producer_name: 'tensoryard',
      opset_import: [{ domain: '', version: OPSET }],
      graph: { ...graph, initializer },
    });
    checkSize(bytes.length);
    return bytes;
  }

  #push(
    op: string,
    inputs: readonly (Value | undefined)[],
    attrs: Attributes,
    outputs: readonly Value[],
    name: string,
  ): void {
    const input = inputs.map((x) => x?.name ?? '');
    for (const each of input) this.#used.add(each);
    const attribute = Object.entries(attrs).map(attributeOf);
    this.#nodes.push({ name, op_type: op, input, output: outputs.map((y) => y.name), attribute });
  }

  #like(x: Value | number, { dtype }: Value): Value {
    return typeof x === 'number' ? this.scalar(x, dtype) : x;
  }

  #literal(text: string, dtype: DType, shape: Shape, values: readonly number[]): Shaped {
    const key = `${dtype} ${text}`;
    if (!this.#literals.has(key)) {
      const data = dtype === 'int64' ? BigInt64Array.from(values, BigInt) : encodeData(dtype, values);
      this.#literals.set(key, this.constant({ dtype, shape, data }));
    }
    return this.#literals.get(key)!;
  }
}

export const isEmpty = ({ shape }: TensorSpec): boolean => sizeOf(shape) === 0;

/** Whether `x` is a constant whose every element passes. */
export function isKnownTo({ data }: Value, passes: (element: number) => boolean): boolean {
  return data !== undefined && (data as Int32Array).every((element) => passes(Number(element)));
}

function checkSize(bytes: number): void {
  if (bytes <= MAX_MODEL_BYTES) return;
  throw new StatusError(
    'RESOURCE_EXHAUSTED',
    `the model takes ${bytes} bytes, and an ONNX file holds under 2 GiB. Make the largest weights inputs of the function.`,
  );
}

function describe({ name, dtype, shape }: Shaped): ValueInfoProto {
  const dim = shape.map((dim_value) => ({ dim_value }));
  return { name, type: { tensor_type: { elem_type: elementTypeOf(dtype as ValueType), shape: { dim } } } };
}

function attributeOf([name, value]: [string, Attributes[string]]): AttributeProto {
  if (typeof value === 'string') return { name, type: ATTRIBUTE_TYPES.s, s: Buffer.from(value) };
  const field = typeof value === 'number' ? (FLOAT_ATTRIBUTES.has(name) ? 'f' : 'i') : 'node' in value ? 'g' : 'ints';
  return { name, type: ATTRIBUTE_TYPES[field], [field]: value };
}
