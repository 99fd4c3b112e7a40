// ONNX's messages, under the field names of its onnx.proto. Decoding skips the fields that are not here.
import type { Int64 } from '../../formats/tensorflow/index.js';
import type { ValueType } from '../../sdk/index.js';
import { Codec } from '../importer/index.js';

/** A tensor stays a view of the file until it is needed, so it is declared as `bytes`: those of a TensorProto. */
const SCHEMA = `
message StringEntry { string key = 1; string value = 2; }
message OperatorSetIdProto { string domain = 1; int64 version = 2; }
message TensorProto {
  repeated int64 dims = 1;
  int32 data_type = 2;
  string name = 8;
  optional bytes raw_data = 9;
  repeated StringEntry external_data = 13;
  int32 data_location = 14;
}
message SparseTensorProto { bytes values = 1; bytes indices = 2; repeated int64 dims = 3; }
message TypeProto {
  message Dimension { optional int64 dim_value = 1; string dim_param = 2; }
  message Shape { repeated Dimension dim = 1; }
  message Tensor { int32 elem_type = 1; Shape shape = 2; }
  Tensor tensor_type = 1;
}
message ValueInfoProto { string name = 1; TypeProto type = 2; }
message AttributeProto {
  string name = 1;
  optional float f = 2;
  optional int64 i = 3;
  optional bytes s = 4;
  optional bytes t = 5;
  GraphProto g = 6;
  repeated float floats = 7;
  repeated int64 ints = 8;
  repeated bytes strings = 9;
  int32 type = 20;
  string ref_attr_name = 21;
  SparseTensorProto sparse_tensor = 22;
}
message NodeProto {
  repeated string input = 1;
  repeated string output = 2;
  string name = 3;
  string op_type = 4;
  repeated AttributeProto attribute = 5;
  string domain = 7;
  string overload = 8;
}
message GraphProto {
  repeated NodeProto node = 1;
  string name = 2;
  repeated bytes initializer = 5;
  repeated ValueInfoProto input = 11;
  repeated ValueInfoProto output = 12;
  repeated SparseTensorProto sparse_initializer = 15;
}
message FunctionProto {
  string name = 1;
  repeated string input = 4;
  repeated string output = 5;
  repeated NodeProto node = 7;
  repeated OperatorSetIdProto opset_import = 9;
  string domain = 10;
  repeated AttributeProto attribute_proto = 11;
  string overload = 13;
}
message ModelProto {
  int64 ir_version = 1;
  string producer_name = 2;
  GraphProto graph = 7;
  repeated OperatorSetIdProto opset_import = 8;
  repeated StringEntry metadata_props = 14;
  repeated FunctionProto functions = 25;
}`;

export const codec = new Codec(SCHEMA, 'an ONNX model', 'Copy or download it again, or export the model again.');

/** A protocol buffer is under 2 GiB. */
export const MAX_MODEL_BYTES = 2 ** 31 - 1;

/** ONNX's element types, by their numbers. Those that we have go by our names. */
export const ELEMENT_TYPES = [
  ...['undefined', 'float32', 'uint8', 'int8', 'uint16', 'int16', 'int32', 'int64', 'string', 'bool', 'float16'],
  ...['float64', 'uint32', 'uint64', 'complex64', 'complex128', 'bfloat16', 'float8e4m3fn', 'float8e4m3fnuz'],
  ...['float8e5m2', 'float8e5m2fnuz', 'uint4', 'int4', 'float4e2m1', 'float8e8m0', 'uint2', 'int2'],
];

export const elementTypeOf = (dtype: ValueType): number => ELEMENT_TYPES.indexOf(dtype);

/** The values of an attribute's `type`, by the field that then holds its value. */
export const ATTRIBUTE_TYPES = {
  f: 1,
  i: 2,
  s: 3,
  t: 4,
  g: 5,
  floats: 6,
  ints: 7,
  strings: 8,
  sparse_tensor: 11,
} as const;

export interface StringEntry {
  readonly key: string;
  readonly value: string;
}

export interface OperatorSetIdProto {
  readonly domain: string;
  readonly version: Int64;
}

/** Without the lists of values, which are read straight from the bytes. */
export interface TensorProto {
  readonly dims: readonly Int64[];
  readonly data_type: number;
  readonly name: string;
  readonly raw_data?: Uint8Array | null;
  readonly external_data?: readonly StringEntry[];
  readonly data_location?: number;
}

export interface SparseTensorProto {
  readonly values: Uint8Array;
  readonly indices: Uint8Array;
  readonly dims: readonly Int64[];
}

export interface ValueInfoProto {
  readonly name: string;
  /** `tensor_type` is missing for a sequence, a map or an optional. */
  readonly type?: {
    readonly tensor_type?: {
      readonly elem_type: number;
      readonly shape?: {
        readonly dim: readonly { readonly dim_value?: Int64 | null; readonly dim_param?: string }[];
      } | null;
    } | null;
  } | null;
}

export interface AttributeProto {
  readonly name: string;
  readonly type: number;
  readonly f?: number | null;
  readonly i?: Int64 | null;
  readonly s?: Uint8Array | null;
  readonly t?: Uint8Array | null;
  readonly g?: GraphProto | null;
  readonly floats?: readonly number[];
  readonly ints?: readonly Int64[];
  readonly strings?: readonly Uint8Array[];
  readonly sparse_tensor?: SparseTensorProto | null;
  /** In a function's body: the attribute of the call that gives the value. */
  readonly ref_attr_name?: string;
}

export interface NodeProto {
  /** An empty name leaves an optional input or output out. */
  readonly input: readonly string[];
  readonly output: readonly string[];
  readonly name?: string;
  readonly op_type: string;
  readonly attribute: readonly AttributeProto[];
  readonly domain?: string;
  readonly overload?: string;
}

export interface GraphProto {
  readonly name: string;
  readonly node: readonly NodeProto[];
  readonly initializer: readonly Uint8Array[];
  readonly sparse_initializer?: readonly SparseTensorProto[];
  readonly input: readonly ValueInfoProto[];
  readonly output: readonly ValueInfoProto[];
}

export interface FunctionProto {
  readonly name: string;
  readonly domain: string;
  readonly overload: string;
  readonly input: readonly string[];
  readonly output: readonly string[];
  /** Defaults. */
  readonly attribute_proto: readonly AttributeProto[];
  readonly node: readonly NodeProto[];
  readonly opset_import: readonly OperatorSetIdProto[];
}

export interface ModelProto {
  readonly ir_version: Int64;
  readonly producer_name?: string;
  readonly graph: GraphProto | null;
  readonly opset_import: readonly OperatorSetIdProto[];
  readonly metadata_props?: readonly StringEntry[];
  readonly functions?: readonly FunctionProto[];
}
