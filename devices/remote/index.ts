// tensoryard/devices/remote: the devices of stock TensorFlow servers, driven over gRPC.
export type { RemoteAttr } from './attrs.js';
export type { ExecuteOptions } from './by-name.js';
export { connectCluster, type Cluster, type ClusterOptions, type TaskInfo } from './cluster.js';
export {
  connectCoordination,
  type BarrierOptions,
  type CallOptions,
  type Coordination,
  type CoordinationOptions,
  type TaskState,
} from './coordination.js';
export { serverScript, startLocalCluster, type LocalCluster, type LocalClusterOptions } from './local.js';
export type { ClusterSpec } from './spec.js';
