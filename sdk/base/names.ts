// Device names: one grammar for scopes, registration and copies.
import { checkNameLength, LIMITS } from './limits.js';
import { checkOptions, checkValue, option } from './options.js';
import { invalid, show } from './status.js';

export interface DeviceNameFields {
  readonly job?: string;
  readonly replica?: number;
  readonly task?: number;
  readonly type?: string;
  readonly index?: number;
}

const FIELDS = ['job', 'replica', 'task', 'type', 'index'] as const;
const BUILT_IN_TYPES = ['CPU', 'GPU', 'TPU', 'CUSTOM'];
const IDENTIFIER = /^[A-Za-z][A-Za-z0-9_]*$/;
const MAX_NUMBER = 2 ** 31 - 1;

const NAME = option.rule(
  'a letter followed by letters, digits or _',
  (text) => typeof text === 'string' && IDENTIFIER.test(text),
);
const NUMBER = option.integer(0, MAX_NUMBER);
const FIELD_RULES = { job: NAME, replica: NUMBER, task: NUMBER, type: NAME, index: NUMBER };
const TYPES = option.rule(
  'an array of strings',
  (types) => Array.isArray(types) && types.findIndex((type) => typeof type !== 'string') < 0,
);

type Mutable<T> = { -readonly [K in keyof T]: T[K] };

/** A device name or pattern. Each of its five fields may be unset. */
export class DeviceName implements DeviceNameFields {
  readonly job: string | undefined;
  readonly replica: number | undefined;
  readonly task: number | undefined;
  readonly type: string | undefined;
  readonly index: number | undefined;

  constructor(fields: DeviceNameFields = {}) {
    checkOptions('DeviceName', fields, FIELD_RULES);
    const { job, replica, task, type, index } = fields;
    this.job = job;
    this.replica = replica;
    this.task = task;
    this.type = type;
    this.index = index;
    Object.freeze(this);
  }

  /**
   * Reads `/job:worker/replica:0/task:1/device:GPU:0`, any part of it, or a short form such as `gpu:1`.
   * @param shortTypes Types that have a short form, besides CPU, GPU, TPU and CUSTOM.
   */
  static parse(text: string, shortTypes: readonly string[] = []): DeviceName {
    if (typeof text !== 'string') throw invalid(`A device name is a string such as 'CPU:0', not ${show(text)}.`);
    checkValue('DeviceName.parse', 'shortTypes', shortTypes, TYPES);
    const types = [...new Set([...BUILT_IN_TYPES, ...shortTypes])];
    const fail = (why: string): never => {
      throw invalid(
        `Malformed device name ${show(text)}: ${why}. Write TYPE:index with a type among ${types.join(', ')}, ` +
          `or segments as in '/job:worker/replica:0/task:0/device:CPU:0'.`,
      );
    };
    if (text.length > LIMITS.nameLength) fail(`it is longer than ${LIMITS.nameLength} characters`);
    if (text === '' || text === '/') return new DeviceName();
    const rooted = text.startsWith('/');
    const segments = (rooted ? text.slice(1) : text).split('/');
    if (!rooted && (segments.length > 1 || /^(job|replica|task|device):/.test(text)))
      fail('it must start with a slash');
    return new DeviceName(
      Object.assign({}, ...segments.map((segment) => parseSegment(segment, types, fail))) as object,
    );
  }

  /** Whether all five fields are set. */
  get isFull(): boolean {
    return FIELDS.every((field) => this[field] !== undefined);
  }

  /** Each field from `inner` where that sets it, otherwise from this name. */
  merge(inner: DeviceName | string): DeviceName {
    const other = toName(inner);
    return new DeviceName(Object.fromEntries(FIELDS.map((field) => [field, other[field] ?? this[field]])));
  }

  /**
   * Joins two constraints, in either order. Fields that clash are INVALID_ARGUMENT, except that with `soft`
   * a clashing index is dropped, and a clashing type is dropped with its index.
   */
  intersect(constraint: DeviceName | string, options?: { soft?: boolean }): DeviceName {
    checkOptions('intersect', options, { soft: option.boolean });
    const soft = options?.soft ?? false;
    const other = toName(constraint);
    const fields: Mutable<DeviceNameFields> = { ...this.merge(other) };
    for (const field of FIELDS) {
      if (this[field] === undefined || other[field] === undefined || this[field] === other[field]) continue;
      if (!soft || (field !== 'type' && field !== 'index')) {
        throw invalid(`'${this.toString()}' and '${other.toString()}' differ in ${field}. Unset it in one of them.`);
      }
      fields[field] = fields.index = undefined;
    }
    return new DeviceName(fields);
  }

