// tensoryard/plugins/tfjs: a context as a TF.js backend, and a TF.js backend as a device.
export { registerTfjsBackend, type TfjsBackendOptions, type TfjsBridge } from './backend/register.js';
export type { ForwardedKernel, KernelCalls, TfjsReport } from './backend/report.js';
export { loadTfjsDevice, loadTfjsDevice as default, tfjsDevice, type TfjsDeviceOptions } from './device/index.js';
export type { Tfjs, TfjsTensor } from './types.js';
export type { DistributeOptions } from './backend/batches.js';
