// Splits a tensor on any device into one ordinary tensor for each of that device's replicas, and joins them again.
import {
  checkValue,
  holdsBits,
  invalid,
  isTensor,
  isVariable,
  option,
  type Context,
  type DeviceRef,
  type Explanation,
  type HostTensor,
  type Shape,
  type Tensor,
  type ValueType,
  type Variable,
} from '../../sdk/index.js';

/** A device as a tree of groups. A mesh, or a group with a single replica, has no components, since its values can be read. */
export interface Layout {
  readonly device: string;
  readonly replicas: number;
  readonly components: readonly Layout[];
}

/** @param device Default: that of the scope. */
export function layoutOf(ctx: Context, device?: DeviceRef): Layout {
  const explain = (on: DeviceRef, op: string, inputs: number[]): Explanation =>
    ctx.device(on, () => ctx.explain(op, inputs));
  const describe = ({ device, children }: Explanation): Layout => {
    const isWhole = children.length === 0 || ctx.device(device, () => ctx.currentDevice().hasLayouts);
    const below = isWhole ? [] : children.map(describe);
    const replicas = below.reduce((count, layout) => count + layout.replicas, 0);
    if (replicas <= 1) return { device, replicas: 1, components: [] };
    // A group runs PackParts itself, while a wrapper passes it to the device below.
    const wraps = explain(device, 'PackParts', [0]).children.length > 0;
    return { device, replicas, components: wraps ? below[0].components : below };
  };
  return describe(device === undefined ? ctx.explain('NoOp', []) : explain(device, 'NoOp', []));
}

const VALUE = option.rule('a tensor or a variable', (value) => isTensor(value) || isVariable(value));

/** A Map or a promise has no entries of its own, and would silently count as empty. */
export function isRecord(value: unknown): boolean {
  return Object.prototype.toString.call(value) === '[object Object]';
}

export function checkOwnValue(where: string, ctx: Context, what: string, value: Tensor | Variable): void {
  checkValue(where, what, value, VALUE);
  if (value.context !== ctx) throw invalid(`${where}: ${what} belongs to another context. Pass that context.`);
}

/** New handles to each replica's values as they are now. They are the caller's, whatever its `tidy`. */
export function snapshot(value: Tensor | Variable): Tensor[] {
  const ctx = value.context;
  const open = (tensor: Tensor, { device, components }: Layout): Tensor[] => {
    if (components.length === 0) return [tensor];
    const parts = ctx.device(device, () => ctx.execute('UnpackParts', [tensor], { num: components.length }));
    return parts.flatMap((part, k) => open(part, components[k]));
  };
  const take = (): Tensor[] => open(ctx.execute('Identity', [value])[0], layoutOf(ctx, value.device));
  return ctx.detached(() => ctx.tidy(() => ctx.device(value.device, take), { spareDevices: true }));
}

/** The shape of each replica's value, or one shape if they all have it. */
export function shapesOf(variable: Variable): Shape[] {
  if (!variable.shape.includes(-1)) return [variable.shape];
  const parts = snapshot(variable);
  for (const part of parts) part.dispose();
  return parts.map(({ shape }) => shape);
}

/** One tensor from each replica's values, or from one value for all. */
export function assemble(ctx: Context, layout: Layout, values: readonly HostTensor[]): Tensor {
  let next = 0;
  const build = ({ device, components }: Layout): Tensor => {
    if (components.length > 0 && values.length > 1) return ctx.pack(device, components.map(build));
    const { dtype, shape, data } = values[next++];
    return ctx.tensor(data, { dtype: dtype as ValueType, shape, device, bits: holdsBits(dtype) });
  };
  // In a wrapper's scope, the groups below it would hand their tensors to the wrapper.
  return ctx.tidy(() => ctx.device(null, () => build(layout)), { spareDevices: true });
}
