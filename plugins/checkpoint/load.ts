// Loading a checkpoint as new tensors, or into variables.
import {
  checkLiteralSize,
  checkOptions,
  formatSpec,
  invalid,
  isVariable,
  option,
  sameShape,
  shortName,
  show,
  StatusError,
  type Context,
  type DeviceRef,
  type HostTensor,
  type Shape,
  type Tensor,
  type ValueType,
  type Variable,
  type WaitOptions,
} from '../../sdk/index.js';
import { meshUnder, readBlocks } from './blocks.js';
import type { Contents, Stored } from './contents.js';
import { canConvert, convert, loadsAs, type DtypeOptions } from './convert.js';
import type { Element } from './elements.js';
import { checkTarget, type Path } from './files.js';
import { readingCheckpoint } from './formats.js';
import { assemble, layoutOf, shapesOf, type Layout } from './layout.js';
import { namedValues, type Named } from './names.js';

export interface LoadOptions extends WaitOptions, DtypeOptions {
  /** Default: that of the scope. */
  readonly device?: DeviceRef;
  /** Reads only these. Default: all. */
  readonly names?: readonly string[];
}

export interface CheckpointDescription {
  readonly metadata: Record<string, string>;
  /** `dtype` is what it loads as, if it can. `shapes` has one item, or one per replica if those differed. */
  readonly tensors: Record<string, { dtype: ValueType | undefined; storedAs: string; shapes: Shape[] }>;
}

const NAMES = option.rule(
  'an array of strings',
  (value) => Array.isArray(value) && value.findIndex((name) => typeof name !== 'string') < 0,
);

/** What a checkpoint holds, from its headers alone. */
export async function describeCheckpoint(
  ctx: Context,
  path: Path,
  options?: WaitOptions & DtypeOptions,
): Promise<CheckpointDescription> {
  const where = 'describeCheckpoint';
  checkTarget(where, ctx, path);
  checkOptions(where, options, { keepDtypes: option.boolean, signal: option.signal });
  return readingCheckpoint(where, ctx, path, { signal: options?.signal }, ({ metadata, tensors: saved }) => {
    const tensors = [...saved].map(([name, parts]) => {
      const [{ element, dtype }] = parts;
      const shapes = parts.map(({ shape }) => shape);
      return [name, { dtype: element && loadsAs(element, options), storedAs: dtype, shapes }] as const;
    });
    return { metadata: { ...metadata }, tensors: Object.fromEntries(tensors) };
  });
}

/**
 * The tensors of a safetensors file, of the shards that an `index.json` lists, or of a `.npz` archive, by name.
 * A parallel device gets each value on all replicas, or each saved part on its own; any
 * other device gets the later parts as `name@1`, `name@2` and so on.
 */
export async function loadTensors(ctx: Context, path: Path, options?: LoadOptions): Promise<Record<string, Tensor>> {
  const where = 'loadTensors';
  checkTarget(where, ctx, path);
  checkOptions(where, options, {
    device: option.device,
    names: NAMES,
    keepDtypes: option.boolean,
    signal: option.signal,
  });
  const layout = layoutOf(ctx, options?.device);
  const load = async (saved: Contents): Promise<[string, Tensor][]> => {
    const chosen = [...saved.tensors.values()];
    const groups = layout.replicas > 1 ? chosen : chosen.flat().map((part) => [part]);
    const dtypeOf = ([first]: readonly Stored[]): ValueType => loadsAs(elementIn(first), options);
    for (const parts of groups) checkFits(parts, dtypeOf(parts), layout);
    const tensors: [string, Tensor][] = [];
    for (const parts of groups)
      tensors.push([parts[0].name, assemble(ctx, layout, await readParts(parts, dtypeOf(parts)))]);
    return tensors;
  };
  return Object.fromEntries(
    await ctx.tidy(() => readingCheckpoint(where, ctx, path, options ?? {}, load), { spareDevices: true }),
  );
}

/**
 * Assigns each variable the saved value of its name, converted to the variable's float or integer dtype; the file may
 * hold more. If anything is missing or does not fit, none is changed. A plain variable gets part 0 of a parallel value.
 * A variable on a mesh keeps its layout, and each device gets only its own block.
 */
