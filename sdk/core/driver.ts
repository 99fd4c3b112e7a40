// A registered device. This is the one module that calls a device's members; it checks and labels what comes back.
import { types } from 'node:util';
import { Future, isThenable, onRejection, recover, type Eventual } from '../base/async/future.js';
import { Lane } from '../base/async/lane.js';
import type { CustomCall } from './custom-call.js';
import type { CopyPolicy } from './scope.js';
import { shortName, type DeviceName } from '../base/names.js';
import type { Runtime } from './runtime.js';
import { show, StatusError, statusOf } from '../base/status.js';
import { arrayNameOf, copyOf, isDataOf, type DType, type TensorData } from '../base/dtype.js';
import { formatSpec, sizeOf, type TensorSpec } from '../base/shape.js';
import { Store, type Storage } from './storage.js';
import { isTensor, type Tensor } from '../contract/tensor.js';
import type {
  CopySource,
  CustomDevice,
  CustomOp,
  Device,
  DeviceInput,
  DeviceOp,
  Eventually,
  PhysicalDevice,
  Program,
} from '../contract/device.js';
import { createHost, type LiveHost } from '../context/host.js';
import { Runners } from './runners.js';

export type DeviceState = 'ready' | 'lost' | 'closed';

/** Ending a thread waits for the native call that it is in, however little time the queued work was given. */
const MIN_DISPOSE_MS = 5000;

const unchanged = <T>(value: T): T => value;

export class Driver {
  readonly name: string;
  readonly isCustom: boolean;
  /** The device at the bottom of its stack of wrappers: itself, unless it has `over`. */
  readonly backing: Driver;
  readonly lane: Lane;
  readonly store: Store;
  readonly host: LiveHost;
  readonly runners: Runners;
  /** Why it takes no more calls. */
  failure: StatusError | undefined;
  isRegistered = false;
  /** It has reported a failure through `host.fail`, so some payloads may only fail when they are read. */
  hasFailedLate = false;
  /** A new one each time that it may have lost its tensors. */
  registration = Symbol();
  #closed = false;
  readonly #outstanding = new Set<Future<unknown>>();

  constructor(
    readonly runtime: Runtime,
    readonly definition: Device,
    readonly parsedName: DeviceName,
    readonly over: Driver | undefined,
    readonly components: readonly Driver[],
  ) {
    // As a property key it is interned, which makes the many comparisons of names quick.
    this.name = Object.keys({ [parsedName.toString()]: true })[0];
    this.isCustom = definition.kind === 'custom';
    this.backing = over?.backing ?? this;
    this.lane = new Lane(runtime.scheduler, this.isCustom);
    this.store = new Store(!this.isCustom && parsedName.job === 'localhost' ? runtime.localMemory : undefined);
    this.host = createHost(this);
    this.runners = new Runners(this);
  }

  get label(): string {
    return shortName(this.name);
  }

  get state(): DeviceState {
    return this.#closed ? 'closed' : this.failure ? 'lost' : 'ready';
  }

  get physical(): PhysicalDevice {
    return this.definition as PhysicalDevice;
  }

  get custom(): CustomDevice {
    return this.definition as CustomDevice;
  }

  /** How full its queues are. Above 1, callers are held back. */
  get load(): number {
    try {
      const load = this.failure ? 0 : (this.physical.load?.() ?? 0);
      return Math.max(this.lane.load, typeof load === 'number' ? load : this.#atOnce('load', load));
    } catch (thrown) {
      this.lose(this.stamp(thrown, 'load'));
      return 0;
    }
  }

  /** Follows each call that may have queued something. */
  noteLoad(): void {
    if (this.load > 1) this.runtime.crowded.add(this);
  }

  /** Whether it is `other`, or a wrapper somewhere above it. */
  covers(other: Driver): boolean {
    return this === other || (this.over?.covers(other) ?? false);
  }

  stores(dtype: DType): boolean {
    const { dtypes } = this.physical;
    return dtypes === undefined || dtype === 'resource' || dtypes.includes(dtype);
  }

  /** Runs `op` by one of the device's members, or by a plugin's kernel. */
  execute<Op extends DeviceOp | CustomOp>(
    hook: string,
    member: (op: Op) => Eventually<readonly unknown[]>,
    op: Op,
  ): Eventual<readonly unknown[]> {
    if (this.failure) throw this.refusal(hook, op.name);
    let result: Eventually<readonly unknown[]>;
    this.runtime.reentry.enter();
    try {
      result = member(op);
    } catch (thrown) {
      throw this.stamp(thrown, hook, op.name);
    } finally {
      this.runtime.reentry.leave();
    }
    if (!isThenable(result)) return this.#checkOutputs(result, op, hook);
    return this.#awaitOutputs(result, hook, op);
  }

  executeCustom(op: CustomOp, policy: CopyPolicy, call?: CustomCall, program?: Program): Eventual<readonly unknown[]> {
    const run = program ? this.#programRunner(program) : this.#executeCustom;
    return call ? this.#executeAs(call, policy, run, op) : this.runtime.scopes.runBare(policy, run, op);
  }

  #executeAs(
    call: CustomCall,
    policy: CopyPolicy,
    run: (op: CustomOp) => Eventual<readonly unknown[]>,
    op: CustomOp,
  ): Eventual<readonly unknown[]> {
    return call.run(
      policy,
      (scope) => this.runtime.scopes.run(scope, run, op),
      (outputs = []) => [...outputs, ...op.inputs.map(({ payload }) => payload)],
    );
  }

