// Placement assertions for any test runner. Each throws Node's AssertionError.
import { AssertionError } from 'node:assert';
import type { DeviceRef, Explanation, Tensor, Variable } from '../../sdk/index.js';
import type { Recording } from './recording.js';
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
  type Verdict,
} from './verdicts.js';

export type { CommunicationOptions, ExpectedLayout, RunOnOptions };

function enforce({ pass, message }: Verdict, stackStartFn: (...args: never[]) => void): void {
  if (!pass) throw new AssertionError({ message: message(), stackStartFn });
}

/** `device` may be partial: `GPU` is any GPU. */
export function assertOnDevice(value: Tensor | Variable, device: DeviceRef): void {
  enforce(isOnDevice('assertOnDevice', value, device), assertOnDevice);
}

/** Every op ran on one of `devices`, or passed through it if that is a wrapper or a group. */
export function assertRunsOn(
  recording: Recording,
  devices: DeviceRef | readonly DeviceRef[],
  options?: RunOnOptions,
): void {
  enforce(runsOn('assertRunsOn', recording, devices, options), assertRunsOn);
}

/** No tensor was copied from one device to another. Literals and reads do not count. */
export function assertNoCopies(recording: Recording): void {
  enforce(makesNoCopies('assertNoCopies', recording), assertNoCopies);
}

/** The block freed or returned every tensor and variable that it made. */
export function assertNoLeaks(recording: Recording): void {
  enforce(leaksNothing('assertNoLeaks', recording), assertNoLeaks);
}

/** A tensor or variable on a mesh is split as `layout` says. */
export function assertLayout(value: Tensor | Variable, layout: ExpectedLayout): void {
  enforce(hasLayout('assertLayout', value, layout), assertLayout);
}

/** The collectives of a recording, or of an explanation, are within `options`. Without those, there is at least one. */
export function assertCommunicates(subject: Recording | Explanation, options?: CommunicationOptions): void {
  enforce(communicates('assertCommunicates', subject, options), assertCommunicates);
}
