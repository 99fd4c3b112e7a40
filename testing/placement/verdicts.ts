// Judges tensors and recordings. The plain assertions and the vitest matchers both report these verdicts.
import { inspect } from 'node:util';
import { meshOf, type LayoutSpec } from '../../devices/mesh/index.js';
import {
  checkOptions,
  checkValue,
  DeviceName,
  formatSpec,
  invalid,
  isTensor,
  isVariable,
  option,
  shortName,
  show,
  type Context,
  type DeviceRef,
  type Explanation,
  type PlannedCollective,
  type Tensor,
  type Variable,
} from '../../sdk/index.js';
import { formatPlacedOp, type PlacedOp, type Recording } from './recording.js';

export interface Verdict {
  readonly pass: boolean;
  /** Why it failed; or, if it passed, why its negation fails. */
  readonly message: () => string;
}

export interface RunOnOptions {
  /** Judges only the ops of this name. Default: all but literals and `tensor.to`. */
  readonly op?: string;
}

/** What a block may send. With `kinds` or `axes`, it must use exactly those; `{ kinds: [] }` means nothing at all. */
export interface CommunicationOptions {
  readonly kinds?: readonly PlannedCollective['kind'][];
  readonly axes?: readonly string[];
  /** Of all its collectives together. */
  readonly maxBytes?: number;
  readonly maxCount?: number;
}

/** For each axis a mesh axis, a list of them or null, as for `distribute`. By default, no sum is partial. */
export type ExpectedLayout = LayoutSpec | { readonly axes: LayoutSpec; readonly partial?: readonly string[] };

const MAX_LINES = 20;
const RECORDING = option.rule('the result of record(ctx, block), awaited if the block is async', (value) =>
  Array.isArray((value as Partial<Recording> | null | undefined)?.leaks),
);
const VALUE = option.rule('a tensor or a variable', (value) => isTensor(value) || isVariable(value));

/** Equal lines are counted, since a loop repeats its mistakes. */
function listOf(lines: readonly string[]): string {
  const counts = new Map<string, number>();
  for (const line of lines) counts.set(line, (counts.get(line) ?? 0) + 1);
  const items = [...counts].map(([line, count]) => `\n  ${count > 1 ? `${count} x ` : ''}${line}`);
  return (
    items.slice(0, MAX_LINES).join('') + (items.length > MAX_LINES ? `\n  and ${items.length - MAX_LINES} more` : '')
  );
}

const listOps = (ops: readonly PlacedOp[]): string => listOf(ops.map(formatPlacedOp));

/** The full names that `device` stands for. A name that fits none is refused, or a negated typo would pass. */
function resolve(where: string, ctx: Context, device: DeviceRef): string[] {
  checkValue(where, 'the device', device, option.device);
  const devices = ctx.listDevices();
  if (devices.length === 0) throw invalid(`${where}: the context is closed. Assert before closing it.`);
  const types = devices.map(({ type }) => type);
  const pattern = DeviceName.parse(typeof device === 'string' ? device : device.name, types);
  const names = devices.map(({ name }) => name);
  const matching = names.filter((name) => pattern.matches(name));
  if (matching.length > 0) return matching;
  throw invalid(`${where}: there is no device ${labelOf(device)}. Name one of ${names.map(shortName).join(', ')}.`);
}

const labelOf = (device: DeviceRef): string => shortName(typeof device === 'string' ? device : device.name);

export function isOnDevice(where: string, value: Tensor | Variable, device: DeviceRef): Verdict {
  checkValue(where, 'the value', value, VALUE);
  const pass = resolve(where, value.context, device).includes(value.device);
  const subject = `the ${formatSpec(value)} ${isVariable(value) ? 'variable' : 'tensor'}`;
  return {
    pass,
    message: () =>
      `Expected ${subject} ${pass ? 'not ' : ''}to be on ${labelOf(device)}, but it is on ${shortName(value.device)}.`,
  };
}

export function runsOn(
  where: string,
  recording: Recording,
  devices: DeviceRef | readonly DeviceRef[],
  options?: RunOnOptions,
): Verdict {
  checkValue(where, 'the recording', recording, RECORDING);
  checkOptions(where, options, { op: option.string });
  const wanted = [devices].flat();
  checkValue(where, 'the devices', wanted, option.listOf(option.device));
  const names = wanted.flatMap((device) => resolve(where, recording.context, device));
  const only = options?.op;
  const ops = recording.ops.filter(({ op }) => (only === undefined ? op !== 'Const' && op !== 'Copy' : op === only));
  const subject = only ?? 'op';
  if (ops.length === 0) {
    const seen = recording.ops.length > 0 ? ` It did:${listOps(recording.ops)}` : '';
    throw invalid(`${where}: the block ran no ${subject}, so there is nothing to judge.${seen}`);
  }
  const strays = ops.filter(({ actual, through }) => ![actual, ...through].some((name) => names.includes(name)));
  const place = wanted.map(labelOf).join(' or ');
  return {
    pass: strays.length === 0,
    message: () =>
      strays.length === 0
        ? `Expected some ${subject} not to run on ${place}, but all did:${listOps(ops)}`
        : `Expected every ${subject} to run on ${place}, but ${strays.length} of ${ops.length} did not:${listOps(strays)}`,
  };
}

