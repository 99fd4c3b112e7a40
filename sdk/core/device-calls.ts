// Calls the members of a device that make, read and free payloads, and checks what they return.
import { isThenable, type Eventual, type Future } from '../base/async/future.js';
import { arrayNameOf, copyOf, isDataOf, type TensorData } from '../base/dtype.js';
import { formatSpec, sizeOf, type TensorSpec } from '../base/shape.js';
import type { CopyPolicy } from '../contract/context.js';
import type { CopySource, CustomOp, Device, DeviceInput, DeviceOp, Eventually, Program } from '../contract/device.js';
import { isTensor, type Tensor } from '../contract/tensor.js';
import type { CustomCall } from './custom-call.js';
import type { Driver } from './driver.js';
import { unchanged, type Hooks } from './hooks.js';
import type { Storage } from './storage.js';

export class DeviceCalls {
  readonly #driver: Driver;
  readonly #hooks: Hooks;

  constructor(driver: Driver, hooks: Hooks) {
    this.#driver = driver;
    this.#hooks = hooks;
  }

  /** Runs `op` by one of the device's members, or by a plugin's kernel. */
  execute<Op extends DeviceOp | CustomOp>(
    hook: string,
    member: (op: Op) => Eventually<readonly unknown[]>,
    op: Op,
  ): Eventual<readonly unknown[]> {
    if (this.#driver.failure) throw this.#hooks.refusal(hook, op.name);
    let result: Eventually<readonly unknown[]>;
    this.#driver.runtime.reentry.enter();
    try {
      result = member(op);
    } catch (thrown) {
      throw this.#hooks.stamp(thrown, hook, op.name);
    } finally {
      this.#driver.runtime.reentry.leave();
    }
    if (!isThenable(result)) return this.#checkOutputs(result, op, hook);
    return this.#awaitOutputs(result, hook, op);
  }

  executeCustom(op: CustomOp, policy: CopyPolicy, call?: CustomCall, program?: Program): Eventual<readonly unknown[]> {
    const run = program ? this.#programRunner(program) : this.#executeCustom;
    return call ? this.#executeAs(call, policy, run, op) : this.#driver.runtime.scopes.runBare(policy, run, op);
  }

  #executeAs(
    call: CustomCall,
    policy: CopyPolicy,
    run: (op: CustomOp) => Eventual<readonly unknown[]>,
    op: CustomOp,
  ): Eventual<readonly unknown[]> {
    return call.run(
      policy,
      (scope) => this.#driver.runtime.scopes.run(scope, run, op),
      (outputs = []) => [...outputs, ...op.inputs.map(({ payload }) => payload)],
    );
  }

