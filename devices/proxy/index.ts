// What worker devices and clusters share: the proxy of a device that lives elsewhere. It is no entry of the package.
export { CallMemo, countUp, idOf, packSpec, type PackedSpec, type RunRequest } from './calls.js';
export { buffersToMove, DeviceProxy, MAX_REMEMBERED, type CommandOf } from './proxy.js';
export type { CommandOptions, Reply, Transport } from './transport.js';
