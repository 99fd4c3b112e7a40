// The messages of TensorFlow's worker, eager and coordination services, as of 2.19.1, and the methods that take them.
import * as wire from '../../formats/tensorflow/index.js';

const MESSAGES = `
message Empty {}
message DeviceAttributes {
  string name = 1;
  string device_type = 2;
  int64 memory_limit = 4;
  bytes locality = 5;
  fixed64 incarnation = 6;
  string physical_device_desc = 7;
}
message GetStatusResponse { repeated DeviceAttributes device_attributes = 1; }
message RegisterGraphRequest { GraphDef graph_def = 2; }
message GraphHandle { string graph_handle = 1; }

message JobDef { string name = 1; map<int32, string> tasks = 2; }
message ClusterDef { repeated JobDef job = 1; }
message CoordinatedJob { string name = 1; int32 num_tasks = 2; }
message CoordinationConfig {
  string service_type = 1;
  string service_leader = 2;
  bool enable_health_check = 3;
  int64 cluster_register_timeout_in_ms = 4;
  int64 heartbeat_timeout_in_ms = 5;
  repeated string recoverable_jobs = 9;
  repeated CoordinatedJob coordinated_job_list = 10;
  bool allow_new_incarnation_to_reconnect = 11;
}
message Experimental { string collective_group_leader = 1; CoordinationConfig coordination_config = 23; }
message ConfigProto { Experimental experimental = 16; }
message ServerDef {
  ClusterDef cluster = 1;
  string job_name = 2;
  int32 task_index = 3;
  ConfigProto default_session_config = 4;
  string protocol = 5;
}
message CreateContextRequest {
  ServerDef server_def = 1;
  int64 keep_alive_secs = 3;
  repeated DeviceAttributes cluster_device_attributes = 6;
  fixed64 context_id = 7;
  bool clear_existing_contexts = 10;
}
message ContextRequest { fixed64 context_id = 1; }

message RemoteTensorHandle {
  int64 op_id = 1;
  int32 output_num = 2;
  string device = 3;
  string op_device = 4;
  int32 dtype = 5;
}
message Input { RemoteTensorHandle remote_handle = 1; TensorProto tensor = 2; }
message Operation {
  int64 id = 1;
  string name = 2;
  map<string, AttrValue> attrs = 5;
  string device = 6;
  bool is_function = 9;
  repeated Input op_inputs = 10;
}
message SendTensorOp { int64 op_id = 1; repeated TensorProto tensors = 2; string device_name = 3; }
message RegisterFunctionOp { FunctionDef function_def = 1; }
message RemoveFunctionOp { string function_name = 1; }
message QueueItem {
  RemoteTensorHandle handle_to_decref = 1;
  Operation operation = 2;
  SendTensorOp send_tensor = 3;
  RegisterFunctionOp register_function = 4;
  RemoveFunctionOp remove_function = 8;
}
message EnqueueRequest { fixed64 context_id = 1; repeated QueueItem queue = 3; }
message QueueResponse { repeated TensorShapeProto shape = 1; repeated TensorProto tensor = 2; }
message EnqueueResponse { repeated bytes queue_response = 1; }

message KeyValue { string key = 1; bytes value = 2; }
message InsertKeyValueRequest { KeyValue kv = 1; bool allow_overwrite = 2; }
message KeyRequest { string key = 1; }
message KeyValueResponse { KeyValue kv = 1; }
message KeyValueDirResponse { repeated KeyValue kv = 2; }
message CoordinatedTask { string job_name = 1; int32 task_id = 2; }
message BarrierRequest {
  string barrier_id = 1;
  int64 barrier_timeout_in_ms = 2;
  repeated CoordinatedTask tasks = 3;
  CoordinatedTask source_task = 4;
  int64 counter = 5;
}
message RegisterTaskRequest { fixed64 incarnation = 3; CoordinatedTask source_task = 5; }
message ResetTaskRequest { CoordinatedTask source_task = 1; }
message GetTaskStateRequest { repeated CoordinatedTask source_task = 1; }
message TaskStateInfo { CoordinatedTask task = 1; int32 state = 2; string error_message = 4; }
message GetTaskStateResponse { repeated TaskStateInfo task_state = 1; }
`;

const WORKER = '/tensorflow.WorkerService/';
const EAGER = '/tensorflow.eager.EagerService/';
const COORDINATION = '/tensorflow.CoordinationService/';

/** Each method's service, request and response. None streams: one thread serves all the streams of a server. */
export const METHODS = {
  GetStatus: [WORKER, 'Empty', 'GetStatusResponse'],
  RegisterGraph: [WORKER, 'RegisterGraphRequest', 'GraphHandle'],
  DeregisterGraph: [WORKER, 'GraphHandle', 'Empty'],
  CreateContext: [EAGER, 'CreateContextRequest', 'Empty'],
  KeepAlive: [EAGER, 'ContextRequest', 'Empty'],
  CloseContext: [EAGER, 'ContextRequest', 'Empty'],
  Enqueue: [EAGER, 'EnqueueRequest', 'EnqueueResponse'],
  InsertKeyValue: [COORDINATION, 'InsertKeyValueRequest', 'Empty'],
  GetKeyValue: [COORDINATION, 'KeyRequest', 'KeyValueResponse'],
  TryGetKeyValue: [COORDINATION, 'KeyRequest', 'KeyValueResponse'],
  GetKeyValueDir: [COORDINATION, 'KeyRequest', 'KeyValueDirResponse'],
  DeleteKeyValue: [COORDINATION, 'KeyRequest', 'Empty'],
  Barrier: [COORDINATION, 'BarrierRequest', 'Empty'],
  RegisterTask: [COORDINATION, 'RegisterTaskRequest', 'Empty'],
  ResetTask: [COORDINATION, 'ResetTaskRequest', 'Empty'],
  GetTaskState: [COORDINATION, 'GetTaskStateRequest', 'GetTaskStateResponse'],
} as const;

export type Method = keyof typeof METHODS;

export interface DeviceAttributes {
  readonly name: string;
  readonly device_type: string;
  /** It changes when the server restarts. */
  readonly incarnation: wire.Int64;
  /** Empty for a CPU. */
  readonly physical_device_desc: string;
}

export interface KeyValue {
  readonly key: string;
  readonly value: Uint8Array;
}

export interface QueueResponse {
  readonly shape: readonly wire.TensorShapeProto[];
  readonly tensor: readonly wire.TensorProto[];
}

export interface Responses extends Record<Method, object> {
  GetStatus: { readonly device_attributes: readonly DeviceAttributes[] };
  /** Each is a `QueueResponse`, left undecoded since few are looked at. */
  Enqueue: { readonly queue_response: readonly Uint8Array[] };
  GetKeyValue: { readonly kv: KeyValue };
  TryGetKeyValue: { readonly kv: KeyValue };
  GetKeyValueDir: { readonly kv: readonly KeyValue[] };
  GetTaskState: { readonly task_state: readonly { readonly state: number; readonly error_message: string }[] };
}

let schema: wire.Schema | undefined;
const codecs = new Map<string, wire.MessageCodec<never>>();

export function codecOf<Message = object>(name: string): wire.MessageCodec<Message> {
  schema ??= wire.loadSchema('connectCluster', MESSAGES);
  if (!codecs.has(name)) codecs.set(name, schema(name));
  return codecs.get(name) as unknown as wire.MessageCodec<Message>;
}
