// The other end of a `DeviceClient`: holds the real device, and calls it for each command. It knows of no transport.
import {
  checkResults,
  copyOf,
  KernelStates,
  loadModule,
  show,
  STANDARD_OPS,
  StatusError,
  statusOf,
  type CompilerGraph,
  type DeviceHost,
  type DeviceInput,
  type DeviceOp,
  type Eventually,
  type Fusion,
  type KernelCode,
  type ModuleKernel,
  type OpRecord,
  type OpSpec,
  type PhysicalDevice,
  type Program,
} from '../../sdk/index.js';
import { Donation } from './donation.js';
import { attempt, Failures, isLabelled, andThen } from './failures.js';
import {
  unpackOp,
  type Answer,
  type Command,
  type Extras,
  type Opened,
  type Request,
  type RequestOf,
  type Runner,
} from './messages.js';
import { Mirrors } from './mirrors.js';
import { Copies } from './server-copies.js';
import { serverHost, type Environment } from './server-host.js';
import { TensorTable } from './tensors.js';

const noAnswer = (): undefined => undefined;
/** Requests whose answers nobody reads. */
const UNREAD = new Set<Request[0]>(['load', 'mayEvict', 'forgetRecord', 'ping']);

export class DeviceServer {
  /** The last call in each slot. */
  readonly #calls = new Map<
    number,
    { readonly op: OpSpec; readonly fusion: Fusion | undefined; readonly runner: Runner | undefined }
  >();
  readonly #programs = new Map<number, Program>();
  readonly #records = new Map<string, OpRecord>();
  readonly #spans: NonNullable<Extras['spans']>[number][] = [];
  readonly #kernels = new Map<number, ModuleKernel | { readonly hook: string; readonly thrown: unknown }>();
  #host: DeviceHost | undefined;
  readonly #failures = new Failures();
  /** Set on opening. Until then there are no ids. */
  #tensors: TensorTable | undefined;
  #copies: Copies | undefined;
  #states = new KernelStates('');
  #methods: Record<string, (...args: unknown[]) => unknown> = {};

  constructor(
    readonly device: PhysicalDevice,
    readonly environment: Environment,
  ) {}

  /** Whether the device has work in hand that needs the event loop between commands. */
  get isBusy(): boolean {
    return this.#copies?.areUnderWay === true;
  }

  handle([released, request]: Command): Eventually<Answer | Extras> {
    for (const id of released) this.#copies!.release(id);
    return this.#copies?.hasUploads ? this.#answerAfterUploads(request) : this.#answer(request);
  }

