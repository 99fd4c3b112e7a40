// What a mesh does with each op.
import {
  ALL_TYPES,
  attr,
  defineOp,
  formatSpec,
  invalid,
  isTensor,
  sameShape,
  type CustomOp,
  type OpSpec,
  type Shape,
  type Tensor,
} from '../../sdk/index.js';
import { onEachComponent, Workspace } from '../parallel/parts.js';
import { compute, keepSum, valueOf } from './compute.js';
import { coarsen, sameSplit, type Layout } from './layout.js';
import type { Mesh } from './mesh.js';
import { RESHARD, reshard, runReshard } from './reshard.js';
import { assemble, own, type Payload } from './sharded.js';

type Op = CustomOp<Payload> & OpSpec;
type Output = Payload | Tensor;

/** One tensor from the part that each device is to hold. */
const JOIN_PARTS = defineOp({
  name: 'JoinParts',
  inputs: [{ name: 'parts', type: 'T', count: 'N' }],
  attrs: { T: attr.type(ALL_TYPES), N: attr.int(undefined, 1), shape: attr.ints(), layout: attr.string() },
  infer: ({ attrs }) => [{ dtype: attrs.T, shape: attrs.shape }],
});

export const MESH_OPS = [RESHARD, JOIN_PARTS];

export function execute(mesh: Mesh, given: CustomOp<Payload>): readonly Output[] {
  if (given.name === RESHARD.name) return mesh.host.context.copyPolicy('silent', () => runReshard(mesh, given));
  const outputs = run(mesh, given as Op);
  if (mesh.host.isExplaining()) {
    const textOf = (output: Output): string | undefined => ('dtype' in output ? output.layout : output.layout.text);
    mesh.host.note({
      collectives: [],
      layouts: { inputs: given.inputs.map(({ payload }) => payload?.layout.text), outputs: outputs.map(textOf) },
    });
  }
  return outputs;
}

function run(mesh: Mesh, op: Op): readonly Output[] {
  const { host } = mesh;
  const { role } = host.record(op.name)!;
  if (role === undefined && op.name !== JOIN_PARTS.name) return compute(mesh, op);
  if (role === 'group')
    throw invalid(
      `${op.name} works on the parts of a parallel tensor, but a tensor on a mesh is one whole value. Use ordinary ops, or mesh.local.`,
    );
  return host.context.copyPolicy('silent', () => {
    if (op.name === JOIN_PARTS.name)
      return [
        joinParts(
          mesh,
          op.inputs.map(({ tensor }) => tensor),
          op.attrs.shape as Shape,
          op.attrs.layout as string,
        ),
      ];
    if (op.name === 'Relayout') return relayout(mesh, op);
    if (role === 'variable') return runVariableOp(mesh, op);
    const isIdentity = role === 'view' && op.outputs.every(({ shape }, i) => sameShape(shape, op.inputs[i].shape));
    if (!isIdentity) return compute(mesh, op);
    return op.outputs.map(
      ({ dtype }, i) =>
        op.inputs[i].payload ??
        (dtype === 'resource' ? host.retain(op.inputs[i].tensor) : own(host, valueOf(mesh, op.inputs[i]))),
    );
  });
}

/** Issues the op. Two wrappers cannot meet in one, so parts come out from under theirs, and the mesh puts them back. */
export function dispatchJoin({ host }: Mesh, parts: readonly Tensor[], { shape, text }: Layout): Tensor {
  const bare = (part: Tensor): Tensor =>
    isTensor(part) && part.device !== part.backingDevice ? part.to(part.backingDevice) : part;
  const join = (): Tensor => host.dispatch(JOIN_PARTS.name, parts.map(bare), { shape, layout: text })[0];
  return host.context.tidy(join, { spareDevices: true });
}

export function joinParts(mesh: Mesh, parts: readonly Tensor[], shape: Shape, text: string | undefined): Payload {
  const layout = mesh.parse(shape, text);
  if (parts.length === mesh.grid.count && parts.every((part, k) => sameShape(part.shape, layout.blocks[k].shape)))
    return own(mesh.host, { layout, parts });
  throw invalid(
    `the parts are ${parts.map(formatSpec).join(', ')}. For the layout ${layout.text}, give ${layout.blocks.map((block) => `[${block.shape.join()}]`).join(', ')}.`,
  );
}

function relayout(mesh: Mesh, { inputs, attrs }: Op): Output[] {
  const texts = (attrs.layouts as string).split(';');
  const values = inputs.map((input) => valueOf(mesh, input));
  const targets = values.map(({ layout }, i) => {
    const wanted = mesh.parse(layout.shape, texts[i]);
    return attrs.mode === 'exact'
      ? wanted
      : attrs.mode === 'complete'
        ? wanted.withPartial([])
        : towards(layout, wanted);
  });
  using space = new Workspace(mesh.host);
  return reshard(mesh, space, values, targets, attrs.cause as string).map((result, i) => {
    keepSum(mesh, inputs[i], values[i], result);
    return result === inputs[i].payload ? inputs[i].payload : own(mesh.host, result);
  });
}

/** `layout`, split further where `wanted` is and that takes only slicing, or scattering a partial sum. */
function towards(layout: Layout, wanted: Layout): Layout {
  return wanted.splits.reduce((now, split, axis) => {
    const count = now.splits[axis].axes.length;
    const added = split.axes.slice(count);
    if (!sameSplit(now.splits[axis], coarsen(now.grid, split, count)) || added.some((each) => now.used.includes(each)))
      return now;
    return now.withSplit(axis, split).withPartial(now.partial.filter((each) => !added.includes(each)));
  }, layout);
}

/** A variable is one on each device, and keeps the layout that it was made with. */
function runVariableOp(mesh: Mesh, op: Op): readonly Output[] {
  const { host } = mesh;
  const { name, attrs, inputs } = op;
  if (name === 'VarHandleOp') {
    const layout = mesh.parse(op.outputs[0].shape, attrs._layout as string | undefined).withPartial([]);
    const create = (k: number): Tensor[] =>
      host.execute(name, [], { ...attrs, shape: layout.blocks[k].shape, _layout: undefined }, host.components[k]);
    return [{ layout, ...onEachComponent(op, host, create)[0] }];
  }
  using space = new Workspace(host);
  const [{ payload: variable, tensor: handle }, value] = inputs;
  // An ordinary variable stays where it is, and so does what is read from it.
  if (!variable)
    return host.execute(
      name,
      value ? [handle, value.payload ? assemble(space, value.payload) : value.tensor] : [handle],
      attrs,
      handle.device,
    );
  const operands = [variable, ...(value ? reshard(mesh, space, [valueOf(mesh, value)], [variable.layout], name) : [])];
  const results = onEachComponent(op, host, (k) =>
    host.execute(
      name,
      operands.map(({ parts }) => parts[k]),
      attrs,
      host.components[k],
    ),
  );
  return results.map(({ parts }) => ({ layout: variable.layout, parts }));
}
