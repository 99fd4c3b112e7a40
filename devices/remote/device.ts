// One device of a task, as the dispatcher sees it. A payload is the id of a tensor that the client's thread keeps track of.
import * as wire from '../../formats/tensorflow/index.js';
import { CallMemo, idOf, idRange, packSpec, type LruCache } from '../../kit/index.js';
import {
  ALL_TYPES,
  bytesOf,
  defineDevice,
  keyOfAttrs,
  sizeOf,
  type Collective,
  type DeviceHost,
  type DeviceOp,
  type Graph,
  type Kernel,
  type OpSpec,
  type PhysicalDevice,
  type Program,
  type Shape,
  type Support,
  type TensorSpec,
} from '../../sdk/index.js';
import { encodeByRecord } from './attrs.js';
import { REMOTE_OP, REMOTE_RESULT, type CallsByName } from './by-name.js';
import type { Link } from './link.js';
import { FIGURES, type Call, type DeviceDescription, type PackedForm } from './messages.js';
import { hasCollective, missingOnCpu, STANDARD, suitsXla, whyUnsupported } from './support.js';

/** What the devices of one connection share. */
export interface Connection {
  readonly link: Link;
  readonly byName: CallsByName;
  readonly family: symbol;
  /** What the servers have said of their kernels. */
  readonly kernels: LruCache<string, Support>;
  /** By device. One that is registered again keeps its slots. */
  readonly calls: CallMemo<Call>[];
  xla: boolean;
}

/** Beyond this, a collective's own messages could come near their limit of 2 GiB. */
const MAX_COLLECTIVE_BYTES = 2 ** 30;

function packForm(
  op: string,
  attrs: wire.AttrMap | null,
  { inputs, outputs }: Pick<OpSpec, 'inputs' | 'outputs'>,
): PackedForm {
  return [op, attrs, inputs.map(packSpec), outputs.map(packSpec)];
}

function attrsOf(op: OpSpec, host: DeviceHost): wire.AttrMap {
  return STANDARD.has(op.name) ? wire.encodeAttrs(op) : encodeByRecord(op, host.record(op.name)!);
}

