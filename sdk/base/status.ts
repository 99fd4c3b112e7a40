// The one error type, and TensorFlow's canonical status codes.
import { inspect, types } from 'node:util';

// Node 20 has these in its main realm only, and not in those of a test runner's `vm` pool. Every class that
// has such a member is defined after this module has run.
for (const name of ['dispose', 'asyncDispose'] as const)
  if (!Symbol[name]) Object.defineProperty(Symbol, name, { value: Symbol.for(`nodejs.${name}`) });

/** The canonical codes; a code's position is its number in TensorFlow and gRPC. */
export const STATUS_CODES = [
  'OK',
  'CANCELLED',
  'UNKNOWN',
  'INVALID_ARGUMENT',
  'DEADLINE_EXCEEDED',
  'NOT_FOUND',
  'ALREADY_EXISTS',
  'PERMISSION_DENIED',
  'RESOURCE_EXHAUSTED',
  'FAILED_PRECONDITION',
  'ABORTED',
  'OUT_OF_RANGE',
  'UNIMPLEMENTED',
  'INTERNAL',
  'UNAVAILABLE',
  'DATA_LOSS',
  'UNAUTHENTICATED',
] as const;

export type StatusCode = (typeof STATUS_CODES)[number];

export interface StatusDetails {
  /** The op that failed. */
  readonly op?: string;
  /** Full name of the device on which it failed. */
  readonly device?: string;
  /** The member of the device's definition that failed. */
  readonly hook?: string;
  readonly cause?: unknown;
}

// A shared symbol, so that `instanceof` holds for errors from another installed copy of the SDK.
const BRAND = Symbol.for('tensoryard.StatusError');

/** Every error that the SDK throws. */
export class StatusError extends Error {
  readonly code: StatusCode;
  readonly op?: string;
  readonly device?: string;
  readonly hook?: string;

  constructor(code: StatusCode, message: string, details: StatusDetails = {}) {
    super(message, details.cause === undefined ? undefined : { cause: details.cause });
    if (!STATUS_CODES.includes(code)) {
      throw invalid(`${show(code)} is not a status code. Use one of ${STATUS_CODES.join(', ')}.`);
    }
    this.code = code;
    if (details.op !== undefined) this.op = details.op;
    if (details.device !== undefined) this.device = details.device;
    if (details.hook !== undefined) this.hook = details.hook;
  }

  static override [Symbol.hasInstance](value: unknown): boolean {
    if (this !== StatusError) return Function.prototype[Symbol.hasInstance].call(this, value);
    return typeof value === 'object' && value !== null && BRAND in value;
  }
}
Object.defineProperties(StatusError.prototype, {
  name: { value: 'StatusError', writable: true, configurable: true },
  [BRAND]: { value: true },
});

/** A caller's mistake. The message says what was given and what to do. */
export function invalid(message: string): StatusError {
  return new StatusError('INVALID_ARGUMENT', message);
}

const MAX_SHOWN_ITEMS = 12;

/** The key of what a message calls an object whose members would tell the reader nothing. */
export const SHOWN = Symbol('shown');

/** Any value as one short line, for messages. */
export function show(value: unknown): string {
  if (types.isPromise(value)) return 'an unawaited promise';
  if (typeof value === 'object' && value && !types.isProxy(value) && SHOWN in value) return value[SHOWN] as string;
  const holdsPromise =
    !types.isProxy(value) &&
    Array.isArray(value) &&
    value.length <= MAX_SHOWN_ITEMS &&
    Object.values(Object.getOwnPropertyDescriptors(value)).some((item) => types.isPromise(item.value));
  if (holdsPromise) return 'an array with an unawaited promise in it';
  const text = inspect(value, {
    depth: 2,
    maxArrayLength: MAX_SHOWN_ITEMS,
    maxStringLength: 100,
    breakLength: Infinity,
    compact: true,
  });
  return printable(text.length > 160 ? `${text.slice(0, 157)}...` : text);
}

/** Control characters, line separators, the marks that reorder the text around them, and U+FFFE and U+FFFF. */
const UNPRINTABLE = /[^ -~\u00a0-\u2027\u202f-\u2065\u206a-\ufffd]/g;

/** `text` as one line that cannot steer a terminal: what is not printable is written as in a JavaScript string. */
export function printable(text: string): string {
  return text.replace(UNPRINTABLE, (mark) =>
    mark === '\n' ? '\\n' : `\\u${mark.charCodeAt(0).toString(16).padStart(4, '0')}`,
  );
}

/** Like `printable`, for a message that may have several lines. The later ones are indented, so none passes for new. */
export function printableLines(text: string): string {
  return text.split(/\r?\n/).map(printable).join('\n  ');
}

/** In any realm. Under Jest, what Node itself throws is no instance of the program's `Error`. */
function isError(value: unknown): value is Error {
  return value instanceof Error || types.isNativeError(value) || value instanceof DOMException;
}

// No regular expression: compiling one while the stack is nearly full aborts the process.
const EXHAUSTION = ['allocation failed', 'Invalid typed array length'];

/** The code and text of anything thrown. */
export function statusOf(thrown: unknown): { code: StatusCode; message: string } {
  if (thrown instanceof StatusError) return { code: thrown.code, message: thrown.message };
  if (!isError(thrown)) return { code: 'UNKNOWN', message: `threw ${show(thrown)}` };
  const { name, message } = thrown;
  const isExhausted = name === 'RangeError' && EXHAUSTION.some((words) => String(message).includes(words));
  return { code: isExhausted ? 'RESOURCE_EXHAUSTED' : 'UNKNOWN', message };
}
