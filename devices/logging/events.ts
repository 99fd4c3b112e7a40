// What the logging device reports, and how it reads as text.
import {
  checkValue,
  formatSpec,
  option,
  printable,
  shortName,
  type Attrs,
  type Explanation,
  type StatusError,
  type TensorSpec,
} from '../../sdk/index.js';

export interface LoggedTensor extends TensorSpec {
  /** Where it lives, below the logging device. */
  readonly device: string;
  /** On a mesh, as text such as `[data,_]`. */
  readonly layout?: string;
}

/** Plain data, which holds no tensor alive. */
export interface LogEvent {
  readonly kind: 'op' | 'copyIn' | 'copyOut';
  /** The op's name; `CopyIn` or `CopyOut` for a copy. */
  readonly op: string;
  /** The logging device. */
  readonly device: string;
  /** What the scope asked for. Empty outside any scope. */
  readonly requested: string;
  readonly attrs: Attrs;
  readonly inputs: readonly LoggedTensor[];
  readonly outputs: readonly LoggedTensor[];
  /** The devices that did the work, below all wrappers and groups. */
  readonly ranOn: readonly string[];
  /** How the op was placed below the logging device. */
  readonly placement?: Explanation;
  /** Why the op was refused. */
  readonly error?: StatusError;
}

const EVENT = option.rule('what a sink was given', (event) =>
  Array.isArray((event as Partial<LogEvent> | null | undefined)?.ranOn),
);

/** As in `[LOG:0] MatMul(float32[2,3], float32[3,4]) -> float32[2,4] on CPU:0, CPU:1`. */
export function formatEvent(event: LogEvent): string {
  checkValue('formatEvent', 'the event', event, EVENT);
  const { op, device, inputs, outputs, ranOn, placement, error } = event;
  const call = `[${shortName(device)}] ${op}(${inputs.map(formatTensor).join(', ')})`;
  if (error) return `${call} failed with ${error.code}: ${printable(error.message)}`;
  const results = outputs.length > 0 ? ` -> ${outputs.map(formatTensor).join(', ')}` : '';
  const where = ranOn.length > 0 ? ` on ${ranOn.map(shortName).join(', ')}` : '';
  const moves = (placement?.collectives ?? []).map(
    ({ kind, axis, bytes, cause }) => `${kind} over ${axis}, ${bytes} bytes, for ${printable(cause)}`,
  );
  const notes = [...moves, ...(placement ? notesOn(placement) : [])];
  return call + results + where + (notes.length > 0 ? ` (${notes.join('; ')})` : '');
}

function formatTensor(tensor: LoggedTensor): string {
  return formatSpec(tensor) + (tensor.layout ? ` as ${tensor.layout}` : '');
}

function notesOn({ op, declined, copies, children }: Explanation): string[] {
  // A collective is told of as one, and not by its copies.
  if (op === 'Reshard') return [];
  return [
    ...(declined ? [`fell back from ${shortName(declined.device)}: ${printable(declined.why)}`] : []),
    ...copies.map(({ input, from, bytes }) => `input ${input} copied from ${shortName(from)}, ${bytes} bytes`),
    ...children.flatMap(notesOn),
  ];
}
