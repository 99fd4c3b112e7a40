// Small devices that record what the SDK asks of them.
import { setImmediate as nextTurn, setTimeout as sleep } from 'node:timers/promises';
import { ALL_TYPES, defineDevice, runReference, wrapDevice } from 'tensoryard';
import type { Context, CopySource, CustomDevice, CustomOp, DeviceHost, Kernel } from 'tensoryard';
import type { PhysicalDevice, Tensor, TensorData, WrappedOp } from 'tensoryard';
import { seededRandom } from './core.js';

/** Awaited by a device before it answers. */
export type Delay = () => Promise<unknown>;

/** Waits a microtask, a turn or a timer, at random. */
export function randomDelay(seed: number): Delay {
  const random = seededRandom(seed);
  return () => {
    const draw = random();
    return draw < 0.4 ? Promise.resolve() : draw < 0.85 ? nextTurn() : sleep(1);
  };
}

export interface Held {
  readonly data: TensorData;
}

export interface AcmeOptions extends Partial<Omit<PhysicalDevice<Held>, 'kernels'>> {
  /** Further kernels. One without `run` uses the op's reference kernel. */
  readonly kernels?: Readonly<Record<string, Partial<Kernel<Held>>>>;
  /** The ops that it has kernels for. */
  readonly runs?: readonly string[];
  /** Makes it asynchronous. */
  readonly delay?: Delay;
}

/** A physical device over plain arrays. `faults` lists each way in which the SDK broke the contract. */
export function acmeDevice({ runs = ['Neg', 'AddV2', 'Mul'], delay, kernels, ...members }: AcmeOptions = {}) {
  const seen = { calls: [] as string[], faults: [] as string[], live: new Set<Held>(), disposals: 0 };
  let answering: string | undefined;
  const hold = (data: TensorData): Held => {
    const payload = { data };
    seen.live.add(payload);
    return payload;
  };
  const dataOf = (payload: Held): TensorData => {
    if (!seen.live.has(payload)) seen.faults.push('a payload was used after its release');
    return payload.data;
  };
  const answer = <T>(call: string, compute: () => T): T | Promise<T> => {
    if (answering) seen.faults.push(`${call} began during ${answering}`);
    seen.calls.push(call);
    if (!delay) return compute();
    answering = call;
    return delay().then(() => {
      answering = undefined;
      return compute();
    });
  };
  const kernel: Kernel<Held> = {
    run: (op, host) =>
      answer(op.name, () => {
        const inputs = op.inputs.map(({ value, payload }) => value ?? dataOf(payload));
        return runReference(host.record(op.name)!, op, inputs).map(hold);
      }),
  };
  const device = defineDevice<Held>({
    name: 'ACME:0',
    copyIn: ({ data }) => answer('copyIn', () => hold(data)),
    copyOut: (payload) => answer('copyOut', () => dataOf(payload)),
    kernels: Object.fromEntries(
      [...runs, ...Object.keys(kernels ?? {})].map((op) => [op, { ...kernel, ...kernels?.[op] }]),
    ),
    release(payload) {
      if (!seen.live.delete(payload)) seen.faults.push('a payload was released twice');
    },
    dispose() {
      if (seen.live.size > 0) seen.faults.push('it was disposed before its last release');
      seen.disposals++;
    },
    ...members,
  });
  return { device, seen };
}

export async function addAcme(ctx: Context, options?: AcmeOptions) {
  const { device, seen } = acmeDevice(options);
  await ctx.register(device);
  return seen;
}

export interface Box {
  readonly inner: Tensor;
}

/** A custom device that is no wrapper, and keeps its values on the host. */
export function boxDevice(members: Partial<CustomDevice<Box>> = {}) {
  const seen = {
    calls: [] as string[],
    ops: [] as CustomOp<Box>[],
    sources: [] as CopySource[],
    releases: 0,
    disposals: 0,
  };
  const device = defineDevice<Box>({
    kind: 'custom',
    name: 'BOX:0',
    copyIn(source, host) {
      seen.calls.push('copyIn');
      seen.sources.push(source);
      return { inner: host.copy(source.tensor, 'CPU:0') };
    },
    copyOut({ inner }, _spec, host) {
      seen.calls.push('copyOut');
      return host.retain(inner);
    },
    execute(op, host) {
      seen.calls.push(op.name);
      seen.ops.push(op);
      return runUnboxed(op, host).map((inner) => ({ inner }));
    },
    release({ inner }) {
      seen.releases++;
      inner.dispose();
    },
    dispose: () => void seen.disposals++,
    ...members,
  });
  return { device, seen };
}

export function runUnboxed({ name, inputs, attrs }: CustomOp<Box>, host: DeviceHost): Tensor[] {
  return host.execute(
    name,
    inputs.map(({ payload, tensor }) => payload?.inner ?? tensor),
    attrs,
    'CPU:0',
  );
}

export async function addBox(ctx: Context, members?: Partial<CustomDevice<Box>>) {
  const { device, seen } = boxDevice(members);
  await ctx.register(device);
  return seen;
}

/** Registers a wrapper, asynchronous if there is a delay, and returns the names of the ops that it sees. */
export async function addWrapper(ctx: Context, name: string, over = 'CPU:0', delay?: Delay): Promise<string[]> {
  const seen: string[] = [];
  const note = (op: WrappedOp): WrappedOp => (seen.push(op.name), op);
  await ctx.register(
    wrapDevice({
      name,
      over,
      dtypes: ALL_TYPES,
      execute: (op, next) => (delay ? delay().then(() => next(note(op))) : next(note(op))),
    }),
  );
  return seen;
}
