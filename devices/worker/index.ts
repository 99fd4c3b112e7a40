// tensoryard/devices/worker: any device on a thread or in a process of its own, and the channel that it is built on.
export type { Reply } from '../../kit/index.js';
export { reserveAddressSpace } from './address-space.js';
export { Channel, type ChannelHost, type ChannelOptions, type SendOptions } from './channel.js';
export { decode, encode, packAttrs, unpackAttrs } from './codec.js';
export { beforeStop, isStopping, uninterrupted } from './exit-gate.js';
export { processLock } from './lock.js';
export { processDevice, type ProcessOptions } from './process/device.js';
export { dataOf, isTiming, serve, type ServeOptions, type Server } from './serve.js';
export { spinWhile, waitForTicket } from './signals.js';
export { threadModule, type ThreadTask } from './thread.js';
export type { Notices } from './transport.js';
export { THREAD_OPTIONS, workerDevice, type WorkerOptions } from './device.js';
