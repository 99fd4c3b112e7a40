// tensoryard/devices/mesh: a device whose tensors are whole values spread over other devices. Layouts decide only cost.
import {
  ALL_TYPES,
  checkOptions,
  checkValue,
  defineDevice,
  invalid,
  isVariable,
  LIMITS,
  option,
  shortName,
  type Context,
  type CustomDevice,
  type DeviceHost,
  type DeviceRef,
  type Tensor,
  type Variable,
} from '../../sdk/index.js';
import { parallelDevice } from '../parallel/index.js';
import { Workspace } from '../parallel/parts.js';
import { execute, joinParts, MESH_OPS } from './execute.js';
import { Grid } from './grid.js';
import { Mesh } from './mesh.js';
import { methodsOf, VALUE, type MeshHandle, type MeshMethods } from './methods.js';
import { assemble, own, release, replicaOf, type Payload } from './sharded.js';

export type { LayoutSpec } from './layout.js';
export type { AxisCollectives, LocalOptions } from './local.js';
export type { DeviceBlock, MeshHandle, MeshMethods } from './methods.js';
export type { TensorLayout } from './picture.js';

export interface MeshOptions {
  /** Default: `MESH:0`. */
  readonly name?: string;
  /** The name and size of each axis, such as `{ data: 2, model: 2 }`. */
  readonly axes: Readonly<Record<string, number>>;
  /** Registered devices, in row-major order: neighbours along the last axis are next to each other. */
  readonly devices: readonly DeviceRef[];
  /** Refuses an op whose inputs would have to be gathered or exchanged, rather than moving them. */
  readonly strict?: boolean;
  /** A device that makes no progress for this long is lost, with DEADLINE_EXCEEDED. Default: the context's. */
  readonly timeoutMs?: number;
}

const isAxis = ([name, size]: [string, unknown]): boolean =>
  /^[A-Za-z]\w*$/.test(name) && option.integer(1, LIMITS.replicas).accepts(size);
const OPTIONS = {
  name: option.string,
  axes: option.required(
    option.rule(
      'a whole size for each of up to 8 axes, named with letters and digits, such as { data: 2, model: 2 }',
      (axes) => {
        const entries = option.object.accepts(axes) ? Object.entries(axes as object) : [];
        return entries.length > 0 && entries.length <= 8 && entries.every(isAxis);
      },
    ),
  ),
  devices: option.required(option.listOf(option.device)),
  strict: option.boolean,
  timeoutMs: option.duration,
};

const handles = new WeakMap<Context, Map<string, MeshHandle>>();

/** The mesh that holds a tensor or a variable, under any wrappers, if one does. */
export function meshOf(value: Tensor | Variable): MeshHandle | undefined {
  checkValue('meshOf', 'the value', value, VALUE);
  return handles.get(value.context)?.get((isVariable(value) ? value.handle : value).backingDevice);
}

export function meshDevice(options: MeshOptions): CustomDevice<unknown, MeshMethods> {
  checkOptions('meshDevice', options, OPTIONS);
  const { name = 'MESH:0', devices, strict = false, timeoutMs } = options;
  const grid = new Grid(options.axes);
  if (devices.length !== grid.count)
    throw invalid(
      `meshDevice: ${devices.length} devices were given for axes of ${grid.sizes.join(' by ')}. Give ${grid.count}.`,
    );
  let mesh: Mesh;
  let parallel: string | undefined;

  return defineDevice<Payload, MeshMethods>({
    kind: 'custom',
    dtypes: ALL_TYPES,
    name,
    components: [...devices],
    timeoutMs,
    traceable: true,
    takesComposites: true,
    ops: MESH_OPS,
    async open(host) {
      if (mesh) throw invalid('it was registered before. Call meshDevice again for each registration.');
      const group = host.components.find((device) => host.componentsOf(device).length > 0);
      if (group) throw invalid(`${shortName(group)} is a group itself. Give its devices, with one more mesh axis.`);
      mesh = new Mesh(host, grid, strict);
      parallel = (
        await host.context.register(
          parallelDevice({ name: localNameOf(host), components: host.components, implicitReplicate: true }),
        )
      ).name;
    },
    methods({ context, name }) {
      const methods = methodsOf(mesh, parallel!);
      handles.set(context, (handles.get(context) ?? new Map<string, MeshHandle>()).set(name, { ...methods, name }));
      return methods;
    },
    execute: (op) => execute(mesh, op),
    copyIn({ tensor }, host) {
      using space = new Workspace(host);
      if (tensor.device === host.name)
        return joinParts(
          mesh,
          space.run('UnpackParts', [tensor], { num: grid.count }, host.name),
          tensor.shape,
          tensor.layout,
        );
      return own(host, replicaOf(mesh, tensor));
    },
    copyOut(payload, _spec, host) {
      using space = new Workspace(host);
      return host.context.copyPolicy('silent', () => host.retain(assemble(space, payload)));
    },
    pack: (parts, _host, whole) => joinParts(mesh, parts, whole!.shape, whole!.layout),
    unpack: ({ parts }) => parts,
    describe: ({ layout, parts }) => ({ dtype: parts[0].dtype, shape: layout.shape }),
    layoutOf: ({ layout }) => layout.text,
    release,
    async dispose(host) {
      if (!host || host !== mesh?.host) return;
      handles.get(host.context)?.delete(host.name);
      if (host.context.listDevices().some((device) => device.name === parallel))
        await host.context.unregister(parallel!);
    },
  });
}

/** `MESH_PARTS:0` for `MESH:0`. */
function localNameOf({ name }: DeviceHost): string {
  return name.replace(/:(\d+)$/, '_PARTS:$1');
}
