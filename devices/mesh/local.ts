// `mesh.local`: a function on each device's parts, written by hand. It runs on a parallel device over the same components.
import {
  checkOptions,
  checkValue,
  formatSpec,
  invalid,
  isTensor,
  isVariable,
  option,
  sameShape,
  show,
  type Context,
  type Operand,
  type Tensor,
} from '../../sdk/index.js';
import { collectivesOf, type Collectives } from '../parallel/parts.js';
import { dispatchJoin } from './execute.js';
import { LAYOUT, Layout, type LayoutSpec } from './layout.js';
import type { Mesh } from './mesh.js';

export interface LocalOptions {
  /** The layout in which the function gets each argument. */
  readonly inputs: readonly LayoutSpec[];
  /**
   * How the parts of each result make a whole. Along a mesh axis that it does not name the parts must be equal, as after an
   * all-reduce, or else be listed as `partial`.
   */
  readonly outputs: readonly (LayoutSpec | { readonly axes: LayoutSpec; readonly partial?: readonly string[] })[];
}

/** The parallel device's collectives, among the devices that differ only along a mesh axis. */
export interface AxisCollectives extends Collectives {
  readonly size: number;
  /** An int32 scalar: each device's place along the axis. */
  index(): Tensor;
}

const OPTIONS = { inputs: option.required(option.array), outputs: option.required(option.array) };
const OUTPUT = { axes: option.required(LAYOUT), partial: option.listOf(option.string) };

export function collectivesAlong({ host, grid }: Mesh, parallel: string, name: string): AxisCollectives {
  const { context } = host;
  const axes = [grid.axisNamed('axis', name)];
  const groups = host.components.map((_, k) => grid.indexOf(k, grid.others(axes)));
  const run = (op: string, inputs: readonly Operand[], attrs = {}): Tensor[] => {
    const stray = inputs.find((input) => !isTensor(input) || input.backingDevice !== parallel);
    if (stray !== undefined)
      throw invalid(
        `${op}: the value is ${show(stray)}. Collectives along an axis take the parts that a function has inside mesh.local.`,
      );
    return context.execute(op, inputs, { ...attrs, groups, group_name: name });
  };
  const index = (): Tensor =>
    context.tidy(
      () =>
        context.pack(
          parallel,
          host.components.map((_, k) => context.tensor(grid.indexOf(k, axes), { dtype: 'int32', device: 'CPU:0' })),
        ),
      { spareDevices: true },
    );
  return { ...collectivesOf(run), size: grid.sizeOf(axes), index };
}

export function local(
  mesh: Mesh,
  parallel: string,
  fn: (...parts: Tensor[]) => unknown,
  options: LocalOptions,
): (...values: Operand[]) => Tensor | Tensor[] {
  const where = 'local';
  const { context, name } = mesh.host;
  checkValue(where, 'the function', fn, option.function);
  checkOptions(where, options ?? {}, OPTIONS);
  for (const spec of options.outputs)
    if (!Array.isArray(spec) && option.object.accepts(spec)) checkOptions(`${where}: an output`, spec, OUTPUT);
  const border = new Border(mesh, context, parallel);
  const run = (values: readonly Operand[]): Tensor | Tensor[] => {
    if (values.length !== options.inputs.length)
      throw invalid(
        `${where}: ${values.length} arguments were given for ${options.inputs.length} input layouts. Give one for each.`,
      );
    const parts = values.map((value, i) => {
      const tensor = isTensor(value)
        ? value
        : isVariable(value)
          ? value.read()
          : context.tensor(value, { device: name });
      return border.enter(tensor, Layout.of(where, mesh.grid, tensor.shape, options.inputs[i]));
    });
    const result = context.device(parallel, () => fn(...parts));
    const results = [result].flat();
    if (
      results.length !== options.outputs.length ||
      !results.every((each) => isTensor(each) && each.device === parallel)
    )
      throw invalid(
        `${where}: the function returned ${show(result)}. Return ${options.outputs.length} tensors that it computed from its parts, one for each output layout.`,
      );
    const wholes = (results as Tensor[]).map((each, i) =>
      border.leave(each, layoutOfParts(mesh, border.unpack(each), options.outputs[i])),
    );
    return Array.isArray(result) ? wholes : wholes[0];
  };
  return (...values) => context.tidy(() => run(values), { spareDevices: true });
}

/** The layout that `parts` make when they are put together as `spec` says. Their lengths give the cuts. */
function layoutOfParts({ grid }: Mesh, parts: readonly Tensor[], spec: LocalOptions['outputs'][number]): Layout {
  const { axes, partial } =
    LAYOUT.accepts(spec) || !option.object.accepts(spec)
      ? { axes: spec as LayoutSpec, partial: [] }
      : (spec as { axes: LayoutSpec; partial?: string[] });
  const named = Layout.of('local', grid, parts[0].shape, axes, partial);
  if (named.partial.length > 0 && ['bool', 'string'].includes(parts[0].dtype))
    throw invalid(
      `local: a ${parts[0].dtype} result cannot be partial, as its parts have no sum. Cast it to a number.`,
    );
  const splits = named.splits.map((split, axis) => {
    let end = 0;
    return {
      axes: split.axes,
      cuts: [0, ...grid.groupsAlong(split.axes)[0].map((k) => (end += parts[k].shape[axis]))],
    };
  });
  const layout = new Layout(grid, splits, named.partial);
  if (parts.every(({ shape }, k) => sameShape(shape, layout.blocks[k].shape))) return layout;
  throw invalid(
    `local: the parts of a result are ${parts.map(formatSpec).join(', ')}, which do not make a whole as ${show(spec)}. Name the mesh axes along which they differ.`,
  );
}

/** Between whole tensors and parts. The gradient of each direction is the other. */
class Border {
  constructor(
    readonly mesh: Mesh,
    readonly context: Context,
    readonly parallel: string,
  ) {}

  unpack(tensor: Tensor): Tensor[] {
    return this.context.device(tensor.device, () =>
      this.context.execute('UnpackParts', [tensor], { num: this.mesh.grid.count }),
    );
  }

  /** Every replica is used, so the gradient is the sum of theirs. */
  enter(whole: Tensor, layout: Layout): Tensor {
    const { context, mesh } = this;
    return context.customGradient([whole], (x) => {
      const [laidOut] = mesh.host.dispatch('Relayout', [x], { layouts: layout.text, cause: 'local' });
      return {
        value: context.device(null, () => context.pack(this.parallel, this.unpack(laidOut))),
        gradient: ([dy]) => [
          this.leave(dy, layout.withPartial(mesh.grid.others([...layout.used, ...layout.partial])), layout.partial),
        ],
      };
    });
  }

  /**
   * Only the first replica counts, so it alone gets the gradient, while each term of a sum gets all of it.
   * @param unequal The mesh axes along which the other replicas are known to differ from it.
   */
  leave(parts: Tensor, layout: Layout, unequal: readonly number[] = []): Tensor {
    const { context, mesh } = this;
    const firsts = (all: Tensor[]): Tensor[] =>
      all.map((_, k) => all[mesh.grid.groupsAlong(unequal).find((group) => group.includes(k))![0]]);
    return context.customGradient([parts], (x) => ({
      value: context.device(null, () => dispatchJoin(mesh, firsts(this.unpack(x)), layout)),
      gradient: ([dy]) => [this.enter(dy, layout.withPartial(mesh.grid.others([...layout.used, ...layout.partial])))],
    }));
  }
}
