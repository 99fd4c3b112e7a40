// Writes small ONNX models, and reads ONNX's tensor files, with a schema of the tests' own.
import protobuf from 'protobufjs';
import { allocate, decodeData, encodeData, viewOf, type Context, type Tensor } from 'tensoryard';
import { expect } from 'vitest';

const { root } = protobuf.parse(
  `syntax = "proto2";
  message Entry { optional string key = 1; optional string value = 2; }
  message Opset { optional string domain = 1; optional int64 version = 2; }
  message Tensor {
    repeated int64 dims = 1; optional int32 data_type = 2; repeated float float_data = 4 [packed = true];
    repeated int32 int32_data = 5 [packed = true]; repeated bytes string_data = 6; repeated int64 int64_data = 7;
    optional string name = 8; optional bytes raw_data = 9; repeated double double_data = 10 [packed = true];
    repeated Entry external_data = 13; optional int32 data_location = 14;
  }
  message Sparse { optional Tensor values = 1; optional Tensor indices = 2; repeated int64 dims = 3; }
  message Dim { optional int64 dim_value = 1; optional string dim_param = 2; }
  message Shape { repeated Dim dim = 1; }
  message TensorType { optional int32 elem_type = 1; optional Shape shape = 2; }
  message Type { optional TensorType tensor_type = 1; }
  message Info { optional string name = 1; optional Type type = 2; }
  message Attribute {
    optional string name = 1; optional float f = 2; optional int64 i = 3; optional bytes s = 4; optional Tensor t = 5;
    optional Graph g = 6; repeated float floats = 7; repeated int64 ints = 8; repeated bytes strings = 9;
    optional int32 type = 20; optional string ref_attr_name = 21;
  }
  message Node {
    repeated string input = 1; repeated string output = 2; optional string name = 3; optional string op_type = 4;
    repeated Attribute attribute = 5; optional string domain = 7;
  }
  message Graph {
    repeated Node node = 1; optional string name = 2; repeated Tensor initializer = 5; repeated Info input = 11;
    repeated Info output = 12; repeated Sparse sparse_initializer = 15;
  }
  message Function {
    optional string name = 1; repeated string input = 4; repeated string output = 5; repeated string attribute = 6;
    repeated Node node = 7; repeated Opset opset_import = 9; optional string domain = 10; repeated Attribute attribute_proto = 11;
  }
  message Model {
    optional int64 ir_version = 1; optional string producer_name = 2; optional Graph graph = 7; repeated Opset opset_import = 8;
    repeated Entry metadata_props = 14; repeated Function functions = 25;
  }`,
  { keepCase: true },
);

export const TYPES: Record<string, number> = {
  ...{ float32: 1, uint8: 2, int8: 3, uint16: 4, int32: 6, int64: 7, string: 8, bool: 9 },
  ...{ float16: 10, float64: 11, bfloat16: 16 },
};

/** 16-bit floats are numbers. */
export interface Values {
  readonly dtype: any;
  readonly shape: readonly number[];
  readonly data: any;
}

export function values(dtype: string, shape: readonly number[], data: ArrayLike<any> | ((i: number) => any)): Values {
  const size = shape.reduce((a, b) => a * b, 1);
  const list = Array.from({ length: size }, (_, i) => (typeof data === 'function' ? data(i) : data[i]));
  const array: any = allocate(/float16/.test(dtype) ? 'float32' : (dtype as any), size);
  list.forEach((value, i) => (array[i] = dtype === 'int64' ? BigInt(value) : value));
  return { dtype, shape, data: decodeData(dtype as any, encodeData(dtype as any, array)) };
}

export const ints = (...list: number[]): Values => values('int64', [list.length], list);
export const scalar = (value: number, dtype = 'float32'): Values => values(dtype, [], [value]);
/** Spread over -scale to scale, and the same for the same seed. */
export const floats = (shape: number[], seed = 1, scale = 1, dtype = 'float32'): Values =>
  values(dtype, shape, (i) => scale * Math.sin(seed * 12.9898 + i * i * 0.7311 + i));

export function tensorProto({ dtype, shape, data }: Values, name?: string): any {
  const head = { name, dims: shape, data_type: TYPES[dtype] };
  if (dtype === 'string') return { ...head, string_data: data.map((text: string) => Buffer.from(text)) };
  const { buffer, byteOffset, byteLength } = encodeData(dtype, data) as Uint8Array;
  return { ...head, raw_data: Buffer.from(buffer, byteOffset, byteLength) };
}

export function readTensorFile(bytes: Uint8Array): Values {
  const proto: any = root.lookupType('Tensor').decode(bytes);
  const dtype: any = Object.keys(TYPES).find((name) => TYPES[name] === proto.data_type);
  const shape = proto.dims.map(Number);
  if (dtype === 'string') return { dtype, shape, data: proto.string_data.map(String) };
  const size = shape.reduce((a: number, b: number) => a * b, 1);
  if (proto.raw_data.length > 0)
    return { dtype, shape, data: decodeData(dtype, viewOf(dtype, new Uint8Array(proto.raw_data).buffer, 0, size)) };
  const data: any = allocate(dtype, size);
  data.set([
    ...proto.float_data,
    ...proto.int32_data,
    ...proto.double_data,
    ...proto.int64_data.map((each: any) => BigInt(String(each))),
  ]);
  return { dtype, shape, data: decodeData(dtype, data) };
}

