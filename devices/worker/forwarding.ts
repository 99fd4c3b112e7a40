// A device that offers what a `Description` says, and forwards each call over a transport.
import { STANDARD_PREFIX } from '../../kit/index.js';
import {
  defineDevice,
  expr,
  invalid,
  STANDARD_OPS,
  type DeviceHost,
  type GraphNode,
  type Kernel,
  type OpRecord,
  type OpSpec,
  type PhysicalDevice,
} from '../../sdk/index.js';
import { DeviceClient } from './client.js';
import { familyNamed, membersIn } from './families.js';
import { plainGraph, type Description, type Opened } from './messages.js';
import type { ClientTransport } from './transport.js';

/** The device's own methods, which answer by promise. Arguments and results go by structured clone. */
export type WorkerMethods = Readonly<Record<string, (...args: unknown[]) => Promise<unknown>>>;

let standardOps: Map<string, OpRecord> | undefined;

function standardRecord(name: string): OpRecord | undefined {
  return (standardOps ??= new Map(STANDARD_OPS.map((record) => [record.name, record]))).get(name);
}

/** A plugin's record cannot cross threads, so the expression of an elementwise op goes along with the op. */
function withExpression<Op extends OpSpec & Pick<GraphNode, 'fusion'>>(op: Op, host: DeviceHost): Op {
  if (op.fusion || (standardRecord(op.name) && !standardRecord(op.name)!.composite)) return op;
  const terms = op.inputs.map(({ dtype }, i) => expr.input(i, dtype));
  const whole = host.record(op.name)?.scalar?.(terms, op.attrs);
  return whole ? { ...op, fusion: { kind: 'map', expr: whole, ops: [op.name] } } : op;
}

/** @param options Answer here, in place of the device's own `supports` and `compiles`. */
export function forwardingDevice(
  transport: ClientTransport,
  description: Description,
  options: Pick<PhysicalDevice, 'supports' | 'compiles'> = {},
): PhysicalDevice<number, WorkerMethods> {
  const client = new DeviceClient(transport, description);
  const { compile, family } = description;
  let ownHost: DeviceHost;
  let opened: Opened | undefined;
  // A plugin may take the name of a composite op at any time. The device must not then find the standard record under it.
  const composites = new Set(STANDARD_OPS.filter(({ composite }) => composite).map(({ name }) => name));
  const checkRecord = <Op extends OpSpec>(op: Op): Op => {
    const { name } = op;
    const isTaken = composites.has(name) && ownHost.record(name) !== ownHost.record(STANDARD_PREFIX + name);
    if (isTaken && composites.delete(name)) client.forgetRecord(name);
    return op;
  };
  const portable = <Op extends OpSpec>(op: Op): Op =>
    compile?.fuses ? withExpression(checkRecord(op), ownHost) : checkRecord(op);
  const compiles =
    compile && (options.compiles ?? (compile.asks ? (node: GraphNode) => client.compiles(portable(node)) : undefined));
  const kernelOf = ({
    asks,
    dtypes,
  }: Pick<Description['kernels'][number], 'asks'> & Pick<Kernel, 'dtypes'>): Kernel<number> => ({
    dtypes,
    supports: asks ? (op) => client.supports(checkRecord(op)) : undefined,
    run: (op) => client.run(portable(op)),
  });
  const execute = description.execute && kernelOf(description.execute);

  return defineDevice<number, WorkerMethods>({
    name: description.name,
    dtypes: description.dtypes,
    precision: description.precision,
    get properties() {
      return opened?.properties;
    },
    timesItself: true,
    separateMemory: description.separateMemory,
    independentCopies: description.independentCopies,
    family: family && familyNamed(family),
    copyFrom: family ? (source, host) => client.copyFrom(membersIn(host).get(source.device)!, source) : undefined,
    async open(host) {
      const unknown = description.ops.filter((op) => !host.record(op));
      if (unknown.length > 0)
        throw invalid(
          `its ops ${unknown.join(', ')} cannot leave its ${transport.place}. Register them first, with a plugin.`,
        );
      opened = await client.open(host);
      ownHost = host;
      if (family) membersIn(host).set(host.name, client);
    },
    methods: () =>
      Object.fromEntries(
        opened!.methods.map((method) => [method, (...args: unknown[]) => client.callMethod(method, args)]),
      ),
    kernels:
      description.kernels.length > 0
        ? Object.fromEntries(description.kernels.map((kernel) => [kernel.op, kernelOf(kernel)]))
        : undefined,
    supports: options.supports ?? execute?.supports?.bind(execute),
    execute: execute?.run.bind(execute),
    runModuleKernel: (op, kernel) => client.run(checkRecord(op), client.load(kernel)),
    compile: compile && ((graph) => client.compile(plainGraph(graph, portable))),
    // A plugin's kernel is code, which cannot go with the graph.
    compiles: compiles && ((node) => !node.kernel && compiles(node)),
    fuses: compile?.fuses,
    fusesCasts: compile?.fusesCasts,
    ignoresConstants: compile?.ignoresConstants,
    compilesWithoutKernels: compile?.compilesWithoutKernels,
    summary: description.hasSummary ? (id) => client.askNow(['summary', id]) : undefined,
    copyIn: (tensor) => client.copyIn(tensor),
    copyOut: (id, spec) => client.copyOut(id, spec),
    ready: (id) => client.ask(['ready', id]),
    sync: () => client.ask(['sync']),
    clearCaches: () => client.ask(['clearCaches']),
    memory: description.hasMemory ? () => client.askNow(['memory']) : undefined,
    load: () => transport.load,
    mayEvict: (values) => client.mayEvict(values),
    release: (id) => client.release(id),
    dispose(host) {
      if (host && membersIn(host).get(host.name) === client) membersIn(host).delete(host.name);
      return client.close(host);
    },
  });
}
