// `workerDevice`: stands in, on the dispatching thread, for a device that lives on another.
import { types } from 'node:util';
import {
  checkOptions,
  defineDevice,
  expr,
  invalid,
  MODULE_REF,
  option,
  resolveModule,
  setDeadline,
  STANDARD_OPS,
  StatusError,
  statusOf,
  type DeviceHost,
  type GraphNode,
  type Kernel,
  type ModuleRef,
  type OpSpec,
  type PhysicalDevice,
} from '../../sdk/index.js';
import { Channel } from './channel.js';
import { familyNamed, membersIn } from './families.js';
import type { Answer, Description } from './messages.js';
import { Remote } from './remote.js';
import { threadModule } from './thread.js';

/** `supports` and `compiles` answer on the dispatching thread in place of the device's own, which cost a round trip. */
export interface WorkerOptions extends ModuleRef, Pick<PhysicalDevice, 'supports' | 'compiles'> {
  /** Replaces the device's own name. */
  readonly name?: string;
  /** Node options for the thread. Default: none. */
  readonly execArgv?: readonly string[];
  /** The device is lost if one call takes longer. Default: the context's `timeoutMs`. */
  readonly timeoutMs?: number;
  /** From `processLock`. Devices that have the same one are made, and their threads ended, one at a time. */
  readonly lock?: SharedArrayBuffer;
}

/** The hosted device's own methods, which answer by promise. Arguments and results go by structured clone. */
export type WorkerMethods = Readonly<Record<string, (...args: unknown[]) => Promise<unknown>>>;

/** @internal Those that a built-in device passes on. */
export const THREAD_OPTIONS = {
  name: option.string,
  execArgv: option.rule(
    'an array of strings',
    (args) => Array.isArray(args) && args.every((arg) => typeof arg === 'string'),
  ),
  timeoutMs: option.duration,
};
const OPTIONS = {
  ...MODULE_REF,
  ...THREAD_OPTIONS,
  lock: option.rule('what processLock returns', (lock) => types.isSharedArrayBuffer(lock) && lock.byteLength === 8),
  supports: option.function,
  compiles: option.function,
};
/** For starting a thread and loading modules, on top of the time that the factory may take. */
const LOAD_MS = 10_000;
const DEFAULT_FACTORY_MS = 50_000;

/** Hosts a device module, unchanged, on a thread of its own. Its tensors stay there, and ops are pipelined. */
export function workerDevice(options: WorkerOptions): Promise<PhysicalDevice<number, WorkerMethods>> {
  checkOptions('workerDevice', options, OPTIONS);
  const { name, execArgv, timeoutMs, lock } = options;
  const source = resolveModule(options);
  let channel: Channel;
  try {
    channel = new Channel({
      module: threadModule('#device-thread'),
      name: 'host',
      data: source,
      execArgv,
      timeoutMs,
      lock,
    });
  } catch (error) {
    throw error instanceof StatusError
      ? error
      : invalid(`workerDevice: the thread cannot start: ${statusOf(error).message}. Check execArgv.`);
  }
  return describe(channel, source.module, LOAD_MS + (timeoutMs ?? DEFAULT_FACTORY_MS))
    .then((description) => standIn(channel, { ...description, name: name ?? description.name }, options))
    .catch(async (error: unknown) => {
      await channel.close();
      throw error;
    });
}

async function describe(channel: Channel, module: string, limitMs: number): Promise<Description> {
  const where = `workerDevice: ${module}`;
  let cancel!: () => void;
  const late = new Promise<never>((_, reject) => {
    cancel = setDeadline(limitMs, () =>
      reject(new StatusError('DEADLINE_EXCEEDED', `${where} made no device in ${limitMs} ms.`)),
    );
  });
  const started = channel.started.catch((cause: unknown) => {
    throw new StatusError('UNAVAILABLE', `${where} ended its thread: ${statusOf(cause).message}`, { cause });
  });
  const answer = (await Promise.race([started, late]).finally(cancel)) as NonNullable<Answer<Description>>;
  if (!answer.failure) return answer.value;
  throw new StatusError(answer.failure.code, `${where} made no device: ${answer.failure.message}`, { hook: 'factory' });
}

