// The part of TensorFlow's protocol buffers that graphs need. Decoding skips the fields that are not here.
import { asBuffer, loadProtobuf, parseSchema } from '../protobuf/index.js';

// DataType is an enum, which travels as an int32.
export const CORE = `
message TensorShapeProto {
  message Dim { int64 size = 1; }
  repeated Dim dim = 2;
  bool unknown_rank = 3;
}
message TensorProto {
  int32 dtype = 1;
  TensorShapeProto tensor_shape = 2;
  bytes tensor_content = 4;
  repeated float float_val = 5;
  repeated double double_val = 6;
  repeated int32 int_val = 7;
  repeated bytes string_val = 8;
  repeated int64 int64_val = 10;
  repeated bool bool_val = 11;
  repeated int32 half_val = 13;
}
message AttrValue {
  message ListValue {
    repeated bytes s = 2;
    repeated int64 i = 3;
    repeated float f = 4;
    repeated bool b = 5;
    repeated int32 type = 6;
    repeated TensorShapeProto shape = 7;
    repeated NameAttrList func = 9;
  }
  oneof value {
    ListValue list = 1;
    bytes s = 2;
    int64 i = 3;
    float f = 4;
    bool b = 5;
    int32 type = 6;
    TensorShapeProto shape = 7;
    TensorProto tensor = 8;
    string placeholder = 9;
    NameAttrList func = 10;
  }
}
message NameAttrList { string name = 1; map<string, AttrValue> attr = 2; }
message NodeDef {
  string name = 1;
  string op = 2;
  repeated string input = 3;
  string device = 4;
  map<string, AttrValue> attr = 5;
}
message OpDef {
  message ArgDef { string name = 1; int32 type = 3; }
  string name = 1;
  repeated ArgDef input_arg = 2;
  repeated ArgDef output_arg = 3;
  bool is_stateful = 17;
  repeated string control_output = 20;
}
message FunctionDef {
  OpDef signature = 1;
  repeated NodeDef node_def = 3;
  map<string, string> ret = 4;
  map<string, AttrValue> attr = 5;
  map<string, string> control_ret = 6;
}
message FunctionDefLibrary { repeated FunctionDef function = 1; }
message VersionDef { int32 producer = 1; int32 min_consumer = 2; }
message GraphDef { repeated NodeDef node = 1; FunctionDefLibrary library = 2; VersionDef versions = 4; }
`;

export interface MessageCodec<Message> {
  readonly encode: (message: Message) => Buffer;
  /** The message's `bytes` fields are views of the argument. It throws a plain Error if that is malformed. */
  readonly decode: (bytes: Uint8Array) => Message;
}

export type Schema = <Message>(name: string) => MessageCodec<Message>;

/**
 * Loads protobufjs, and gives the codec of each message by name.
 * @param user The function that needs it, for the error if protobufjs is not installed.
 * @param extension More messages, in proto3 text without a header. They may use the core ones.
 */
export function loadSchema(user: string, extension = ''): Schema {
  const root = parseSchema(loadProtobuf(user), CORE + extension);
  return <Message>(name: string): MessageCodec<Message> => {
    const type = root.lookupType(name);
    return {
      encode: (message) => asBuffer(type.encode(message as object).finish(true)),
      decode: (bytes) => type.decode(asBuffer(bytes)) as Message,
    };
  };
}
