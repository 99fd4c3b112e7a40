// The thread of a worker device: makes the device, and calls it for each command.
import { onRejection } from '../../kit/index.js';
import {
  checkResults,
  copyOf,
  defineDevice,
  invalid,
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
  type ResolvedModule,
} from '../../sdk/index.js';
import { writeConsoleDirectly } from './console.js';
import { attempt, Failures, isLabelled, then } from './failures.js';
import {
  unpackOp,
  type Answer,
  type Command,
  type Description,
  type Request,
  type Runner,
  type Timed,
} from './messages.js';
import { Mirrors, type Held } from './mirrors.js';
import { dataOf, serve } from './serve.js';
import { Slots } from './slots.js';
import { threadHost } from './thread-host.js';
import type { ThreadTask } from './thread.js';
import { MIN_RETURNED_BYTES } from './upload-buffers.js';

export async function host(task: ThreadTask): Promise<Answer<Description>> {
  writeConsoleDirectly();
  try {
    const device = defineDevice((await loadModule(dataOf(task) as ResolvedModule)) as PhysicalDevice);
    if ((device.kind as string) === 'custom') {
      throw invalid(
        `${device.name} is a custom device, which works through the context's other devices. Register it in place, over a worker device.`,
      );
    }
    const hosted = new Hosted(device, task);
    serve(task, (command: Command) => hosted.handle(command), {
      transferOf: (answer: Answer) => (answer?.failure ? undefined : answer?.moved),
    });
    return { value: describe(device) };
  } catch (thrown) {
    return { failure: { ...statusOf(thrown), id: 0, hook: 'factory', op: undefined } };
  }
}

function describe(device: PhysicalDevice): Description {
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
    compile: device.compile && { asks: device.compiles !== undefined, fuses: device.fuses === true },
    hasMemory: device.memory !== undefined,
    hasSummary: device.summary !== undefined,
    timesItself: device.timesItself === true,
    separateMemory: device.separateMemory === true,
    family: device.loans && String(device.family),
  };
}

const noAnswer = (): undefined => undefined;

class Hosted {
  readonly #forms = new Map<
    number,
    { readonly op: OpSpec; readonly fusion: Fusion | undefined; readonly runner: Runner | undefined }
  >();
  readonly #programs = new Map<number, Program>();
  /** By id, a slot for each loan of it that is out. The id itself may be released meanwhile. */
  readonly #lent = new Map<number, Held[]>();
  readonly #spans: NonNullable<Timed['spans']>[number][] = [];
  readonly #kernels = new Map<number, ModuleKernel | { readonly hook: string; readonly thrown: unknown }>();
  #host: DeviceHost | undefined;
  readonly #failures = new Failures();
  /** Set on opening. Until then there are no ids. */
  #slots: Slots | undefined;
  #states = new KernelStates('');
  #methods: Record<string, (...args: unknown[]) => unknown> = {};

  constructor(
    readonly device: PhysicalDevice,
    readonly task: ThreadTask,
  ) {}