let standardNames: Set<string> | undefined;

/** A plugin's record cannot cross threads, so the expression of an elementwise op goes along with the op. */
function withExpression<Op extends OpSpec & Pick<GraphNode, 'fusion'>>(op: Op, host: DeviceHost): Op {
  if (op.fusion || (standardNames ??= new Set(STANDARD_OPS.map(({ name }) => name))).has(op.name)) return op;
  const terms = op.inputs.map(({ dtype }, i) => expr.input(i, dtype));
  const whole = host.record(op.name)?.scalar?.(terms, op.attrs);
  return whole ? { ...op, fusion: { kind: 'map', expr: whole, ops: [op.name] } } : op;
}

function standIn(
  channel: Channel,
  description: Description,
  options: WorkerOptions,
): PhysicalDevice<number, WorkerMethods> {
  const remote = new Remote(channel, description);
  const { compile, family } = description;
  let ownHost: DeviceHost;
  const portable = <Op extends OpSpec>(op: Op): Op => (compile?.fuses ? withExpression(op, ownHost) : op);
  const compiles =
    options.compiles ?? (compile?.asks ? (node: GraphNode) => remote.compiles(portable(node)) : () => true);
  const kernelOf = ({
    asks,
    dtypes,
  }: Pick<Description['kernels'][number], 'asks'> & Pick<Kernel, 'dtypes'>): Kernel<number> => ({
    dtypes,
    supports: asks ? (op) => remote.supports(op) : undefined,
    run: (op) => remote.run(portable(op)),
  });
  const execute = description.execute && kernelOf(description.execute);
  let methods: readonly string[] = [];
  return defineDevice<number, WorkerMethods>({
    name: description.name,
    dtypes: description.dtypes,
    timesItself: true,
    separateMemory: description.separateMemory,
    family: family && familyNamed(family),
    copyFrom: family ? (source, host) => remote.copyFrom(membersIn(host).get(source.device)!, source) : undefined,
    async open(host) {
      const unknown = description.ops.filter((op) => !host.record(op));
      if (unknown.length > 0)
        throw invalid(`its ops ${unknown.join(', ')} cannot leave its thread. Register them first, with a plugin.`);
      methods = await remote.open(host);
      ownHost = host;
      if (family) membersIn(host).set(host.name, remote);
    },
    methods: () =>
      Object.fromEntries(methods.map((method) => [method, (...args: unknown[]) => remote.callMethod(method, args)])),
    kernels: Object.fromEntries(description.kernels.map((kernel) => [kernel.op, kernelOf(kernel)])),
    supports: options.supports ?? execute?.supports?.bind(execute),
    execute: execute?.run.bind(execute),
    runModuleKernel: (op, kernel) => remote.run(op, remote.load(kernel)),
    compile: compile && ((graph) => remote.compile({ ...graph, nodes: graph.nodes.map(portable) })),
    // A plugin's kernel is code, which cannot go with the graph.
    compiles: compile && ((node) => !node.kernel && compiles(node)),
    fuses: compile?.fuses,
    summary: description.hasSummary ? (id) => remote.askNow(['summary', id]) : undefined,
    copyIn: (tensor) => remote.copyIn(tensor),
    copyOut: (id, { dtype, shape }) => remote.ask(['copyOut', id, dtype, shape]),
    ready: (id) => remote.ask(['ready', id]),
    sync: () => remote.ask(['sync']),
    clearCaches: () => remote.ask(['clearCaches']),
    memory: description.hasMemory ? () => remote.askNow(['memory']) : undefined,
    load: () => channel.load,
    mayEvict: (values) => remote.mayEvict(values),
    release: (id) => remote.release(id),
    dispose(host) {
      if (host && membersIn(host).get(host.name) === remote) membersIn(host).delete(host.name);
      return remote.close(host);
    },
  });
}
