// Devices that stand in for hardware in tests: they run the reference kernels, and misbehave on request.
import {
  bytesOf,
  checkOptions,
  checkValue,
  defineDevice,
  option,
  runReference,
  STANDARD_OPS,
  StatusError,
  VALUE_TYPES,
  type Context,
  type DeviceHandle,
  type DeviceHost,
  type DeviceOp,
  type Eventually,
  type OpRecord,
  type OpSpec,
  type PhysicalDevice,
  type Support,
  type TensorData,
  type ValueType,
} from '../sdk/index.js';
import { CONTEXT } from './rules.js';

export interface FakeBehaviour {
  /** The dtypes that it stores. Default: all. */
  readonly dtypes?: readonly ValueType[];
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
  dtypes: option.listOf(option.oneOf(...VALUE_TYPES)),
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

const injected = (): StatusError => new StatusError('INTERNAL', 'a failure was injected.');

/** A physical device of any name that computes with the reference kernels. */
export function fakeDevice(options?: FakeDeviceOptions): PhysicalDevice<FakeBuffer, FakeMethods> {
  checkOptions('fakeDevice', options, { name: option.string, ...BEHAVIOUR });
  const { name = 'GPU:0', dtypes, supports, delayMs = 0, fail, memoryLimit = Infinity, ops } = options ?? {};
  const executed: string[] = [];
  const failures: Error[] = [];
  let usedBytes = 0;
  let timer: NodeJS.Timeout | undefined;

  function checkRoom(bytes: number): void {
    if (usedBytes + bytes <= memoryLimit) return;
    throw new StatusError('RESOURCE_EXHAUSTED', `${bytes} more bytes would pass its limit of ${memoryLimit}.`);
  }

  function store(data: TensorData, bytes: number): FakeBuffer {
    usedBytes += bytes;
    return { data, bytes };
  }

  function after<T>(op: OpSpec, compute: () => T): Eventually<T> {
    const ms = typeof delayMs === 'function' ? delayMs(op) : delayMs;
    checkValue('fakeDevice', 'the result of delayMs', ms, DELAY);
    return ms === 0 ? compute() : new Promise((resolve) => (timer = setTimeout(resolve, ms))).then(compute);
  }

  function accepts(op: OpSpec, host: DeviceHost): Support {
    if (!host.record(op.name)?.reference) return `${op.name} has no reference kernel`;
    if (typeof supports === 'function') return supports(op);
    return (supports?.includes(op.name) ?? true) || `it has no ${op.name} kernel`;
  }

  function execute(op: DeviceOp<FakeBuffer>, host: DeviceHost): Eventually<FakeBuffer[]> {
    checkRoom(op.outputs.reduce((sum, spec) => sum + bytesOf(spec), 0));
    const index = executed.push(op.name) - 1;
    const failure = failures.shift() ?? fail?.(op, index);
    return after(op, () => {
      if (failure) throw failure === true ? injected() : failure;
      const values = op.inputs.map(({ value, payload }) => value ?? payload.data);
      return runReference(host.record(op.name)!, op, values).map((data, i) => store(data, bytesOf(op.outputs[i])));
    });
  }

  // It takes a composite op whole only if `supports` lists it.
  const composites = [...STANDARD_OPS, ...(ops ?? [])].filter(
    ({ name, composite }) => composite && Array.isArray(supports) && supports.includes(name),
  );

  return defineDevice<FakeBuffer, FakeMethods>({
    name,
    dtypes,
    ops,
    supports: accepts,
    copyIn(tensor) {
      checkRoom(bytesOf(tensor));
      return store(tensor.data, bytesOf(tensor));
    },
    copyOut: ({ data }) => data,
    execute,
    kernels: Object.fromEntries(composites.map(({ name }) => [name, { run: execute }])),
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
