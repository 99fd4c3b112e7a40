// tensoryard/testing/vitest: importing it adds the placement matchers to vitest's `expect`.
import type {} from 'vitest';
import { StatusError, type DeviceRef, type Tensor } from '../sdk/index.js';
import type { Recording } from './placement/recording.js';
import {
  communicates,
  hasLayout,
  isOnDevice,
  leaksNothing,
  makesNoCopies,
  runsOn,
  type CommunicationOptions,
  type ExpectedLayout,
  type RunOnOptions,
} from './placement/verdicts.js';

export interface PlacementMatchers<Result = void> {
  /** For a tensor or a variable. `device` may be partial: `GPU` is any GPU. */
  toBeOnDevice(device: DeviceRef): Result;
  /** For a recording: every op ran on one of `devices`, or passed through it. */
  toRunOn(devices: DeviceRef | readonly DeviceRef[], options?: RunOnOptions): Result;
  /** For a recording: no tensor was copied from one device to another. */
  toMakeNoCopies(): Result;
  /** For a recording: the block freed or returned all that it made. */
  toLeakNothing(): Result;
  /** For a tensor or a variable on a mesh. */
  toHaveLayout(layout: ExpectedLayout): Result;
  /** For a recording or an explanation: its collectives are within `options`. Without those, there is at least one. */
  toCommunicate(options?: CommunicationOptions): Result;
}

declare module 'vitest' {
  // eslint-disable-next-line @typescript-eslint/no-empty-object-type -- merges with vitest's own declaration
  interface Matchers<T> extends PlacementMatchers<T> {}
}

const { expect } = await import('vitest').catch((cause: unknown) => {
  if ((cause as { code?: unknown }).code !== 'ERR_MODULE_NOT_FOUND') throw cause;
  const message = 'tensoryard/testing/vitest needs vitest. Run: npm install --save-dev vitest';
  throw new StatusError('FAILED_PRECONDITION', message, { cause });
});

expect.extend({
  toBeOnDevice: (value: Tensor, device: DeviceRef) => isOnDevice('toBeOnDevice', value, device),
  toRunOn: (recording: Recording, devices: DeviceRef | readonly DeviceRef[], options?: RunOnOptions) =>
    runsOn('toRunOn', recording, devices, options),
  toMakeNoCopies: (recording: Recording) => makesNoCopies('toMakeNoCopies', recording),
  toLeakNothing: (recording: Recording) => leaksNothing('toLeakNothing', recording),
  toHaveLayout: (value: Tensor, layout: ExpectedLayout) => hasLayout('toHaveLayout', value, layout),
  toCommunicate: (subject: Recording, options?: CommunicationOptions) =>
    communicates('toCommunicate', subject, options),
});
