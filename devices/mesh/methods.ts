// The handle of a mesh.
import {
  checkValue,
  invalid,
  isTensor,
  isVariable,
  option,
  shortName,
  show,
  type Context,
  type DeviceHandle,
  type Operand,
  type Shape,
  type Tensor,
  type Variable,
} from '../../sdk/index.js';
import { dispatchJoin } from './execute.js';
import { LAYOUT, Layout, type LayoutSpec } from './layout.js';
import { collectivesAlong, local, type AxisCollectives, type LocalOptions } from './local.js';
import type { Mesh } from './mesh.js';
import { describeLayout, type TensorLayout } from './picture.js';

/** What one device holds of a tensor. */
export interface DeviceBlock {
  /** Full name. */
  readonly device: string;
  readonly begin: readonly number[];
  readonly shape: Shape;
}

export interface MeshMethods {
  readonly context: Context;
  readonly axes: Readonly<Record<string, number>>;
  /** Full names, in row-major order. */
  readonly devices: readonly string[];
  /**
   * `value` on the mesh, in this layout. Default: replicated. A function is run on the mesh, and what it creates with ops
   * such as `zeros` and `randomNormal` is split from the start, so the tensor is never whole on one device.
   */
  distribute(value: Operand | (() => Tensor), layout?: LayoutSpec): Tensor;
  /** An ordinary tensor is replicated. */
  layoutOf(value: Tensor | Variable): TensorLayout;
  /** One for each device. */
  blocksOf(value: Tensor | Variable): DeviceBlock[];
  /** A tensor in the layout of `like`, from a tensor for each of its blocks. Replicas must be equal. No gradient passes. */
  fromBlocks(parts: readonly Tensor[], like: Tensor | Variable): Tensor;
  /** A function on whole tensors that runs `fn` on each device's parts. */
  local<Result extends Tensor | Tensor[]>(
    fn: (...parts: Tensor[]) => Result,
    options: LocalOptions,
  ): (...values: Operand[]) => Result;
  /** For a function inside `local`. */
  axis(name: string): AxisCollectives;
  /** The bytes that each device has sent in the mesh's own collectives so far, counted as for a ring. */
  traffic(): Record<string, number>;
}

export type MeshHandle = DeviceHandle<MeshMethods>;

export const VALUE = option.rule('a tensor or a variable', (value) => isTensor(value) || isVariable(value));
const handleOf = (value: Tensor | Variable): Tensor => (isVariable(value) ? value.handle : value);

/** @param parallel The device that `local` runs on. */
export function methodsOf(mesh: Mesh, parallel: string): MeshMethods {
  const { host, grid } = mesh;
  const { context, components } = host;

  const layoutOf = (where: string, value: Tensor | Variable): Layout => {
    checkValue(where, 'the value', value, VALUE);
    const { backingDevice, layout, shape, disposed } = handleOf(value);
    const isOnMesh = backingDevice === host.name;
    if (!disposed && (isOnMesh ? layout !== undefined : host.componentsOf(backingDevice).length === 0))
      return mesh.parse(shape, layout);
    throw invalid(
      `${where}: ${show(value)} has no layout on ${shortName(host.name)}. Give a live tensor that is on it, and await its ready() if it is pending.`,
    );
  };

  const create = (make: () => Tensor, spec: LayoutSpec): Tensor => {
    const outer = mesh.hint;
    mesh.hint = spec.map((names) => [names ?? []].flat().map((name) => grid.axisNamed('distribute', name)));
    try {
      Layout.of(
        'distribute',
        grid,
        spec.map(() => 1),
        spec,
      );
      const made = context.device(host.name, make);
      checkValue('distribute', "the function's result", made, VALUE);
      return made;
    } finally {
      mesh.hint = outer;
    }
  };

  const distribute = (given: Operand | (() => Tensor), spec: LayoutSpec): Tensor => {
    const value =
      typeof given === 'function'
        ? create(given, spec)
        : VALUE.accepts(given)
          ? (given as Tensor | Variable)
          : context.tensor(given as number, { device: 'CPU:0' });
    const { text } = Layout.of('distribute', grid, value.shape, spec);
    const { device, backingDevice } = handleOf(value);
    // Two custom devices cannot meet in one op.
    const isForeign =
      backingDevice !== host.name &&
      context.listDevices().some(({ name, kind }) => name === device && kind === 'custom');
    const source = isForeign
      ? context.device(device, () => (isVariable(value) ? value.read() : value)).to('CPU:0')
      : value;
    return host.dispatch('Relayout', [source], { layouts: text, cause: 'distribute' })[0];
  };

  return {
    context,
    axes: Object.freeze(Object.fromEntries(grid.names.map((name, axis) => [name, grid.sizes[axis]]))),
    devices: components,
    distribute(value, layout = []) {
      checkValue('distribute', 'the layout', layout, LAYOUT);
      return context.tidy(() => distribute(value, layout), { spareDevices: true });
    },
    layoutOf: (value) => describeLayout(layoutOf('layoutOf', value), components),
    blocksOf: (value) =>
      layoutOf('blocksOf', value).blocks.map(({ begin, shape }, k) => ({
        device: components[k],
        begin: [...begin],
        shape: [...shape],
      })),
    fromBlocks(parts, like) {
      checkValue('fromBlocks', 'the parts', parts, option.rule('an array of tensors', Array.isArray));
      return dispatchJoin(mesh, parts, layoutOf('fromBlocks', like).withPartial([]));
    },
    local: (fn, options) => local(mesh, parallel, fn, options) as never,
    axis: (name) => collectivesAlong(mesh, parallel, name),
    traffic: () => Object.fromEntries(components.map((device) => [device, Math.round(mesh.sentBytes)])),
  };
}
