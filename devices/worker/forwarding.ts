// A device that offers what a `Description` says, and forwards each call over a transport.
import {
  defineDevice,
  expr,
  invalid,
  STANDARD_OPS,
  type DeviceHost,
  type GraphNode,
  type Kernel,
  type OpSpec,
  type PhysicalDevice,
} from '../../sdk/index.js';
import { DeviceClient } from './client.js';
import { familyNamed, membersIn } from './families.js';
import type { Description } from './messages.js';
import type { ClientTransport } from './transport.js';

/** The device's own methods, which answer by promise. Arguments and results go by structured clone. */
export type WorkerMethods = Readonly<Record<string, (...args: unknown[]) => Promise<unknown>>>;

let standardNames: Set<string> | undefined;

/** A plugin's record cannot cross threads, so the expression of an elementwise op goes along with the op. */
function withExpression<Op extends OpSpec & Pick<GraphNode, 'fusion'>>(op: Op, host: DeviceHost): Op {
  standardNames ??= new Set(STANDARD_OPS.filter(({ composite }) => !composite).map(({ name }) => name));
  if (op.fusion || standardNames.has(op.name)) return op;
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
  const portable = <Op extends OpSpec>(op: Op): Op => (compile?.fuses ? withExpression(op, ownHost) : op);
  const compiles =
    options.compiles ?? (compile?.asks ? (node: GraphNode) => client.compiles(portable(node)) : () => true);
  const kernelOf = ({
    asks,
    dtypes,
  }: Pick<Description['kernels'][number], 'asks'> & Pick<Kernel, 'dtypes'>): Kernel<number> => ({
    dtypes,
    supports: asks ? (op) => client.supports(op) : undefined,
    run: (op) => client.run(portable(op)),
  });
  const execute = description.execute && kernelOf(description.execute);
  let methods: readonly string[] = [];
  return defineDevice<number, WorkerMethods>({
    name: description.name,
    dtypes: description.dtypes,
    timesItself: true,
    separateMemory: description.separateMemory,
    family: family && familyNamed(family),
    copyFrom: family ? (source, host) => client.copyFrom(membersIn(host).get(source.device)!, source) : undefined,
    async open(host) {
      const unknown = description.ops.filter((op) => !host.record(op));
      if (unknown.length > 0)
        throw invalid(`its ops ${unknown.join(', ')} cannot leave its thread. Register them first, with a plugin.`);
      methods = await client.open(host);
      ownHost = host;
      if (family) membersIn(host).set(host.name, client);
    },
    methods: () =>
      Object.fromEntries(methods.map((method) => [method, (...args: unknown[]) => client.callMethod(method, args)])),
    kernels: Object.fromEntries(description.kernels.map((kernel) => [kernel.op, kernelOf(kernel)])),
    supports: options.supports ?? execute?.supports?.bind(execute),
    execute: execute?.run.bind(execute),
    runModuleKernel: (op, kernel) => client.run(op, client.load(kernel)),
    compile: compile && ((graph) => client.compile({ ...graph, nodes: graph.nodes.map(portable) })),
    // A plugin's kernel is code, which cannot go with the graph.
    compiles: compile && ((node) => !node.kernel && compiles(node)),
    fuses: compile?.fuses,
    fusesCasts: compile?.fusesCasts,
    summary: description.hasSummary ? (id) => client.askNow(['summary', id]) : undefined,
    copyIn: (tensor) => client.copyIn(tensor),
    copyOut: (id, { dtype, shape }) => client.ask(['copyOut', id, dtype, shape]),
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