/** A float attribute. Other numbers are ints. */
export const float = (value: number | number[]) =>
  Array.isArray(value) ? { type: 6, floats: value } : { type: 1, f: value };

export function attribute(name: string, value: any): any {
  if (typeof value === 'number') return { name, type: 2, i: value };
  if (typeof value === 'string') return { name, type: 3, s: Buffer.from(value) };
  if (Array.isArray(value))
    return typeof value[0] === 'string'
      ? { name, type: 8, strings: value.map((text) => Buffer.from(text)) }
      : { name, type: 7, ints: value };
  if (value.dtype) return { name, type: 4, t: tensorProto(value) };
  return value.node ? { name, type: 5, g: value } : { name, ...value };
}

/** As in `node('y = Relu(x)')` or `node('a, b = com.microsoft.Op(x, , z)', { axis: 1 })`. */
export function node(text: string, attributes: Record<string, any> = {}): any {
  const [, outputs, domain, op_type, inputs] = /^(.*?) = (?:(.*)\.)?(\w+)\((.*)\)$/.exec(text)!;
  const names = (list: string) => (list === '' ? [] : list.split(',').map((name) => name.trim()));
  const attribute_ = Object.entries(attributes).map(([name, value]) => attribute(name, value));
  return { op_type, domain, input: names(inputs), output: names(outputs), attribute: attribute_ };
}

type Declared = Record<string, string | { dtype: string; shape?: readonly number[] }>;

export interface GraphParts {
  readonly inputs?: Declared;
  readonly outputs: Declared | string[];
  readonly weights?: Record<string, Values | object>;
  readonly nodes: (string | object)[];
  readonly sparse?: object[];
}

function infosOf(declared: Declared | string[]): any[] {
  if (Array.isArray(declared)) return declared.map((name) => ({ name }));
  return Object.entries(declared).map(([name, given]) => {
    const { dtype, shape } = typeof given === 'string' ? { dtype: given, shape: undefined } : given;
    const dim = shape?.map((length, axis) => (length < 0 ? { dim_param: `${name}${axis}` } : { dim_value: length }));
    return { name, type: { tensor_type: { elem_type: TYPES[dtype], shape: dim && { dim } } } };
  });
}

export function graph({ inputs = {}, outputs, weights = {}, nodes, sparse }: GraphParts): any {
  return {
    name: 'graph',
    node: nodes.map((each) => (typeof each === 'string' ? node(each) : each)),
    input: infosOf(inputs),
    output: infosOf(outputs),
    initializer: Object.entries(weights).map(([name, each]) =>
      'dtype' in each ? tensorProto(each as Values, name) : { name, ...each },
    ),
    sparse_initializer: sparse,
  };
}

export interface ModelParts extends GraphParts {
  readonly opset?: number;
  readonly producer?: string;
  readonly functions?: object[];
  readonly metadata?: Record<string, string>;
}

export function model({ opset = 21, producer, functions, metadata = {}, ...parts }: ModelParts): Uint8Array {
  const opset_import = [
    { domain: '', version: opset },
    ...['com.microsoft', 'local'].map((domain) => ({ domain, version: 1 })),
  ];
  const metadata_props = Object.entries(metadata).map(([key, value]) => ({ key, value }));
  return root
    .lookupType('Model')
    .encode({ ir_version: 10, producer_name: producer, graph: graph(parts), opset_import, functions, metadata_props })
    .finish();
}

export const mapValues = <T, U>(object: Record<string, T>, map: (value: T, name: string) => U): Record<string, U> =>
  Object.fromEntries(Object.entries(object).map(([name, value]) => [name, map(value, name)]));

export const tensorOf = (ctx: Context, { dtype, shape, data }: Values): Tensor => ctx.tensor(data, { dtype, shape });

/** How `actual` differs from `expected`, if it does. */
export function differenceOf(actual: Values, expected: Values, rtol: number, atol: number): string | undefined {
  const specOf = ({ dtype, shape }: Values) => `${dtype}[${shape.join()}]`;
  if (specOf(actual) !== specOf(expected)) return `it is ${specOf(actual)}, not ${specOf(expected)}`;
  const isFloat = actual.dtype.includes('float');
  for (let i = 0; i < expected.data.length; i++) {
    const [got, wanted] = [actual.data[i], expected.data[i]];
    const isClose = isFloat && Number.isFinite(wanted) && Math.abs(got - wanted) <= atol + rtol * Math.abs(wanted);
    if (!(isClose || got === wanted || Object.is(got, wanted))) return `element ${i} is ${got}, not ${wanted}`;
  }
  return undefined;
}

export const read = async (tensor: Tensor): Promise<Values> => ({
  dtype: tensor.dtype,
  shape: tensor.shape,
  data: await tensor.data(),
});

export async function expectResults(
  results: Record<string, Tensor>,
  expected: Record<string, Values>,
  tolerance = 1e-4,
): Promise<void> {
  expect(Object.keys(results).sort()).toEqual(Object.keys(expected).sort());
  for (const [name, wanted] of Object.entries(expected))
    expect(differenceOf(await read(results[name]), wanted, tolerance, tolerance), name).toBeUndefined();
}