export function makesNoCopies(where: string, recording: Recording): Verdict {
  checkValue(where, 'the recording', recording, RECORDING);
  const copying = recording.ops.filter(({ copies, bytesCopied }) => copies.length > 0 || bytesCopied > 0);
  return {
    pass: copying.length === 0,
    message: () =>
      copying.length === 0
        ? 'Expected a copy between devices, but the block made none.'
        : `Expected no copies between devices, but ${recording.bytesCopied} bytes were copied:${listOps(copying)}`,
  };
}

export function leaksNothing(where: string, recording: Recording): Verdict {
  checkValue(where, 'the recording', recording, RECORDING);
  const { leaks } = recording;
  const lines = (): string[] =>
    leaks.map((leak) => {
      const what = leak.dtype === 'resource' ? 'a variable' : formatSpec(leak);
      return `${what} on ${shortName(leak.device)}, made\n${leak.site.replace(/^/gm, '    ')}`;
    });
  return {
    pass: leaks.length === 0,
    message: () =>
      leaks.length === 0
        ? 'Expected a leak, but the block freed or returned all that it made.'
        : `Expected no leaks, but the block left ${leaks.length} alive. Use ctx.tidy, or dispose:${listOf(lines())}`,
  };
}

const LAYOUT = option.rule("an array such as ['data', null], or { axes, partial } with two arrays", (layout) => {
  const { axes, partial = [] } = (layout ?? {}) as { axes?: unknown; partial?: unknown };
  return Array.isArray(layout) || (Array.isArray(axes) && Array.isArray(partial));
});

export function hasLayout(where: string, value: Tensor | Variable, expected: ExpectedLayout): Verdict {
  checkValue(where, 'the value', value, VALUE);
  const mesh = meshOf(value);
  if (!mesh) throw invalid(`${where}: ${show(value)} is on no mesh, so it has no layout. Use mesh.distribute.`);
  checkValue(where, 'the layout', expected, LAYOUT);
  const { axes, partial = [] } = (Array.isArray(expected) ? { axes: expected } : expected) as Exclude<
    ExpectedLayout,
    LayoutSpec
  >;
  // A name that the mesh lacks is refused, or a negated typo would pass.
  const names = Object.keys(mesh.axes);
  for (const name of [...axes.flat(), ...partial]) {
    if (name !== null && name !== undefined && !names.includes(name))
      throw invalid(`${where}: the mesh has no axis ${show(name)}. Its axes are ${names.join(', ')}.`);
  }
  const actual = mesh.layoutOf(value);
  const textOf = (entries: LayoutSpec, sums: readonly string[]): string =>
    `[${Array.from({ length: Math.max(entries.length, value.shape.length) }, (_, i) => [entries[i] ?? []].flat().join('*') || '_').join()}]${sums.length > 0 ? ` partial(${sums.toSorted().join()})` : ''}`;
  const pass = textOf(axes, partial) === textOf(actual.axes, actual.partial);
  return {
    pass,
    message: () =>
      `Expected the layout ${pass ? 'not ' : ''}to be ${textOf(axes, partial)}, but it is ${inspect(actual)}`,
  };
}

const KINDS = ['allReduce', 'allGather', 'reduceScatter', 'allToAll', 'broadcast'];
const LIMIT = option.rule('a number, 0 or more', (limit) => typeof limit === 'number' && limit >= 0);
const COMMUNICATION = {
  kinds: option.rule(
    `an array of ${KINDS.join(', ')}`,
    (kinds) => Array.isArray(kinds) && kinds.every((kind) => KINDS.includes(kind as string)),
  ),
  axes: option.array,
  maxBytes: LIMIT,
  maxCount: LIMIT,
};

/** Without options, it passes if there was any collective. */
export function communicates(where: string, subject: Recording | Explanation, options?: CommunicationOptions): Verdict {
  checkValue(
    where,
    'the subject',
    subject,
    option.rule(
      `${RECORDING.expected}, or an explanation`,
      (value) => RECORDING.accepts(value) || Array.isArray((value as Partial<Explanation> | null)?.children),
    ),
  );
  checkOptions(where, options, COMMUNICATION);
  const { collectives = [] } = subject;
  const { kinds, axes, maxBytes = Infinity, maxCount = Infinity } = options ?? {};
  const are = (wanted: readonly string[] | undefined, seen: readonly string[]): boolean =>
    !wanted || (wanted.every((each) => seen.includes(each)) && seen.every((each) => wanted.includes(each)));
  const bytes = collectives.reduce((sum, each) => sum + each.bytes, 0);
  const pass = options
    ? are(
        kinds,
        collectives.map(({ kind }) => kind),
      ) &&
      are(
        axes,
        collectives.flatMap(({ axis }) => axis.split('*')),
      ) &&
      bytes <= maxBytes &&
      collectives.length <= maxCount
    : collectives.length > 0;
  const lines = (): string[] =>
    collectives.map(({ kind, axis, bytes, cause }) => `${kind} over ${axis}, ${bytes} bytes, for ${cause}`);
  const message = (): string => {
    const wanted =
      kinds?.length === 0
        ? `${pass ? '' : 'not '}to communicate`
        : `${pass ? 'not ' : ''}to communicate${options ? ` within ${show(options)}` : ''}`;
    const { length } = collectives;
    if (length > 0)
      return `Expected it ${wanted}, but it made ${length} collective${length > 1 ? 's' : ''} of ${bytes} bytes in all:${listOf(lines())}`;
    const hint =
      kinds && !kinds.includes('allReduce')
        ? ''
        : ' A sum over a split axis is all-reduced only when an op needs its total.';
    return `Expected it ${wanted}, but it made no collectives.${pass ? '' : hint}`;
  };
  return { pass, message };
}
