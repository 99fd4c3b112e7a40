// Picks what runs an op on a physical device: a plugin's kernel, the device's own kernel, or its `execute`.
import { chain, Future, isThenable, onRejection, recover, settleAll, type Eventual } from '../base/async/future.js';
import { clock } from '../base/clock.js';
import { copyOf, isNarrow, type DType, type TensorData } from '../base/dtype.js';
import { StatusError } from '../base/status.js';
import type { DeviceOp, Eventually, Kernel, ModuleKernel, Program, Support } from '../contract/device.js';
import type { OpSpec } from '../contract/op.js';
import { checkResults } from '../ops/reference.js';
import type { Driver } from './driver.js';
import { KernelStates } from './kernel-states.js';
import type { RegisteredKernel } from './kernel-table.js';

export interface Runner {
  readonly how: 'kernel';
  /** Set if it is a plugin's kernel. */
  readonly kernel?: ModuleKernel | 'function';
  /** Names of inputs that it reads as values, besides the op's own host inputs. */
  readonly hostInputs?: readonly string[];
  run(op: DeviceOp): Eventual<readonly unknown[]>;
}

interface Candidate extends Runner {
  /** Names it in errors. */
  readonly hook: string;
  readonly dtypes?: readonly DType[];
  readonly supports?: (op: OpSpec) => Support;
}

const ignore = (): void => undefined;

export class Runners {
  readonly #driver: Driver;
  readonly #states: KernelStates;
  readonly #kernels: ReadonlyMap<string, Candidate>;
  readonly #execute: Candidate | undefined;
  readonly #registered = new WeakMap<RegisteredKernel, Candidate>();

  constructor(driver: Driver) {
    const { physical: device, host } = driver;
    this.#driver = driver;
    this.#states = new KernelStates(driver.name, (thrown) => driver.hooks.report('delete', thrown));
    const own = (hook: string, kernel: Kernel): Candidate => {
      const member = (op: DeviceOp): Eventually<readonly unknown[]> => kernel.run(op, host);
      const timed = device.timesItself ? member : this.#timed(member);
      const { spans } = driver.runtime;
      return {
        how: 'kernel',
        hook,
        kernel: undefined,
        hostInputs: undefined,
        dtypes: kernel.dtypes,
        supports: kernel.supports?.bind(kernel),
        run: (op) => driver.calls.execute(hook, spans.any ? timed : member, op),
      };
    };
    this.#kernels = new Map(Object.entries(device.kernels ?? {}).map(([op, kernel]) => [op, own('run', kernel)]));
    const supports = device.supports && ((op: OpSpec): Support => device.supports!(op, host));
    this.#execute = device.execute && own('execute', { run: device.execute.bind(device), supports });
  }

