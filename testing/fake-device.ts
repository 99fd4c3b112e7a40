// Devices that stand in for hardware in tests: they run the reference kernels, and misbehave on request.
import {
  ALL_TYPES,
  bytesOf,
  checkOptions,
  checkValue,
  decodeData,
  defineDevice,
  encodeData,
  option,
  runReference,
  STANDARD_OPS,
  StatusError,
  type Context,
  type DeviceHandle,
  type DeviceHost,
  type DeviceOp,
  type DeviceProperties,
  type DType,
  type Eventually,
  type OpRecord,
  type OpSpec,
  type PhysicalDevice,
  type Precision,
  type Support,
  type TensorData,
  type TensorSpec,
  type ValueType,
} from '../sdk/index.js';
import { CONTEXT } from './rules.js';

export interface FakeBehaviour {
  /** The dtypes that it stores. Default: all but float16, bfloat16 and int8; without `values`, all. */
  readonly dtypes?: readonly ValueType[];
  /** False stores and computes nothing, so that only placement and sizes are left. Reads then fail. */
  readonly values?: boolean;
  /** Rounds what it stores, as in `{ float32: 'bfloat16' }`. */
  readonly precision?: Precision;
  readonly properties?: DeviceProperties;
  /** The ops that it has kernels for, or a function like a device's `supports`. Default: all. */
  readonly supports?: readonly string[] | ((op: OpSpec) => Support);
  /** How long each op takes. With a delay the device is asynchronous, so reads have to be awaited. */
  readonly delayMs?: number | ((op: OpSpec) => number);
  /** Asked before each op, with the number of ops before it. An error, or `true`, fails that op. */
  readonly fail?: (op: OpSpec, index: number) => Error | boolean | undefined;
  /** Bytes that its tensors may take, beyond which it is RESOURCE_EXHAUSTED. */
  readonly memoryLimit?: number;
  /** Ops that it adds to the context. */
  readonly ops?: readonly OpRecord[];
}

export interface FakeDeviceOptions extends FakeBehaviour {
  /** Default: `GPU:0`. */
  readonly name?: string;
}

export interface FakeFleetOptions extends FakeBehaviour {
  /** Default: `GPU`. */
  readonly type?: string;
  /** Default: 1. */
  readonly count?: number;
}

export interface FakeMethods {
  /** The names of the ops that have reached it, in order. */
  executed(): string[];
  /** Fails the next op that reaches it. Default: with INTERNAL. */
  failNext(error?: Error): void;
  /** As if it were unplugged: its pending and later calls fail with UNAVAILABLE. */
  lose(reason?: string): void;
}

export type FakeHandle = DeviceHandle<FakeMethods>;

export interface FakeBuffer {
  readonly data: TensorData;
  readonly bytes: number;
}

const MAX_DELAY_MS = 2 ** 31 - 1;
const DELAY = option.rule(
  `milliseconds, from 0 to ${MAX_DELAY_MS}`,
  (ms) => typeof ms === 'number' && ms >= 0 && ms <= MAX_DELAY_MS,
);
const BEHAVIOUR = {
  dtypes: option.listOf(option.oneOf(...ALL_TYPES)),
  values: option.boolean,
  precision: option.object,
  properties: option.object,
  supports: option.rule(
    'an array of op names, or a function of the op',
    (value) => typeof value === 'function' || (Array.isArray(value) && value.every((op) => typeof op === 'string')),
  ),
  delayMs: option.rule(
    `${DELAY.expected}, or a function of the op`,
    (value) => typeof value === 'function' || DELAY.accepts(value),
  ),
  fail: option.function,
  memoryLimit: option.integer(0, Number.MAX_SAFE_INTEGER),
  ops: option.array,
};

/** Devices without values are peers, since nothing could pass between them through the host. */
const WITHOUT_VALUES = 'fake devices without values';
const NO_DATA = new Uint8Array(0);

const injected = (): StatusError => new StatusError('INTERNAL', 'a failure was injected.');

function rounded(dtype: DType, data: TensorData, precision: Precision | undefined): TensorData {
  const kept = precision?.[dtype as ValueType];
  if (!kept) return data;
  const narrowed = encodeData(kept, decodeData(dtype, data) as Float32Array);
  return encodeData(dtype, decodeData(kept, narrowed) as Float32Array);
}

function refuseRead(): never {
  throw new StatusError('FAILED_PRECONDITION', 'it has no values to read. Leave out values: false to compute them.');
}