  #programRunner(program: Program): (op: CustomOp) => Eventual<readonly unknown[]> {
    return (op) => this.execute('run', () => program.run(op as DeviceOp), op);
  }

  readonly #executeCustom = (op: CustomOp): Eventual<readonly unknown[]> =>
    this.execute('execute', this.#customMember, op);
  readonly #customMember = (op: CustomOp): Eventually<readonly unknown[]> =>
    this.#driver.custom.execute(op, this.#driver.host);

  copyIn(source: Parameters<Device['copyIn']>[0], call?: CustomCall): Eventual<unknown> {
    const member = (): unknown => this.#driver.definition.copyIn(source as CopySource, this.#driver.host);
    return this.#copy('copyIn', member, unchanged, call, undefined);
  }

  copyFrom(source: DeviceInput<unknown> & { readonly device: string }): Eventual<unknown> {
    return this.#hooks.call('copyFrom', () => this.#driver.physical.copyFrom!(source, this.#driver.host));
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
        this.#driver.isCustom &&
        isTensor(data) &&
        data.device !== this.#driver.name &&
        data.dtype === dtype &&
        sizeOf(data.shape) === sizeOf(shape)
      )
        return data;
      if (isDataOf(dtype, data) && data.length === sizeOf(shape))
        return this.#driver.physical.hostMemory || this.#driver.physical.separateMemory ? data : copyOf(dtype, data);
      const producers = storage.producer
        ? `copyOut, and the ${storage.producer} kernel that made the payload`
        : 'copyIn and copyOut';
      throw this.#hooks.fault(
        'copyOut',
        storage.producer,
        data,
        `a ${formatSpec(spec)} tensor needs ${sizeOf(shape)} elements in a ${arrayNameOf(dtype)}. Check ${producers}.`,
      );
    };
    const { payload } = storage;
    return this.#copy(
      'copyOut',
      () => this.#driver.definition.copyOut(payload, spec, this.#driver.host),
      check,
      call,
      payload,
    );
  }

  #copy<U>(
    hook: string,
    member: () => unknown,
    check: (value: unknown) => U,
    call: CustomCall | undefined,
    payload: unknown,
  ): Eventual<U> {
    if (!call) return this.#hooks.callAndCheck(hook, undefined, member, check);
    const { scopes } = this.#driver.runtime;
    return call.run(
      scopes.current().copyPolicy,
      (scope) => this.#hooks.callAndCheck(hook, undefined, () => scopes.run(scope, member), check),
      (result) => [result, payload],
    );
  }

  /** A custom payload's own dtype and shape, if the device tells them. If that fails, the payload is released. */
  describe(payload: unknown, op: string): TensorSpec | undefined {
    try {
      const spec = this.#driver.custom.describe?.(payload);
      return spec?.shape ? spec : this.#hooks.atOnce('describe', spec);
    } catch (thrown) {
      this.release(payload);
      throw this.#hooks.stamp(thrown, 'describe', op);
    }
  }

  /** What is inside a wrapper's or a group's payload. */
  open(hook: 'unwrap' | 'unpack', payload: unknown): Tensor | readonly Tensor[] {
    try {
      return this.#hooks.atOnce(
        hook,
        hook === 'unwrap' ? this.#driver.custom.unwrap!(payload) : this.#driver.custom.unpack!(payload),
      );
    } catch (thrown) {
      throw this.#hooks.stamp(thrown, hook);
    }
  }

  #awaitOutputs(result: PromiseLike<unknown>, hook: string, op: DeviceOp | CustomOp): Future<readonly unknown[]> {
    return this.#hooks.awaitResult(
      result,
      hook,
      op.name,
      (outputs) => this.#checkOutputs(outputs, op, hook),
      this.#driver.host.timeoutMs,
    );
  }

  #checkOutputs(outputs: unknown, op: DeviceOp | CustomOp, hook: string): readonly unknown[] {
    if (Array.isArray(outputs) && (op.outputs === undefined || outputs.length === op.outputs.length)) return outputs;
    return this.#refuseOutputs(outputs, op, hook);
  }

  #refuseOutputs(outputs: unknown, op: DeviceOp | CustomOp, hook: string): never {
    const error = this.#hooks.fault(
      hook,
      op.name,
      outputs,
      `${op.name} needs an array with one item per output (${op.outputs?.length ?? 'any number'}).`,
    );
    for (const output of Array.isArray(outputs) ? new Set(outputs) : []) {
      if (op.inputs.some((input) => input.payload === output || (input as { tensor?: Tensor }).tensor === output))
        continue;
      if (this.#driver.isCustom && isTensor(output)) output.dispose();
      else this.release(output);
    }
    throw error;
  }

  /** Never throws: nobody is there to catch it, so a failure waits for `ctx.sync`. */
  release(payload: unknown): void {
    if (!this.#driver.definition.release) return;
    // Waiting calls hold their own inputs, so only a call that is under way has to end first.
    if (this.#driver.lane.awaitsPromise && !this.#driver.failure) this.#releaseLater(payload);
    else this.#release(payload);
  }

  #releaseLater(payload: unknown): void {
    void this.#driver.lane.run([], () => this.#release(payload));
  }

  #release(payload: unknown): void {
    this.#driver.runtime.reentry.enter();
    try {
      const result: unknown = this.#driver.definition.release!(payload, this.#driver.host);
      if (result !== undefined) this.#hooks.unawaited('release', result);
    } catch (thrown) {
      this.#hooks.report('release', thrown);
    } finally {
      this.#driver.runtime.reentry.leave();
    }
  }
}
