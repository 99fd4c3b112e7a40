// tensoryard/testing: the conformance kit, placement tests, fake devices and the gradient checker.
export * from '../sdk/testing/index.js';
export { checkDevice, type CheckDeviceOptions } from './conformance/check-device.js';
export {
  checkProgram,
  type CheckProgramOptions,
  type ProgramOp,
  type ProgramReport,
} from './conformance/check-program.js';
export * from './conformance/report.js';
export type { Pattern } from './conformance/selection.js';
export * from './fake-device.js';
export * from './placement/assertions.js';
export type { Leak } from './placement/leaks.js';
export * from './placement/recording.js';