/** A physical device of any name that computes with the reference kernels. */
export function fakeDevice(options?: FakeDeviceOptions): PhysicalDevice<FakeBuffer, FakeMethods> {
  checkOptions('fakeDevice', options, { name: option.string, ...BEHAVIOUR });
  const { name = 'GPU:0', supports, delayMs = 0, fail, memoryLimit = Infinity, ops } = options ?? {};
  const { values = true, dtypes = values ? undefined : ALL_TYPES, precision, properties } = options ?? {};
  const executed: string[] = [];
  const failures: Error[] = [];
  let usedBytes = 0;
  let timer: NodeJS.Timeout | undefined;

  function checkRoom(bytes: number): void {
    if (usedBytes + bytes <= memoryLimit) return;
    throw new StatusError('RESOURCE_EXHAUSTED', `${bytes} more bytes would pass its limit of ${memoryLimit}.`);
  }

  function store(spec: TensorSpec, data: TensorData): FakeBuffer {
    const bytes = bytesOf(spec);
    usedBytes += bytes;
    return { data: values ? rounded(spec.dtype, data, precision) : NO_DATA, bytes };
  }

  function accept(spec: TensorSpec, data: TensorData): FakeBuffer {
    checkRoom(bytesOf(spec));
    return store(spec, data);
  }

  function after<T>(op: OpSpec, compute: () => T): Eventually<T> {
    const ms = typeof delayMs === 'function' ? delayMs(op) : delayMs;
    checkValue('fakeDevice', 'the result of delayMs', ms, DELAY);
    return ms === 0 ? compute() : new Promise((resolve) => (timer = setTimeout(resolve, ms))).then(compute);
  }

  function accepts(op: OpSpec, host: DeviceHost): Support {
    if (values && !host.record(op.name)?.reference) return `${op.name} has no reference kernel`;
    if (typeof supports === 'function') return supports(op);
    return (supports?.includes(op.name) ?? true) || `it has no ${op.name} kernel`;
  }

  function execute(op: DeviceOp<FakeBuffer>, host: DeviceHost): Eventually<FakeBuffer[]> {
    checkRoom(op.outputs.reduce((sum, spec) => sum + bytesOf(spec), 0));
    const index = executed.push(op.name) - 1;
    const failure = failures.shift() ?? fail?.(op, index);
    return after(op, () => {
      if (failure) throw failure === true ? injected() : failure;
      if (!values) return op.outputs.map((spec) => store(spec, NO_DATA));
      const inputs = op.inputs.map(({ value, payload }) => value ?? payload.data);
      return runReference(host.record(op.name)!, op, inputs).map((data, i) => store(op.outputs[i], data));
    });
  }

  // It takes a composite op whole if `supports` lists it, or if there is nothing to compute.
  const records = [...STANDARD_OPS, ...(ops ?? [])];
  const listed: readonly string[] | undefined = Array.isArray(supports) ? supports : undefined;
  const composites = records.filter(
    ({ name, composite }) => composite && (listed?.includes(name) ?? (!values && !supports)),
  );
  // As the names of kernels, these get the warning that any device gets for a typo.
  const stem = (op: string): string => op.toLowerCase().replace(/v\d$/, '');
  const nearMisses = (listed ?? []).filter(
    (op) => !records.some(({ name }) => name === op) && records.some(({ name }) => stem(name) === stem(op)),
  );

  return defineDevice<FakeBuffer, FakeMethods>({
    name,
    dtypes,
    ops,
    supports: accepts,
    precision,
    // Its tensors take none of the host's memory, so they must not count against the context's limit.
    properties: values ? properties : { memoryBytes: Math.min(memoryLimit, Number.MAX_SAFE_INTEGER), ...properties },
    copyIn: (tensor) => accept(tensor, tensor.data),
    copyOut: values ? ({ data }) => data : refuseRead,
    ...(!values && { family: WITHOUT_VALUES, copyFrom: (source: TensorSpec) => accept(source, NO_DATA) }),
    execute,
    kernels: Object.fromEntries(
      [...composites.map(({ name }) => name), ...nearMisses].map((op) => [op, { run: execute }]),
    ),
    release: ({ bytes }) => void (usedBytes -= bytes),
    memory: () => ({ usedBytes }),
    dispose: () => clearTimeout(timer),
    methods: (host) => ({
      executed: () => [...executed],
      failNext: (error = injected()) => void failures.push(error),
      lose: (reason = 'the loss was injected.') => void host.lost(reason),
    }),
  });
}

/** Registers `count` fake devices of one type, from index 0 on: all of them, or none. */
export async function addFakeDevices(ctx: Context, options?: FakeFleetOptions): Promise<FakeHandle[]> {
  checkValue('addFakeDevices', 'the context', ctx, CONTEXT);
  checkOptions('addFakeDevices', options, { type: option.string, count: option.integer(1, 4096), ...BEHAVIOUR });
  const { type = 'GPU', count = 1, ...behaviour } = options ?? {};
  const handles: FakeHandle[] = [];
  try {
    for (let index = 0; index < count; index++) {
      handles.push(await ctx.register(fakeDevice({ name: `${type}:${index}`, ...behaviour })));
    }
    return handles;
  } catch (error) {
    for (const handle of handles) await ctx.unregister(handle);
    throw error;
  }
}
