// tensoryard/devices/worker: any device on a thread of its own, and the channel that it is built on.
export * from './threads.js';
export { workerDevice, type WorkerOptions } from './device.js';
/** @internal */
export { THREAD_OPTIONS } from './device.js';
/** @internal */
export { builtInWorkerDevice, statusFromProcess } from './built-in.js';
