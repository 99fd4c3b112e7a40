// What the dispatching thread and the client's thread say to each other.
import type * as wire from '../../formats/tensorflow/index.js';
import type { PackedSpec, ProxyCommand, RunRequest } from '../../kit/index.js';
import type { Collective, HostTensor, Shape, StatusCode } from '../../sdk/index.js';
import type { TaskSpec } from './spec.js';

export interface Settings {
  readonly tasks: readonly TaskSpec[];
  readonly timeoutMs: number;
  readonly leaseMs: number;
  /** How long to keep trying a task that is not up yet. */
  readonly waitMs: number;
}

/** Messages name a device by its index in the list of these. */
export interface DeviceDescription {
  readonly name: string;
  readonly type: string;
  readonly model: string;
  /** Its position among the tasks. */
  readonly task: number;
}

export type Started =
  | { readonly devices: readonly DeviceDescription[]; readonly figures: SharedArrayBuffer }
  | { readonly refusal: { readonly code: StatusCode; readonly message: string } };

/** The counters that `memory()` reports. Each device has them in shared memory, as doubles that only the client's thread writes. */
export const FIGURES = [
  'tensors',
  'queuedOps',
  'queuedBytes',
  'functions',
  'peakOpId',
  'peakMessageBytes',
  'totalCalls',
  'totalOps',
  'totalBytesSent',
  'totalBytesReceived',
  'totalPeerCopies',
  'totalCollectives',
  'totalEvictions',
] as const;

export const Figure = Object.fromEntries(FIGURES.map((name, i) => [name, i])) as Record<
  (typeof FIGURES)[number],
  number
>;

export function figuresOf(buffer: SharedArrayBuffer, device: number): Float64Array {
  return new Float64Array(buffer, device * FIGURES.length * 8, FIGURES.length);
}

/** It keeps its `id` wherever it spreads, so that it is reported once. */
export interface Failure {
  readonly id: number;
  readonly code: StatusCode;
  readonly message: string;
  readonly device: number;
  /** Undefined for a loss that no op has met yet. */
  readonly op?: string;
}

/** A call without its tensors. Null attributes stand for those of the last call in the same slot. */
export type PackedForm = readonly [op: string, attrs: wire.AttrMap | null, inputs: PackedSpec[], outputs: PackedSpec[]];

export type Call = readonly [device: number, form: PackedForm];

/** Tensors go by their ids, and an op's outputs count up from `first`. An input that is read from host memory has the id 0. */
export type Request =
  | RunRequest<Call>
  | readonly ['upload', device: number, id: number, tensor: HostTensor, isMirror: boolean]
  | readonly ['copy', device: number, id: number, source: number]
  | readonly ['alias', id: number, source: number]
  | readonly ['collective', devices: number[], pieces: number[], first: number, shape: Shape, Collective]
  | readonly ['define', device: number, definition: wire.FunctionDef, form: PackedForm, weight: number]
  | readonly ['call', device: number, name: string, inputs: number[], first: number]
  | readonly ['forget', device: number, name: string]
  | readonly ['mayEvict', ids: number[]]
  | readonly ['timeout', device: number, ms: number]
  | readonly ['ask', question: number, Question]
  | readonly ['release' | 'ping' | 'close'];

/** Requests that wait for a server. Their answers come as notices, in any order. */
export type Question =
  | readonly ['download', id: number, size: number]
  | readonly ['sync', device: number]
  | readonly ['hasKernel', device: number, form: PackedForm]
  /** The first output is a token, and the answer is the shapes of the others. */
  | readonly ['runByName', device: number, inputs: number[], first: number, form: PackedForm]
  | readonly ['reconnect', settings: Settings]
  | readonly ['coordinate'];

export type Command = ProxyCommand<Request>;

/** What the client's thread sends, at any time. */
export type Notice =
  | readonly ['answer', question: number, value: unknown]
  | readonly ['refusal', question: number, Failure | Pick<Failure, 'code' | 'message'>]
  | readonly ['failed', Failure]
  | readonly ['lost', task: number, Failure]
  | readonly ['recovered', task: number]
  | readonly ['span', device: number, op: string, start: number, end: number];