  /** What will run `op`, or else why nothing will. `byNameOnly` leaves out the device's `execute`. */
  select(op: OpSpec, mainType: DType | undefined, byNameOnly?: boolean): Runner | string {
    const driver = this.#driver;
    const unstored = driver.unstoredTypeOf(op);
    if (unstored) return `it does not store ${unstored}`;
    const own =
      (this.#kernels.size > 0 ? this.#kernels.get(op.name) : undefined) ?? (byNameOnly ? undefined : this.#execute);
    const registered = driver.physical.ownKernelsOnly ? undefined : driver.runtime.kernels.of(op.name);
    if (registered || op.attrs._kernel !== undefined) return this.#selectAmong(registered ?? [], own, op, mainType);

    return own ? (this.#objection(own, op, mainType) ?? own) : `it has no ${op.name} kernel`;
  }

  #selectAmong(
    registered: readonly RegisteredKernel[],
    own: Candidate | undefined,
    op: OpSpec,
    mainType: DType | undefined,
  ): Runner | string {
    const driver = this.#driver;
    const label = op.attrs._kernel;
    const matching = registered.filter(
      (kernel) => kernel.deviceType === driver.parsedName.type && kernel.label === label,
    );
    const candidates = matching.map((kernel) => this.#candidateFor(kernel));
    if (own && label === undefined) candidates.splice(matching.filter(({ priority }) => priority > -1).length, 0, own);
    const objections: string[] = [];
    for (const candidate of candidates) {
      const objection = this.#objection(candidate, op, mainType);
      if (objection === undefined) return candidate;
      objections.push(objection);
    }
    return (
      objections.join('; ') || `it has no ${op.name} kernel${typeof label === 'string' ? ` labelled '${label}'` : ''}`
    );
  }

  forProgram(program: Program): Runner {
    const member = (op: DeviceOp): Eventually<readonly unknown[]> => program.run(op);
    const timed = this.#driver.physical.timesItself ? member : this.#timed(member);
    return { how: 'kernel', run: (op) => this.#driver.calls.execute('run', timed, op) };
  }

  /** Deletes the states that kernels have on this thread. */
  clear(): void {
    try {
      this.#states.clear();
    } catch (thrown) {
      this.#driver.hooks.report('delete', thrown);
    }
  }

  #objection({ dtypes, supports, kernel }: Candidate, op: OpSpec, mainType: DType | undefined): string | undefined {
    if (dtypes && mainType && !dtypes.includes(mainType))
      return `its ${op.name} kernel takes ${dtypes.join(', ')}, not ${mainType}`;
    // A plugin's kernel cannot know what the device stores, so it gets a narrow dtype only by listing it.
    const unasked =
      kernel && [...op.inputs, ...op.outputs].find(({ dtype }) => isNarrow(dtype) && !dtypes?.includes(dtype));
    if (unasked) return `its ${op.name} kernel does not list ${unasked.dtype}`;
    if (!supports) return undefined;
    let support: unknown;
    this.#driver.runtime.reentry.enter();
    try {
      support = supports(op);
      if (support === undefined || support === true) return undefined;
      onRejection(support, ignore);
      if (isThenable(support)) throw new StatusError('INTERNAL', 'it returned a promise. Answer at once.');
    } catch (thrown) {
      throw this.#driver.hooks.stamp(thrown, 'supports', op.name);
    } finally {
      this.#driver.runtime.reentry.leave();
    }
    return typeof support === 'string' && support !== '' ? support : `it declined ${op.name}`;
  }

  #candidateFor(kernel: RegisteredKernel): Candidate {
    let candidate = this.#registered.get(kernel);
    if (candidate) return candidate;
    const driver = this.#driver;
    const { physical: device, host } = driver;
    const { code, source, dtypes, hostInputs } = kernel;
    const hook = `the kernel from plugin ${kernel.plugin}`;
    const here = this.#timed((op) => this.#states.run(code, op));
    const there = source && { source, code, hook };
    const run: Runner['run'] = (op) => {
      if (!device.runModuleKernel) return driver.calls.execute(hook, here, op);
      const payloads =
        there && !driver.failure
          ? driver.hooks.invoke(hook, () => device.runModuleKernel!(op, there, host), op.name)
          : undefined;
      return payloads ? driver.calls.execute(hook, () => payloads, op) : runOnValues(driver, hook, here, op);
    };
    this.#registered.set(
      kernel,
      (candidate = {
        how: 'kernel',
        hook,
        kernel: there ?? 'function',
        hostInputs,
        dtypes,
        supports: code.supports?.bind(code),
        run,
      }),
    );
    return candidate;
  }

  #timed(member: (op: DeviceOp) => Eventually<readonly unknown[]>): typeof member {
    const { host } = this.#driver;
    return (op) => {
      if (!host.timing) return member(op);
      const start = clock();
      const end = (): void => host.recordSpan({ op: op.name, thread: 'main', start, end: clock() });
      const result = member(op);
      if (result instanceof Future) result.whenSettled(end);
      else if (isThenable(result)) return Promise.resolve(result).finally(end);
      else end();
      return result;
    };
  }
}

/** Runs a function kernel for a device whose payloads belong to other threads, on typed arrays. */
function runOnValues(
  driver: Driver,
  hook: string,
  member: (op: DeviceOp) => Eventually<readonly unknown[]>,
  op: DeviceOp,
): Eventual<unknown[]> {
  const settled = <T>(value: Eventual<T>): T => (value instanceof Future ? value.get() : value);
  const reads = op.inputs.map((input) => (input.value ? undefined : driver.calls.copyOut(input, input)));
  const results = chain(settleAll(reads), () => {
    const inputs = op.inputs.map((input, i) => ({ ...input, payload: settled(reads[i]) }));
    return driver.hooks.call(hook, () => member({ ...op, inputs }), op.name);
  });
  return chain(results, (unchecked) => {
    const arrays: TensorData[] = driver.hooks.ask(hook, () => checkResults(op, unchecked), op.name);
    const payloads: Eventual<unknown>[] = [];
    const copyAll = (): Eventual<void> => {
      op.outputs.forEach(({ dtype, shape }, i) =>
        payloads.push(
          driver.calls.copyIn({
            dtype,
            shape,
            data: driver.physical.hostMemory ? arrays[i] : copyOf(dtype, arrays[i]),
          }),
        ),
      );
      return settleAll(payloads);
    };
    const copied = recover(copyAll, (error) => {
      for (const payload of payloads)
        void recover(
          () => chain(payload, (made) => driver.calls.release(made)),
          () => undefined,
        );
      throw error;
    });
    return chain(copied, () => payloads.map(settled));
  });
}