  /** Whether `device` has every field that this pattern sets. */
  matches(device: DeviceName | string): boolean {
    const other = toName(device);
    return FIELDS.every((field) => this[field] === undefined || this[field] === other[field]);
  }

  /** Whether both names set the same job, replica and task. */
  sharesAddressSpace(device: DeviceName | string): boolean {
    const other = toName(device);
    return FIELDS.slice(0, 3).every((field) => this[field] !== undefined && this[field] === other[field]);
  }

  /** The canonical text. */
  toString(): string {
    return (
      (this.job === undefined ? '' : `/job:${this.job}`) +
      (this.replica === undefined ? '' : `/replica:${this.replica}`) +
      (this.task === undefined ? '' : `/task:${this.task}`) +
      (this.type === undefined ? '' : `/device:${this.type}:${this.index ?? '*'}`)
    );
  }
}

function toName(name: DeviceName | string): DeviceName {
  // One from another copy of the SDK has the same fields.
  return typeof name === 'object' ? new DeviceName(name) : DeviceName.parse(name);
}

function parseSegment(segment: string, shortTypes: readonly string[], fail: (why: string) => never): DeviceNameFields {
  const number = (text: string): number | undefined => {
    if (text === '*') return undefined;
    if (!/^\d+$/.test(text)) fail(`${show(text)} is not a number`);
    return Number(text) <= MAX_NUMBER ? Number(text) : fail(`${text} is above ${MAX_NUMBER}`);
  };
  const identifier = (text: string): string =>
    IDENTIFIER.test(text) ? text : fail(`${show(text)} must be a letter followed by letters, digits or _`);

  const [key, ...values] = segment.split(':');
  if (values.length > (key === 'device' ? 2 : 1)) fail(`${show(segment)} has too many parts`);
  const [first = '', second = '*'] = values;
  switch (key) {
    case 'job':
      return { job: first === '*' ? undefined : identifier(first) };
    case 'replica':
    case 'task':
      return { [key]: number(first) };
    case 'device':
      return { type: /^[cg]pu$/.test(first) ? first.toUpperCase() : identifier(first), index: number(second) };
  }
  const type = shortTypes.find((t) => t === key) ?? shortTypes.find((t) => t.toLowerCase() === key.toLowerCase());
  if (type === undefined) fail(`${show(key)} is neither a segment nor the type of a registered device`);
  return { type, index: number(values[0] ?? '*') };
}

/** The device that runs whatever has no other place. */
export const HOST_NAME = new DeviceName({ job: 'localhost', replica: 0, task: 0, type: 'CPU', index: 0 });

const LOCAL_PREFIX = '/job:localhost/replica:0/task:0/device:';

/** `CPU:1` for the full name of a local device; any other name as it is. */
export function shortName(fullName: string): string {
  return fullName.startsWith(LOCAL_PREFIX) ? fullName.slice(LOCAL_PREFIX.length) : fullName;
}

/** The full name of one device, from a full or local name. Its type need not be known yet. */
export function completeName(text: string, knownTypes: readonly string[] = []): DeviceName {
  const ownType = typeof text === 'string' ? /^\/?([A-Za-z]\w*)(:[^/]*)?$/.exec(text)?.[1] : undefined;
  const isNew =
    ownType !== undefined && ![...BUILT_IN_TYPES, ...knownTypes].some((t) => t.toLowerCase() === ownType.toLowerCase());
  const name = DeviceName.parse(text, isNew ? [...knownTypes, ownType] : knownTypes);
  const isLocal = name.job === undefined && name.replica === undefined && name.task === undefined;
  if (name.isFull || (isLocal && name.type !== undefined && name.index !== undefined)) {
    const full = HOST_NAME.merge(name);
    checkNameLength('The full device name', full.toString());
    return full;
  }
  throw invalid(
    `${show(text)} does not name one device. Give a type and an index, as in '${name.type ?? 'CPU'}:0', ` +
      `with either all or none of job, replica and task.`,
  );
}
