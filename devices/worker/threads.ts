// Threads and channels, without `workerDevice`. The CPU device imports this, and every program loads what that imports.
export type { Reply } from '../proxy/index.js';
export { reserveAddressSpace } from './address-space.js';
export { Channel, type ChannelHost, type ChannelOptions, type Notices, type SendOptions } from './channel.js';
export { decode, encode, packAttrs, unpackAttrs } from './codec.js';
export { beforeStop, isStopping, uninterrupted } from './exit-gate.js';
export { processLock } from './lock.js';
export { dataOf, isTiming, serve, type ServeOptions, type Server } from './serve.js';
export { spinWhile, waitForTicket } from './signals.js';
export { threadModule, type ThreadTask } from './thread.js';
