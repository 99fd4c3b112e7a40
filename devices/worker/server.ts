// The other end of a `DeviceClient`: holds the real device, and calls it for each command. It knows of no transport.
import { onRejection } from '../../kit/index.js';
import {
  checkResults,
  copyOf,
  KernelStates,
  loadModule,
  show,
  StatusError,
  statusOf,
  type DeviceHost,
  type DeviceInput,
  type DeviceOp,
  type Eventually,
  type Fusion,
  type Graph,
  type KernelCode,
  type ModuleKernel,
  type OpSpec,
  type PhysicalDevice,
  type Program,
} from '../../sdk/index.js';
import { attempt, Failures, isLabelled, andThen } from './failures.js';
import {
  unpackOp,
  type Answer,
  type Command,
  type Description,
  type Request,
  type Runner,
  type Extras,
} from './messages.js';
import { Mirrors, type CountedPayload } from './mirrors.js';
import { serverHost, type Environment } from './server-host.js';
import { TensorTable } from './tensors.js';
import { MIN_RETURNED_BYTES } from './upload-buffers.js';

export function describeDevice(device: PhysicalDevice): Description {
  return {
    name: device.name,
    dtypes: device.dtypes,
    kernels: Object.entries(device.kernels ?? {}).map(([op, kernel]) => ({
      op,
      dtypes: kernel.dtypes,
      asks: 'supports' in kernel,
    })),
    execute: device.execute && { asks: device.supports !== undefined },
    ops: (device.ops ?? []).map(({ name }) => name),
    compile: device.compile && {
      asks: device.compiles !== undefined,
      fuses: device.fuses === true,
      fusesCasts: device.fusesCasts === true,
    },
    hasMemory: device.memory !== undefined,
    hasSummary: device.summary !== undefined,
    timesItself: device.timesItself === true,
    separateMemory: device.separateMemory === true,
    family: device.loans && String(device.family),
  };
}

const noAnswer = (): undefined => undefined;

export class DeviceServer {
  /** The last call in each slot. */
  readonly #calls = new Map<
    number,
    { readonly op: OpSpec; readonly fusion: Fusion | undefined; readonly runner: Runner | undefined }
  >();
  readonly #programs = new Map<number, Program>();
  /** By id, an entry for each loan of it that is out. The id itself may be released meanwhile. */
  readonly #lent = new Map<number, CountedPayload[]>();
  readonly #spans: NonNullable<Extras['spans']>[number][] = [];
  readonly #kernels = new Map<number, ModuleKernel | { readonly hook: string; readonly thrown: unknown }>();
  #host: DeviceHost | undefined;
  readonly #failures = new Failures();
  /** Set on opening. Until then there are no ids. */
  #tensors: TensorTable | undefined;
  #states = new KernelStates('');
  #methods: Record<string, (...args: unknown[]) => unknown> = {};

  constructor(
    readonly device: PhysicalDevice,
    readonly environment: Environment,
  ) {}

  handle([released, request]: Command): Eventually<Answer | Extras> {
    for (const id of released) this.#tensors!.release(id);
    const answer = this.#carryOut(request);
    // Nobody reads the answers to these two.
    return request[0] === 'load' || request[0] === 'mayEvict' ? answer : andThen(answer, this.#withExtras);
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
        return this.#copyIn(request);
      case 'copyOut':
        return this.#copyOut(request);
      case 'lend':
        return this.#lend(request[1]);
      case 'borrow':
        return this.#borrow(request);
      case 'reclaim':
        return this.#reclaim(request[1], request[2] ?? undefined);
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
        return void this.#programs.set(request[1], this.#compile(request[2]));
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
        return undefined;
    }
  }