  handle([released, request]: Command): Eventually<Answer | Timed> {
    for (const id of released) this.#slots!.release(id);
    const answer = this.#carryOut(request);
    // Nobody reads the answers to these two.
    return request[0] === 'load' || request[0] === 'mayEvict' ? answer : then(answer, this.#withNews);
  }

  readonly #withNews = (answer: Answer): Answer | Timed => {
    const { unsent } = this.#failures;
    const isFull = this.#slots?.mirrors.isFull;
    if (isFull) this.#slots!.mirrors.isFull = false;
    if (this.#spans.length === 0 && unsent.length === 0 && !isFull) return answer;
    return { ...answer, spans: this.#spans.splice(0), failures: unsent.splice(0), isFull };
  };

  #carryOut(request: Request): Eventually<Answer> {
    const { device } = this;
    const host = this.#host!;
    switch (request[0]) {
      case 'run':
        return then(this.#run(request), noAnswer);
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
        return this.#slots!.withPayload(
          'ready',
          request[1],
          (payload) => (device.ready ? device.ready(payload, host) : device.sync?.(host)),
          () => undefined,
        );
      case 'supports':
        return this.#failures.answer('supports', request[1][0], () => this.#supports(unpackOp(request[1])));
      case 'summary':
        return this.#slots!.withPayload(
          'summary',
          request[1],
          (payload) => device.summary!(payload, host),
          ({ data }) => show(data),
        );
      case 'compiles':
        return this.#failures.answer('compiles', request[1].name, () =>
          then(device.compiles!(request[1]), (takes) => takes === true),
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
          then(this.#methods[request[1]](...request[2]), structuredClone),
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
        return then(
          this.#failures.answer('delete', undefined, () => this.#states.clear()),
          (deleted) =>
            then(
              this.#failures.answer('clearCaches', undefined, () => device.clearCaches?.()),
              (cleared) => deleted ?? cleared,
            ),
        );
      case 'dispose':
        return this.#failures.answer('dispose', undefined, () => this.#dispose());
      case 'mayEvict':
        for (const [id, dtype, shape] of request[1]) {
          const slot = this.#slots!.get(id);
          if (slot && !slot.outcome.failure) this.#slots!.mirrors.add(slot, { dtype, shape });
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
    const dropMirrors = (): void => void (this.#slots!.mirrors.isFull = true);
    this.#host = threadHost({ name, timeoutMs, ops: device.ops ?? [], fail, recordSpan, dropMirrors, task: this.task });
    const mirrors = new Mirrors(device, this.#host, (payload) => this.#releasePayload(payload));
    this.#slots = new Slots(mirrors, this.#failures);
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

  /** Nobody waits for this, so a failure is that of each run. */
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
    const copy = (): Eventually<unknown[]> => then(this.device.copyIn(tensor, this.#host!), (payload) => [payload]);
    return then(this.#slots!.produce('copyIn', '', id, 1, [], copy), (isMade) => {
      if (tensor.mirror && isMade) this.#slots!.mirrors.add(this.#slots!.get(id)!, tensor);
      const { buffer, byteLength } = tensor.data as Uint8Array<ArrayBuffer>;
      const goesBack = isMade && this.device.separateMemory && byteLength >= MIN_RETURNED_BYTES;
      return goesBack ? { value: buffer, moved: [buffer] } : undefined;
    });
  }

  #copyOut([, id, dtype, shape]: Extract<Request, readonly ['copyOut', ...unknown[]]>): Eventually<Answer> {
    const { device } = this;
    // A copy, or the whole buffer that a view points into would cross the thread.
    const read = (payload: unknown): unknown => then(device.copyOut(payload, { dtype, shape }, this.#host!), compact);
    return then(
      this.#slots!.withPayload('copyOut', id, read, ({ data }) => copyOf(dtype, data)),
      (answer) => {
        const data = answer?.failure ? undefined : (answer?.value as Uint8Array<ArrayBuffer> | undefined);
        const moves = device.separateMemory && data && data.byteLength >= MIN_RETURNED_BYTES;
        return moves ? { value: data, moved: [data.buffer] } : answer;
      },
    );
  }

  #lend(id: number): Eventually<Answer> {
    const slot = this.#slots!.get(id)!;
    const { failure } = slot.outcome;
    if (failure) return { failure };
    const lend = (): unknown => this.#slots!.mirrors.withRoom([slot], () => this.device.loans!.lend(slot.payload));
    return then(this.#failures.answer('lend', undefined, lend), (answer) => {
      if (answer?.failure) return answer;
      slot.ids++;
      this.#lent.set(id, [...(this.#lent.get(id) ?? []), slot]);
      return answer;
    });
  }

  #borrow([, id, loan, spec]: Extract<Request, readonly ['borrow', ...unknown[]]>): Eventually<Answer> {
    let receipt: unknown;
    const borrow = (): Eventually<unknown[]> =>
      then(this.device.loans!.borrow(loan, spec), (made) => ((receipt = made.receipt), [made.payload]));
    return then(this.#slots!.produce('borrow', '', id, 1, [], borrow), () => ({ value: receipt }));
  }

  #reclaim(id: number, receipt: unknown): Eventually<Answer> {
    const loans = this.#lent.get(id)!;
    const held = loans.pop()!;
    if (loans.length === 0) this.#lent.delete(id);
    return then(
      this.#failures.answer('reclaim', undefined, () => this.device.loans!.reclaim(receipt)),
      (answer) => (this.#slots!.drop(held), answer),
    );
  }

  #run([, form, ids, firstOutput, call]: Extract<Request, readonly ['run', ...unknown[]]>): Eventually<boolean> {
    if (call)
      this.#forms.set(form, { op: unpackOp(call[0]), runner: call[1] ?? undefined, fusion: call[2] ?? undefined });
    const { op: spec, fusion, runner } = this.#forms.get(form)!;
    const { name, attrs, outputs } = spec;
    const slots = ids.map((id) => this.#slots!.get(id));
    // A mirror that is put back on the device gets a new payload.
    const describeOp = (): DeviceOp => ({
      name,
      attrs,
      inputs: spec.inputs.map(({ dtype, shape, value }, i) => ({ dtype, shape, payload: slots[i]?.payload, value })),
      outputs,
      fusion,
    });
    const { device } = this;
    if (runner?.[0] === 'program')
      return this.#slots!.produce('run', name, firstOutput, outputs.length, slots, () =>
        this.#programs.get(runner[1])!.run(describeOp()),
      );
    const plugin = runner && this.#kernels.get(runner[1])!;
    const own = device.kernels && Object.hasOwn(device.kernels, name) ? device.kernels[name] : undefined;
    return this.#slots!.produce(
      plugin?.hook ?? (own ? 'run' : 'execute'),
      name,
      firstOutput,
      outputs.length,
      slots,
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
      for (const payload of payloads) this.#slots!.drop({ payload, ids: 1 });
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
