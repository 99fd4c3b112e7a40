// tensoryard/devices/worker: any device on a thread of its own, and the transport that it is built on.
export {
  Channel,
  type ChannelHost,
  type ChannelOptions,
  type Notices,
  type Reply,
  type SendOptions,
} from './channel.js';
export { decode, encode, packAttrs, unpackAttrs } from './codec.js';
export { dataOf, isTiming, serve, type ServeOptions, type Server } from './serve.js';
export { spinWhile, waitForTicket } from './signals.js';
export { threadModule, type ThreadTask } from './thread.js';
export { workerDevice, type WorkerOptions } from './proxy.js';
/** @internal */
export { THREAD_OPTIONS } from './proxy.js';
/** @internal */
export { builtInWorkerDevice, statusFromProcess } from './built-in.js';
export { beforeStop, isStopping, uninterrupted } from './exit-gate.js';
export { reserveAddressSpace } from './address-space.js';
export { processLock } from './lock.js';