export function remoteDevice(connection: Connection, device: number): PhysicalDevice<number> {
  const { link, byName, family, kernels } = connection;
  const { name, type, model } = link.devices[device];
  const { proxy } = link;
  const calls = (connection.calls[device] ??= new CallMemo<Call>(proxy, {
    describe: (op, _, hasSameAttrs) => [
      device,
      packForm(op.name, hasSameAttrs ? null : attrsOf(op, link.hosts.get(device)!), op),
    ],
  }));

  /** Blocks the first time, for about a round trip. */
  function askServer(op: OpSpec, host: DeviceHost): Support {
    const key = `${type} ${op.name} ${keyOfAttrs(op.attrs)}`;
    if (kernels.has(key) || link.losses.has(link.devices[device].task)) return kernels.get(key);
    const support = link.askNow<Support>(device, ['hasKernel', device, packForm(op.name, attrsOf(op, host), op)]);
    if (support !== undefined) kernels.set(key, support);
    return support;
  }

  function execute(op: DeviceOp<number>): number[] {
    link.updateTimeout(device);
    return calls.run(op);
  }

  function runByName(op: DeviceOp<number>): number[] {
    const request = byName.find(op.attrs.request)!;
    const first = proxy.newIds(op.outputs.length);
    const form = packForm(op.attrs.op as string, request.attrs, op);
    request.shapes.push(link.ask<Shape[]>(device, ['runByName', device, op.inputs.map(idOf), first, form]));
    return idRange(first, op.outputs.length);
  }

  function alias({ inputs }: DeviceOp<number>): number[] {
    const id = proxy.newIds(1);
    proxy.send(['alias', id, inputs[0].payload]);
    return [id];
  }

  function compile(graph: Graph): Program<number> {
    const name = `tensoryard_${proxy.newIds(1)}`;
    const weight = graph.nodes.flatMap(({ outputs }) => outputs).reduce((sum, spec) => sum + bytesOf(spec), 0);
    const definition = functionOf(name, graph, connection.xla);
    link.sendWork(device, ['define', device, definition, packForm('Call', {}, graph), weight], { transfer: [] });
    return {
      run({ inputs, outputs }) {
        const first = proxy.newIds(outputs.length);
        link.sendWork(device, ['call', device, name, inputs.map(idOf), first]);
        return idRange(first, outputs.length);
      },
      dispose: () => proxy.sendCleanup(['forget', device, name]),
    };
  }

  function canRunOnServers(collective: Collective, spec: TensorSpec, members: readonly DeviceDescription[]): boolean {
    const { dtype, shape } = spec;
    const hasKernel = hasCollective(collective, dtype, type);

    // Two members on one task would each hold one of its threads, and a server may have no more than two.
    const isGroup =
      new Set(members.map(({ task }) => task)).size === members.length &&
      members.every((member) => member.type === type);
    const isGather = collective.kind === 'allGather';
    // TensorFlow gathers in an order of its own, by name. Where its tasks' numbers disagree with that, nothing is assumed.
    const isInOrder = members.every(
      ({ name, task }, k) => k === 0 || (members[k - 1].task < task && members[k - 1].name < name),
    );
    const fits = sizeOf(shape) > 0 && bytesOf(spec) * (isGather ? members.length : 1) <= MAX_COLLECTIVE_BYTES;
    // While any task is lost, collectives fail on the others too.
    return hasKernel && isGroup && (isInOrder || !isGather) && fits && link.losses.size === 0;
  }

  const whole: Kernel<number> = {
    supports: (op) => whyUnsupported(op) ?? askServer(op, link.hosts.get(device)!),
    run: execute,
  };

  return defineDevice<number>({
    name,
    family,
    dtypes: ALL_TYPES.filter((dtype) => type === 'CPU' || dtype !== 'string'),
    // No `memoryBytes`: a CPU task reports a nominal figure, and the client evicts from a device that is full.
    properties: { model, driver: 'TensorFlow over gRPC' },
    ops: [REMOTE_OP, REMOTE_RESULT],
    ownKernelsOnly: true,
    timesItself: true,
    open: (host) => link.join(device, host),
    copyIn: (tensor) => link.upload(device, tensor),
    copyOut: (id, { shape }) => link.ask(device, ['download', id, sizeOf(shape)]),
    copyFrom({ payload }) {
      const id = proxy.newIds(1);
      link.sendWork(device, ['copy', device, id, payload]);
      return id;
    },
    kernels: {
      [REMOTE_OP.name]: { supports: ({ attrs }) => byName.find(attrs.request) !== undefined, run: runByName },
      [REMOTE_RESULT.name]: { run: alias },
      ...Object.fromEntries(wire.WHOLE_COMPOSITES.map((op) => [op, whole])),
    },
    supports(op, host) {
      if (!STANDARD.has(op.name)) return askServer(op, host);
      return whyUnsupported(op) ?? (type === 'CPU' ? missingOnCpu(op) : askServer(op, host));
    },
    execute,
    compile,
    ignoresConstants: true,
    compiles: (node) => !node.kernel && !node.hasEffects && (!connection.xla || suitsXla(node)),
    collective(collective, spec, names) {
      const devices = names.map((member) => link.devices.findIndex((each) => each.name === member));
      const members = devices.map((each) => link.devices[each]);
      if (!canRunOnServers(collective, spec, members)) return undefined;
      return {
        run(pieces) {
          const first = proxy.newIds(devices.length);
          link.sendWork(device, ['collective', devices, pieces.map(idOf), first, spec.shape, collective]);
          return idRange(first, devices.length);
        },
      };
    },
    ready: (id) => link.ask(device, ['download', id, 0]),
    sync: () => link.ask(device, ['sync', device]),
    load: () => link.load(device),
    memory: () => Object.fromEntries(FIGURES.map((figure, i) => [figure, link.figures[device][i]])),
    mayEvict: (values) => proxy.sendCleanup(['mayEvict', values.map(idOf)]),
    release: (id) => proxy.release(id),
    dispose: (host) => (host && link.hosts.get(device) === host ? link.leave(device) : undefined),
  });
}

function functionOf(name: string, graph: Graph, xla: boolean): wire.FunctionDef {
  const argsOf = (prefix: string, specs: readonly TensorSpec[]): wire.ArgDef[] =>
    specs.map(({ dtype }, i) => ({ name: `${prefix}${i}`, type: wire.encodeType(dtype) }));
  const [input_arg, output_arg] = [argsOf('input', graph.inputs), argsOf('output', graph.outputs)];
  const { nodes, outputs } = wire.encodeGraph(graph, { inputs: input_arg.map((arg) => arg.name), inFunction: true });
  return {
    signature: { name, input_arg, output_arg },
    node_def: nodes,
    ret: Object.fromEntries(output_arg.map((arg, i) => [arg.name, outputs[i]])),
    attr: xla ? { _XlaMustCompile: { b: true } } : {},
  };
}