  #programRunner(program: Program): (op: CustomOp) => Eventual<readonly unknown[]> {
    return (op) => this.execute('run', () => program.run(op as DeviceOp), op);
  }

  readonly #executeCustom = (op: CustomOp): Eventual<readonly unknown[]> =>
    this.execute('execute', this.#customMember, op);
  readonly #customMember = (op: CustomOp): Eventually<readonly unknown[]> => this.custom.execute(op, this.host);

  copyIn(source: Parameters<Device['copyIn']>[0], call?: CustomCall): Eventual<unknown> {
    const member = (): unknown => this.definition.copyIn(source as CopySource, this.host);
    return this.#copy('copyIn', member, unchanged, call, undefined);
  }

  copyFrom(source: DeviceInput<unknown> & { readonly device: string }): Eventual<unknown> {
    return this.call('copyFrom', () => this.physical.copyFrom!(source, this.host));
  }

  /** A tensor, from a custom device; else the values, which only a `hostMemory` device lends rather than gives. */
  copyOut(
    storage: Pick<Storage, 'payload' | 'producer'>,
    { dtype, shape }: TensorSpec,
    call?: CustomCall,
  ): Eventual<TensorData | Tensor> {
    const spec = { dtype, shape };
    const check = (data: unknown): TensorData | Tensor => {
      if (
        this.isCustom &&
        isTensor(data) &&
        data.device !== this.name &&
        data.dtype === dtype &&
        sizeOf(data.shape) === sizeOf(shape)
      )
        return data;
      if (isDataOf(dtype, data) && data.length === sizeOf(shape))
        return this.physical.hostMemory || this.physical.separateMemory ? data : copyOf(dtype, data);
      const suspects = storage.producer
        ? `copyOut, and the ${storage.producer} kernel that made the payload`
        : 'copyIn and copyOut';
      throw this.fault(
        'copyOut',
        storage.producer,
        data,
        `a ${formatSpec(spec)} tensor needs ${sizeOf(shape)} elements in a ${arrayNameOf(dtype)}. Check ${suspects}.`,
      );
    };
    const { payload } = storage;
    return this.#copy('copyOut', () => this.definition.copyOut(payload, spec, this.host), check, call, payload);
  }

  #copy<U>(
    hook: string,
    member: () => unknown,
    check: (value: unknown) => U,
    call: CustomCall | undefined,
    payload: unknown,
  ): Eventual<U> {
    if (!call) return this.#call(hook, undefined, member, check);
    const { scopes } = this.runtime;
    return call.run(
      scopes.current().copyPolicy,
      (scope) => this.#call(hook, undefined, () => scopes.run(scope, member), check),
      (result) => [result, payload],
    );
  }

  /** A custom payload's own dtype and shape, if the device tells them. If that fails, the payload is released. */
  describe(payload: unknown, op: string): TensorSpec | undefined {
    try {
      const spec = this.custom.describe?.(payload);
      return spec?.shape ? spec : this.#atOnce('describe', spec);
    } catch (thrown) {
      this.release(payload);
      throw this.stamp(thrown, 'describe', op);
    }
  }

  /** What is inside a wrapper's or a group's payload. */
  open(hook: 'unwrap' | 'unpack', payload: unknown): Tensor | readonly Tensor[] {
    try {
      return this.#atOnce(hook, hook === 'unwrap' ? this.custom.unwrap!(payload) : this.custom.unpack!(payload));
    } catch (thrown) {
      throw this.stamp(thrown, hook);
    }
  }

  /** Calls any other member that may return a promise. */
  call<T>(hook: string, member: () => Eventually<T>, op?: string): Eventual<T> {
    return this.#call(hook, op, member, unchanged);
  }

  /** Calls a member that answers at once. */
  ask<T>(hook: string, member: () => T, op?: string): T {
    return this.#atOnce(hook, this.invoke(hook, member, op));
  }

  /** Calls a member whose promise, if it returns one, is the caller's to await. */
  invoke<T>(hook: string, member: () => T, op?: string): T {
    const { scopes, reentry } = this.runtime;
    reentry.enter();
    try {
      return this.isCustom ? scopes.runBare(scopes.current().copyPolicy, member) : member();
    } catch (thrown) {
      throw this.stamp(thrown, hook, op);
    } finally {
      reentry.leave();
    }
  }

  /** Keeps for `ctx.sync` the failure of a member that nobody waits for. */
  report(hook: string, thrown: unknown): void {
    this.runtime.failures.report(this.stamp(thrown, hook));
  }

  /** Gives up the copies that it keeps of tensors elsewhere. */
  dropMirrors(): void {
    for (const source of this.store.mirrored) source.dropMirror(this);
  }

  /** Never throws: nobody is there to catch it, so a failure waits for `ctx.sync`. */
  release(payload: unknown): void {
    if (!this.definition.release) return;
    // Waiting calls hold their own inputs, so only a call that is under way has to end first.
    if (this.lane.awaitsPromise && !this.failure) this.#releaseLater(payload);
    else this.#release(payload);
  }

  /** Frees something once every call so far has been passed to the device. A failure waits for `ctx.sync`. */
  afterCalls(hook: string, free: () => unknown): void {
    const run = (): void => (this.#closed ? undefined : this.#unawaited(hook, this.invoke(hook, free)));
    void recover(
      () => this.lane.runLast(run),
      (error) => this.runtime.failures.report(error as StatusError),
    );
  }

  /** Fails its pending and later calls. */
  lose(reason: unknown): StatusError {
    const { code, message } = statusOf(reason);
    const text = `${this.label} is lost: ${typeof reason === 'string' ? reason : message}`;
    return this.#stop(
      new StatusError(code === 'DEADLINE_EXCEEDED' ? code : 'UNAVAILABLE', text, { device: this.name, cause: reason }),
    );
  }

  /** Takes calls again. What can be made anew is: mirrors, and the constants of traced functions. */
  recover(): void {
    if (!this.isRegistered) return;
    this.failure = undefined;
    this.dropMirrors();
    for (const device of this.runtime.devices.all) if (device.#restsOn(this)) device.registration = Symbol();
    this.runtime.epoch++;
  }

  #restsOn(other: Driver): boolean {
    return this.covers(other) || this.backing.components.some((component) => component.#restsOn(other));
  }

  /** Releases every payload and disposes of the device. Tensors that were on it then fail with `error`. */
  async close(error: StatusError, timeoutMs: number): Promise<void> {
    this.#stop(error);
    this.runtime.scheduler.advance();
    this.dropMirrors();
    this.store.evacuate(this.failure!);
    this.runtime.crowded.delete(this);
    this.runners.clear();
    this.#closed = true;
    if (!this.definition.dispose) return;
    const disposed = this.#guard(
      'dispose',
      undefined,
      () => this.definition.dispose!(this.host),
      unchanged,
      Math.max(timeoutMs, MIN_DISPOSE_MS),
    );
    await this.runtime.scheduler.wait(disposed);
  }

  /** Labels what a member threw. An error that already names its op and device is only passing through. */
  stamp(thrown: unknown, hook: string, op?: string): StatusError {
    if (this.runtime.failures.knows(thrown) || (this.failure && thrown === this.failure)) return thrown as StatusError;
    if (thrown instanceof StatusError && thrown.hook !== undefined) return thrown;
    if (this.isCustom && thrown instanceof StatusError) {
      // A custom device's own status reaches the caller unchanged.
      if (thrown.op === undefined && Object.isExtensible(thrown))
        Object.assign(thrown, { op, device: this.name, hook });
      return thrown;
    }
    const { code, message } = statusOf(thrown);
    const text = op === undefined ? `${hook} failed on ${this.label}` : `${op} failed on ${this.label} (${hook})`;
    return new StatusError(code, `${text}: ${message}`, { op, device: this.name, hook, cause: thrown });
  }

  /** The error for a call on a device that is lost or closed. */
  refusal(hook: string, op?: string): StatusError {
    const { code, message } = this.failure!;
    return new StatusError(code, `${op ?? hook} cannot run: ${message}`, {
      op,
      device: this.name,
      hook,
      cause: this.failure,
    });
  }

  /** The device broke the contract. */
  fault(hook: string, op: string | undefined, returned: unknown, expected: string): StatusError {
    const message = `${hook} of ${this.label} returned ${show(returned)}, but ${expected}`;
    return new StatusError('INTERNAL', message, { op, device: this.name, hook });
  }

  #awaitOutputs(result: PromiseLike<unknown>, hook: string, op: DeviceOp | CustomOp): Future<readonly unknown[]> {
    return this.#await(result, hook, op.name, (outputs) => this.#checkOutputs(outputs, op, hook), this.host.timeoutMs);
  }

  #checkOutputs(outputs: unknown, op: DeviceOp | CustomOp, hook: string): readonly unknown[] {
    if (Array.isArray(outputs) && (op.outputs === undefined || outputs.length === op.outputs.length)) return outputs;
    return this.#refuseOutputs(outputs, op, hook);
  }

  #refuseOutputs(outputs: unknown, op: DeviceOp | CustomOp, hook: string): never {
    const error = this.fault(
      hook,
      op.name,
      outputs,
      `${op.name} needs an array with one item per output (${op.outputs?.length ?? 'any number'}).`,
    );
    for (const output of Array.isArray(outputs) ? new Set(outputs) : []) {
      if (op.inputs.some((input) => input.payload === output || (input as { tensor?: Tensor }).tensor === output))
        continue;
      if (this.isCustom && isTensor(output)) output.dispose();
      else this.release(output);
    }
    throw error;
  }

  #releaseLater(payload: unknown): void {
    void this.lane.run([], () => this.#release(payload));
  }

  #release(payload: unknown): void {
    this.runtime.reentry.enter();
    try {
      const result: unknown = this.definition.release!(payload, this.host);
      if (result !== undefined) this.#unawaited('release', result);
    } catch (thrown) {
      this.report('release', thrown);
    } finally {
      this.runtime.reentry.leave();
    }
  }

  #unawaited(hook: string, result: unknown): void {
    onRejection(result, (thrown) => this.report(hook, thrown));
  }

  /** A promise is no answer, and is judged as any other wrong one is. Its failure must not end the process. */
  #atOnce<T>(hook: string, answer: T): T {
    if (isThenable(answer)) this.#warnOfRejection(hook, answer);
    return answer;
  }

  #warnOfRejection(hook: string, promise: PromiseLike<unknown>): void {
    // Any other `then` may be a device's method of that name.
    if (!types.isPromise(promise)) return;
    onRejection(promise, (thrown) =>
      this.runtime.options.onWarning(
        `${hook} of ${this.label} must answer at once, but returned a promise, which failed: ${statusOf(thrown).message}`,
      ),
    );
  }

  #stop(error: StatusError): StatusError {
    this.failure ??= error;
    for (const future of this.#outstanding) future.reject(this.failure);
    this.#outstanding.clear();
    return this.failure;
  }

  #call<T, U>(hook: string, op: string | undefined, member: () => Eventually<T>, check: (value: T) => U): Eventual<U> {
    if (this.failure) throw this.refusal(hook, op);
    return this.#guard(hook, op, member, check, this.host.timeoutMs);
  }

  #guard<T, U>(
    hook: string,
    op: string | undefined,
    member: () => Eventually<T>,
    check: (value: T) => U,
    timeoutMs: number,
  ): Eventual<U> {
    const result = this.invoke(hook, member, op);
    return isThenable(result) ? this.#await(result, hook, op, check, timeoutMs) : check(result);
  }

  #await<T, U>(
    result: PromiseLike<T>,
    hook: string,
    op: string | undefined,
    check: (value: T) => U,
    timeoutMs: number,
  ): Future<U> {
    const { scheduler } = this.runtime;
    const future = new Future<U>(scheduler);
    future.openEnded = this.isCustom;
    this.#outstanding.add(future);
    const settle = (outcome: () => T): void => {
      if (!this.#outstanding.delete(future)) return;
      future.follow(() => check(this.invoke(hook, outcome, op)));
    };
    if (result instanceof Future) {
      // The device has a queue of its own, which keeps the order and minds the deadline.
      result.whenSettled(() => settle(() => result.get() as T));
      return future;
    }
    this.lane.hold(future);
    const what = op === undefined ? hook : `${op} (${hook})`;
    const expire = (): void => {
      const late = new StatusError(
        'DEADLINE_EXCEEDED',
        `the promise for ${what} did not settle within ${timeoutMs} ms.`,
      );
      if (this.#closed) future.reject(this.stamp(late, hook));
      else this.lose(late);
    };
    future.whenSettled(scheduler.setDeadline(timeoutMs, expire));
    Promise.resolve(result).then(
      (value) => settle(() => value),
      (thrown: unknown) =>
        settle(() => {
          throw thrown;
        }),
    );
    return future;
  }
}