export async function restore(
  ctx: Context,
  path: Path,
  variables: Named<Variable>,
  options?: WaitOptions,
): Promise<void> {
  const where = 'restore';
  checkTarget(where, ctx, path);
  const named = namedValues(where, ctx, variables);
  checkOptions(where, options, { signal: option.signal });
  const targets = [...named].map(([name, variable]) => {
    if (isVariable(variable)) return { name, variable, layout: layoutOf(ctx, variable.device) };
    throw invalid(`${where}: ${show(name)} is a tensor, which cannot change. Give a variable, or use loadTensors.`);
  });
  const load = async (saved: Contents): Promise<void> => {
    const meshes = await Promise.all(targets.map(({ variable }) => meshUnder(variable)));
    const groups = targets.map(({ name, variable, layout }, i) => {
      const parts = saved.tensors.get(name)!.slice(0, layout.replicas > 1 ? undefined : 1);
      if (!meshes[i]) checkFits(parts, variable.dtype as ValueType, layout);
      checkAssignable(parts, variable);
      return parts;
    });
    const values: Tensor[] = [];
    for (const [i, { variable, layout }] of targets.entries()) {
      const [mesh, parts] = [meshes[i], groups[i]];
      if (mesh) values.push(await readBlocks(mesh, parts[0], variable));
      else values.push(assemble(ctx, layout, await readParts(parts, variable.dtype as ValueType)));
    }
    for (const value of values) await value.ready(options);
    // Nothing is awaited from here on, so no code sees the variables half restored.
    const gone = targets.find(({ variable }) => variable.handle.disposed);
    if (gone)
      throw new StatusError('FAILED_PRECONDITION', `the variable ${show(gone.name)} was disposed. Make a new one.`);
    targets.forEach(({ variable }, i) => ctx.device(variable.device, () => variable.assign(values[i])));
  };
  const wanted = { names: [...named.keys()], signal: options?.signal };
  await ctx.detached(() => ctx.tidy(() => readingCheckpoint(where, ctx, path, wanted, load), { spareDevices: true }));
}

function elementIn({ name, dtype, element }: Stored): Element {
  if (element) return element;
  throw new StatusError(
    'UNIMPLEMENTED',
    `tensor ${show(name)} is ${dtype}, which cannot be loaded. Convert it, or leave it out with the names option.`,
  );
}

function checkFits(parts: readonly Stored[], dtype: ValueType, { device, replicas }: Layout): void {
  for (const { name, shape } of parts) checkLiteralSize({ dtype, shape }, `tensor ${show(name)}`);
  if (parts.length === 1 || parts.length === replicas) return;
  throw invalid(
    `${show(parts[0].name)} was saved from ${parts.length} replicas that differed, but ${shortName(device)} has ${replicas}. ` +
      `Use a device with ${parts.length}, or load the parts on the host and shard them again.`,
  );
}

/** A lone part or shape stands for every replica. */
function checkAssignable(parts: readonly Stored[], variable: Variable): void {
  const shapes = shapesOf(variable);
  const replicas = Math.max(parts.length, shapes.length);
  for (let k = 0; k < replicas; k++) {
    const part = parts[k % parts.length];
    const saved = { dtype: elementIn(part).dtype, shape: part.shape };
    const held = { dtype: variable.dtype as ValueType, shape: shapes[k % shapes.length] };
    if (canConvert(saved.dtype, held.dtype) && sameShape(saved.shape, held.shape)) continue;
    throw invalid(
      `${show(part.name)} is ${formatSpec(saved)} in the file, but its variable is ${formatSpec(held)}` +
        `${replicas > 1 ? ` on replica ${k}` : ''}. Make the variable match, or convert the result of loadTensors.`,
    );
  }
}

async function readParts(parts: readonly Stored[], dtype: ValueType): Promise<HostTensor[]> {
  const values: HostTensor[] = [];
  for (const part of parts) {
    const data = convert(await part.read(), elementIn(part).dtype, dtype, `tensor ${show(part.name)}`);
    values.push({ dtype, shape: part.shape, data });
  }
  return values;
}
