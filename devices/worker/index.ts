// tensoryard/devices/worker: the transport between the dispatching thread and a device's own.
export { Channel, type ChannelOptions, type Reply, type SendOptions } from './channel.js';
export { decode, encode, packAttrs, unpackAttrs } from './codec.js';
export { dataOf, serve } from './serve.js';
export { spinWhile, waitForTicket } from './signals.js';
export { threadModule, type ThreadTask } from './thread.js';