  async #answerAfterUploads(request: Request): Promise<Answer | Extras> {
    await this.#copies!.storeUploads(request);
    return this.#answer(request);
  }

  #answer(request: Request): Eventually<Answer | Extras> {
    const answer = this.#carryOut(request);
    return UNREAD.has(request[0]) ? answer : andThen(answer, this.#withExtras);
  }

  readonly #withExtras = (answer: Answer): Answer | Extras => {
    const { unsent } = this.#failures;
    const isFull = this.#tensors?.mirrors.isFull;
    if (isFull) this.#tensors!.mirrors.isFull = false;
    if (this.#spans.length === 0 && unsent.length === 0 && !isFull) return answer;
    return { ...answer, spans: this.#spans.splice(0), failures: unsent.splice(0), isFull };
  };

  #carryOut(request: Request): Eventually<Answer> {
    const { device } = this;
    const host = this.#host!;
    switch (request[0]) {
      case 'run':
        return andThen(this.#run(request), noAnswer);
      case 'copyIn':
        return this.#copies!.copyIn(request);
      case 'copyOut':
        return this.#copies!.copyOut(request);
      case 'lend':
        return this.#copies!.lend(request[1]);
      case 'borrow':
        return this.#copies!.borrow(request);
      case 'reclaim':
        return this.#copies!.reclaim(request[1], request[2] ?? undefined);
      case 'ready':
        return this.#tensors!.withPayload(
          'ready',
          request[1],
          (payload) => (device.ready ? device.ready(payload, host) : device.sync?.(host)),
          () => undefined,
        );
      case 'supports':
        return this.#failures.answer('supports', request[1][0], () => this.#supports(unpackOp(request[1])));
      case 'summary':
        return this.#tensors!.withPayload(
          'summary',
          request[1],
          (payload) => device.summary!(payload, host),
          ({ data }) => show(data),
        );
      case 'compiles':
        return this.#failures.answer('compiles', request[1].name, () =>
          andThen(device.compiles!(request[1]), (takes) => takes === true),
        );
      case 'compile':
        return this.#failures.answer('compile', undefined, () => this.#compile(request[1], request[2]));
      case 'forgetRecord':
        return void (this.device.ops?.some(({ name }) => name === request[1]) || this.#records.delete(request[1]));
      case 'forget': {
        const program = this.#programs.get(request[1])!;
        this.#programs.delete(request[1]);
        return this.#failures.answer('compile', undefined, () =>
          this.#failures.unawaited('compile', program.dispose?.()),
        );
      }
      case 'load':
        return loadModule(request[2]).then(
          (code) =>
            void this.#kernels.set(request[1], {
              source: request[2],
              hook: request[3],
              code: code as KernelCode<unknown>,
            }),
          (thrown: unknown) => void this.#kernels.set(request[1], { hook: request[3], thrown }),
        );
      case 'method':
        return this.#failures.answer(request[1], undefined, () =>
          andThen(this.#methods[request[1]](...request[2]), structuredClone),
        );
      case 'open':
        return this.#failures.answer('open', undefined, () => this.#open(request[1], request[2]));
      case 'sync':
        return attempt(
          () => device.sync?.(host),
          () => undefined,
          (thrown) => void this.#failures.fail('', thrown, 'sync'),
        );
      case 'memory':
        return this.#failures.answer('memory', undefined, () => device.memory!());
      case 'clearCaches':
        return andThen(
          this.#failures.answer('delete', undefined, () => this.#states.clear()),
          (deleted) =>
            andThen(
              this.#failures.answer('clearCaches', undefined, () => device.clearCaches?.()),
              (cleared) => deleted ?? cleared,
            ),
        );
      case 'dispose':
        return this.#failures.answer('dispose', undefined, () => this.#dispose());
      case 'mayEvict':
        for (const [id, dtype, shape] of request[1]) {
          const entry = this.#tensors!.get(id);
          if (entry && !entry.outcome.failure) this.#tensors!.mirrors.add(entry, { dtype, shape });
        }
        return undefined;
      case 'release':
      case 'ping':
        return undefined;
    }
  }

  async #open(name: string, timeoutMs: number): Promise<Opened> {
    const { device } = this;
    const fail = (op: string, thrown: unknown, hook = 'execute'): StatusError => {
      const { code, message } = statusOf(thrown);
      const error = isLabelled(thrown) ? thrown : new StatusError(code, message, { op, hook, device: name });
      this.#failures.fail(op, error, hook);
      return error;
    };
    const recordSpan: DeviceHost['recordSpan'] = ({ op, thread, start, end, helps }) =>
      void this.#spans.push({ op, thread: thread === 'main' ? 'thread 0' : thread, start, end, helps });
    const dropMirrors = (): void => void (this.#tensors!.mirrors.isFull = true);
    for (const record of [...STANDARD_OPS, ...(device.ops ?? [])]) this.#records.set(record.name, record);
    this.#host = serverHost({
      name,
      timeoutMs,
      records: this.#records,
      fail,
      recordSpan,
      dropMirrors,
      environment: this.environment,
    });
    const mirrors = new Mirrors(device, this.#host, (payload) => this.#releasePayload(payload));
    this.#tensors = new TensorTable(mirrors, this.#failures);
    this.#copies = new Copies(device, this.#host, this.#tensors, (read, answer) =>
      this.environment.notify([read, this.#withExtras(answer)], answer?.failure ? undefined : answer?.moved),
    );
    this.#states = new KernelStates(name, (thrown) => void this.#failures.fail('', thrown, 'delete'));
    await device.open?.(this.#host);
    this.#methods = (device.methods?.(this.#host) ?? {}) as Record<string, () => unknown>;
    const methods = Object.keys(this.#methods).filter((method) => typeof this.#methods[method] === 'function');
    return { methods, properties: device.properties && { ...device.properties } };
  }

  async #dispose(): Promise<void> {
    await this.#copies?.finish();
    try {
      this.#states.clear();
    } finally {
      await this.device.dispose?.(this.#host);
    }
  }

  /** True if the device has made a program. Otherwise it has declined, perhaps with a reason. */
  #compile(id: number, graph: CompilerGraph): Eventually<true | string | undefined> {
    const compiled = attempt(
      () => this.#tensors!.mirrors.withRoom([], () => this.device.compile!(graph, this.#host!)),
      (program) => program,
      (thrown) => {
        if (statusOf(thrown).code !== 'UNIMPLEMENTED') throw thrown;
        return statusOf(thrown).message;
      },
    );
    return andThen(compiled, (program) => {
      if (program === undefined || typeof program === 'string') return program;
      if (typeof program?.run !== 'function')
        throw new StatusError(
          'INTERNAL',
          `it returned ${show(program)}, but it must return { run }, or undefined to decline.`,
        );
      this.#programs.set(id, program);
      return true;
    });
  }

  #supports(op: OpSpec): unknown {
    const { device } = this;
    const kernel = device.kernels && Object.hasOwn(device.kernels, op.name) ? device.kernels[op.name] : undefined;
    return kernel ? kernel.supports?.(op) : device.supports?.(op, this.#host!);
  }

  #run([, slot, ids, firstOutput, call, donated]: RequestOf<'run'>): Eventually<boolean> {
    if (call)
      this.#calls.set(slot, { op: unpackOp(call[0]), runner: call[1] ?? undefined, fusion: call[2] ?? undefined });
    const { op: spec, fusion, runner } = this.#calls.get(slot)!;
    const { name, attrs, outputs } = spec;
    const inputs = ids.map((id) => this.#tensors!.get(id));
    const donation = donated ? new Donation(inputs, donated) : undefined;
    // A mirror that is put back on the device gets a new payload.
    const describeOp = (): DeviceOp => {
      const given = spec.inputs.map(({ dtype, shape, value }, i) => ({
        dtype,
        shape,
        payload: inputs[i]?.payload,
        value,
      }));
      donation?.mark(given);
      return { name, attrs, inputs: given, outputs, fusion };
    };
    const { device } = this;
    if (runner?.[0] === 'program') {
      const run = (): Eventually<readonly unknown[]> => this.#programs.get(runner[1])!.run(describeOp());
      return this.#tensors!.produce('run', name, firstOutput, outputs.length, inputs, run, donation);
    }
    const plugin = runner && this.#kernels.get(runner[1])!;
    const own = device.kernels && Object.hasOwn(device.kernels, name) ? device.kernels[name] : undefined;
    return this.#tensors!.produce(
      plugin?.hook ?? (own ? 'run' : 'execute'),
      name,
      firstOutput,
      outputs.length,
      inputs,
      () => {
        const op = describeOp();
        if (!plugin) return own ? own.run(op, this.#host!) : device.execute!(op, this.#host!);
        if ('thrown' in plugin) throw plugin.thrown;
        if (!device.runModuleKernel) return this.#states.run(plugin.code, op);
        return device.runModuleKernel(op, plugin, this.#host!) ?? this.#runOnValues(plugin.code, op);
      },
      donation,
    );
  }

  /** Runs a plugin's kernel on typed arrays, for a device that will not run it on its own threads. */
  async #runOnValues(code: KernelCode<unknown>, op: DeviceOp): Promise<unknown[]> {
    const { device } = this;
    const host = this.#host!;
    const inputs: DeviceInput<unknown>[] = [];
    for (const input of op.inputs) {
      const payload = input.value ? undefined : copyOf(input.dtype, await device.copyOut(input.payload, input, host));
      inputs.push({ ...input, payload });
    }
    const arrays = checkResults(op, await this.#states.run(code, { ...op, inputs }));
    const payloads: unknown[] = [];
    try {
      for (const [i, { dtype, shape }] of op.outputs.entries())
        payloads.push(await device.copyIn({ dtype, shape, data: copyOf(dtype, arrays[i]) }, host));
      return payloads;
    } catch (thrown) {
      for (const payload of payloads) this.#tensors!.drop({ payload, refs: 1 });
      throw thrown;
    }
  }

  #releasePayload(payload: unknown): void {
    try {
      this.#failures.unawaited('release', this.device.release?.(payload, this.#host!));
    } catch (thrown) {
      this.#failures.fail('', thrown, 'release');
    }
  }
}