  async #open(name: string, timeoutMs: number): Promise<string[]> {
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
    this.#host = serverHost({
      name,
      timeoutMs,
      device,
      fail,
      recordSpan,
      dropMirrors,
      environment: this.environment,
    });
    const mirrors = new Mirrors(device, this.#host, (payload) => this.#releasePayload(payload));
    this.#tensors = new TensorTable(mirrors, this.#failures);
    this.#states = new KernelStates(name, (thrown) => void this.#failures.fail('', thrown, 'delete'));
    await device.open?.(this.#host);
    this.#methods = (device.methods?.(this.#host) ?? {}) as Record<string, () => unknown>;
    return Object.keys(this.#methods).filter((method) => typeof this.#methods[method] === 'function');
  }

  async #dispose(): Promise<void> {
    try {
      this.#states.clear();
    } finally {
      await this.device.dispose?.(this.#host);
    }
  }

  /** Nobody waits for compiling, so if it fails, each run of the program fails. */
  #compile(graph: Graph): Program {
    try {
      const program = this.device.compile!(graph, this.#host!);
      if (typeof program?.run === 'function') return program;
      onRejection(program, () => undefined);
      throw new StatusError('INTERNAL', `it returned ${show(program)}, but it must return { run }, at once.`);
    } catch (thrown) {
      return { run: () => Promise.reject(this.#host!.label(thrown, 'compile', 'Call')) };
    }
  }

  #supports(op: OpSpec): unknown {
    const { device } = this;
    const kernel = device.kernels && Object.hasOwn(device.kernels, op.name) ? device.kernels[op.name] : undefined;
    return kernel ? kernel.supports?.(op) : device.supports?.(op, this.#host!);
  }

  #copyIn([, id, tensor]: Extract<Request, readonly ['copyIn', ...unknown[]]>): Eventually<Answer> {
    const copy = (): Eventually<unknown[]> => andThen(this.device.copyIn(tensor, this.#host!), (payload) => [payload]);
    return andThen(this.#tensors!.produce('copyIn', '', id, 1, [], copy), (isMade) => {
      if (tensor.mirror && isMade) this.#tensors!.mirrors.add(this.#tensors!.get(id)!, tensor);
      const { buffer, byteLength } = tensor.data as Uint8Array<ArrayBuffer>;
      const goesBack = isMade && this.device.separateMemory && byteLength >= MIN_RETURNED_BYTES;
      return goesBack ? { value: buffer, moved: [buffer] } : undefined;
    });
  }

  #copyOut([, id, dtype, shape]: Extract<Request, readonly ['copyOut', ...unknown[]]>): Eventually<Answer> {
    const { device } = this;
    // A view is copied, since otherwise the whole buffer that it points into would be sent.
    const read = (payload: unknown): unknown =>
      andThen(device.copyOut(payload, { dtype, shape }, this.#host!), compact);
    return andThen(
      this.#tensors!.withPayload('copyOut', id, read, ({ data }) => copyOf(dtype, data)),
      (answer) => {
        const data = answer?.failure ? undefined : (answer?.value as Uint8Array<ArrayBuffer> | undefined);
        const moves = device.separateMemory && data && data.byteLength >= MIN_RETURNED_BYTES;
        return moves ? { value: data, moved: [data.buffer] } : answer;
      },
    );
  }

  #lend(id: number): Eventually<Answer> {
    const entry = this.#tensors!.get(id)!;
    const { failure } = entry.outcome;
    if (failure) return { failure };
    const lend = (): unknown => this.#tensors!.mirrors.withRoom([entry], () => this.device.loans!.lend(entry.payload));
    return andThen(this.#failures.answer('lend', undefined, lend), (answer) => {
      if (answer?.failure) return answer;
      entry.refs++;
      this.#lent.set(id, [...(this.#lent.get(id) ?? []), entry]);
      return answer;
    });
  }

  #borrow([, id, loan, spec]: Extract<Request, readonly ['borrow', ...unknown[]]>): Eventually<Answer> {
    let receipt: unknown;
    const borrow = (): Eventually<unknown[]> =>
      andThen(this.device.loans!.borrow(loan, spec), (made) => ((receipt = made.receipt), [made.payload]));
    return andThen(this.#tensors!.produce('borrow', '', id, 1, [], borrow), () => ({ value: receipt }));
  }

  #reclaim(id: number, receipt: unknown): Eventually<Answer> {
    const loans = this.#lent.get(id)!;
    const entry = loans.pop()!;
    if (loans.length === 0) this.#lent.delete(id);
    return andThen(
      this.#failures.answer('reclaim', undefined, () => this.device.loans!.reclaim(receipt)),
      (answer) => (this.#tensors!.drop(entry), answer),
    );
  }

  #run([, slot, ids, firstOutput, call]: Extract<Request, readonly ['run', ...unknown[]]>): Eventually<boolean> {
    if (call)
      this.#calls.set(slot, { op: unpackOp(call[0]), runner: call[1] ?? undefined, fusion: call[2] ?? undefined });
    const { op: spec, fusion, runner } = this.#calls.get(slot)!;
    const { name, attrs, outputs } = spec;
    const inputs = ids.map((id) => this.#tensors!.get(id));
    // A mirror that is put back on the device gets a new payload.
    const describeOp = (): DeviceOp => ({
      name,
      attrs,
      inputs: spec.inputs.map(({ dtype, shape, value }, i) => ({ dtype, shape, payload: inputs[i]?.payload, value })),
      outputs,
      fusion,
    });
    const { device } = this;
    if (runner?.[0] === 'program')
      return this.#tensors!.produce('run', name, firstOutput, outputs.length, inputs, () =>
        this.#programs.get(runner[1])!.run(describeOp()),
      );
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

/** What the dispatching thread can check: an array that owns its memory, or else a description. */
function compact(data: unknown): unknown {
  if (Array.isArray(data) && data.every((item) => typeof item === 'string')) return data;
  if (!ArrayBuffer.isView(data) || data instanceof DataView) return show(data);
  const isWhole = data.buffer instanceof ArrayBuffer && data.byteLength === data.buffer.byteLength;
  return isWhole ? data : (Uint8Array.prototype.slice as (this: unknown) => unknown).call(data);
}
