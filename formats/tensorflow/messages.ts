// TensorFlow's core messages as plain objects, under the field names of its .proto files.

/** A 64-bit field. Decoding gives the two halves, or a number. */
export type Int64 = number | { readonly low: number; readonly high: number };

export interface TensorShapeProto {
  readonly dim?: readonly { readonly size?: Int64 }[];
  readonly unknown_rank?: boolean;
}

export interface TensorProto {
  readonly dtype?: number;
  readonly tensor_shape?: TensorShapeProto | null;
  readonly tensor_content?: Uint8Array;
  readonly float_val?: readonly number[];
  readonly double_val?: readonly number[];
  readonly int_val?: readonly number[];
  readonly string_val?: readonly Uint8Array[];
  readonly int64_val?: readonly Int64[];
  readonly bool_val?: readonly boolean[];
  /** The bits of float16 or bfloat16 values. */
  readonly half_val?: readonly number[];
}

export interface NameAttrList {
  readonly name: string;
  readonly attr?: AttrMap;
}

export interface ListValue {
  readonly s?: readonly Uint8Array[];
  readonly i?: readonly Int64[];
  readonly f?: readonly number[];
  readonly b?: readonly boolean[];
  readonly type?: readonly number[];
  readonly shape?: readonly TensorShapeProto[];
  readonly func?: readonly NameAttrList[];
}

export interface AttrValue {
  /** After decoding, the name of the field that is set. */
  readonly value?: Exclude<keyof AttrValue, 'value'>;
  readonly list?: ListValue;
  readonly s?: Uint8Array;
  readonly i?: Int64;
  readonly f?: number;
  readonly b?: boolean;
  readonly type?: number;
  readonly shape?: TensorShapeProto;
  readonly tensor?: TensorProto;
  readonly placeholder?: string;
  readonly func?: NameAttrList;
}

export type AttrMap = Readonly<Record<string, AttrValue>>;

export interface NodeDef {
  readonly name: string;
  readonly op: string;
  readonly input: readonly string[];
  readonly device?: string;
  readonly attr: AttrMap;
}

export interface ArgDef {
  readonly name: string;
  readonly type?: number;
}

export interface OpDef {
  readonly name: string;
  readonly input_arg: readonly ArgDef[];
  readonly output_arg: readonly ArgDef[];
  readonly is_stateful?: boolean;
  readonly control_output?: readonly string[];
}

export interface FunctionDef {
  readonly signature: OpDef | null;
  readonly node_def: readonly NodeDef[];
  readonly ret: Readonly<Record<string, string>>;
  readonly attr?: AttrMap;
  readonly control_ret?: Readonly<Record<string, string>>;
}

export interface GraphDef {
  readonly node: readonly NodeDef[];
  readonly library?: { readonly function: readonly FunctionDef[] } | null;
  readonly versions?: { readonly producer?: number; readonly min_consumer?: number } | null;
}

export function fromInt64(value: Int64 = 0): bigint {
  return typeof value === 'number' ? BigInt(value) : (BigInt(value.high | 0) << 32n) | BigInt(value.low >>> 0);
}

export function toInt64(value: bigint): Int64 {
  return { low: Number(BigInt.asIntN(32, value)), high: Number(BigInt.asIntN(32, value >> 32n)) };
}
