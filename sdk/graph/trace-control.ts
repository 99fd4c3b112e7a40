// Traces `cond` and `whileLoop` into control nodes. Each function is called once, and its nodes become a region.
import { formatSpec } from '../base/shape.js';
import { invalid, StatusError } from '../base/status.js';
import { HOST_VALUE, type Graph, type GraphInput, type GraphNode } from '../contract/graph.js';
import { disposeAll, type TensorHandle } from '../core/handle.js';
import { isRagged } from '../dispatch/check.js';
import { dispatch, moveTensor } from '../dispatch/dispatcher.js';
import { layOutLike } from '../dispatch/layouts.js';
import { backward } from '../tape/backward.js';
import { Block } from '../tape/block.js';
import { alias, type Backward } from '../tape/entry.js';
import { isRecording, record, recordingIn, type Recording } from '../tape/recording.js';
import { zerosFor } from '../tape/tape.js';
import type { TracedNode } from './builder.js';
import { ABSENT, type LoopOptions } from './control.js';
import type { Tracer } from './tracer.js';
import { idsUsedBy } from './uses.js';

/** Gives tensors that belong to the current `tidy`. */
type Body = (state: readonly TensorHandle[]) => readonly TensorHandle[];

interface Traced {
  readonly region: Graph;
  readonly results: readonly TensorHandle[];
}

function openRecording({ runtime }: Tracer): Recording | undefined {
  const recording = recordingIn(runtime.scopes.current());
  return isRecording(recording) ? recording : undefined;
}

function track({ runtime }: Tracer, tensors: TensorHandle[]): TensorHandle[] {
  return tensors.map((tensor) => runtime.lifetimes.track(tensor, runtime.scopes.current().tidy));
}

/** A region reads the variables that it uses, and writes those that it has changed before it ends. */
function traceRegion(tracer: Tracer, block: Block | undefined, state: readonly TensorHandle[], body: Body): Traced {
  const { builder, runtime } = tracer;
  let results!: readonly TensorHandle[];
  tracer.finish();
  const region = builder.region(() => {
    try {
      const standIns = track(
        tracer,
        state.map((like) => builder.addInput(like)),
      );
      results = runtime.scopes.within({ recorder: block?.recording }, () => body(standIns));
    } finally {
      tracer.finish();
    }
    for (const result of results) block?.meet(result);
    return results.map((result) => builder.use(result));
  });
  return { region, results };
}

/** `tensor` where `like` is, since what follows is traced for one place. */
function placedLike(where: string, tensor: TensorHandle, like: TensorHandle): TensorHandle {
  const move = (x: TensorHandle): TensorHandle => (x.device === like.device ? x : moveTensor(x, like.storage.device));
  // In the scope of a wrapper, a new layout lands on that wrapper.
  const placed = move(layOutLike([move(tensor)], [like], 'exact', where)[0]);
  const partsOf = ({ parts }: TensorHandle): string | undefined => parts?.map(formatSpec).join(', ');
  if (partsOf(placed) === partsOf(like)) return placed;
  throw invalid(
    `${where}: a tensor's parts are ${partsOf(like)} on one path, and ${partsOf(placed)} on the other. Give them the same shapes.`,
  );
}

/** Moves the reads of variables that no region writes out of the regions, so that the node need not hold the program up. */
function hoistReads({ builder }: Tracer, regions: readonly Graph[]): Graph[] {
  const isRead = ({ kind, name }: GraphNode): boolean => kind === 'variable' && name === 'ReadVariableOp';
  const nodes = regions.flatMap((region) => region.nodes);
  if (nodes.some((node) => !isRead(node) && node.inputs.some(({ dtype }) => dtype === 'resource'))) return [...regions];
  for (const node of nodes.filter(isRead)) builder.nodes.push(node);
  return regions.map((region) => ({ ...region, nodes: region.nodes.filter((node) => !isRead(node)) }));
}

/** What the regions use from outside, and the regions taking them. A region keeps constants itself, but a variable's handle orders the node. */
function closeOver(
  tracer: Tracer,
  open: readonly Graph[],
): { captured: GraphInput[]; regions: Graph[]; hasEffects: boolean } {
  const { values, constants } = tracer.builder;
  const hoisted = hoistReads(tracer, open);
  const ids = new Set<number>();
  for (const region of hoisted) {
    const own = new Set([
      HOST_VALUE,
      ...[...region.inputs, ...region.nodes.flatMap((node) => node.outputs)].map(({ id }) => id),
    ]);
    for (const id of idsUsedBy(region))
      if (!own.has(id) && (!constants.has(id) || values[id].dtype === 'resource')) ids.add(id);
  }
  const captured = [...ids].map((id) => values[id]);
  return {
    captured,
    regions: hoisted.map((region) => ({ ...region, inputs: [...region.inputs, ...captured] })),
    hasEffects: hoisted.some(({ nodes }) => nodes.some((node) => node.hasEffects)),
  };
}

function addControl(
  tracer: Tracer,
  node: Omit<TracedNode, 'kind' | 'attrs' | 'device' | 'outputs'>,
  like: readonly TensorHandle[],
): TensorHandle[] {
  const { builder, runtime } = tracer;
  const device = like.at(0)?.storage.device ?? runtime.devices.host;
  return track(tracer, builder.add({ ...node, kind: 'custom', attrs: {}, device }, like));
}

/** The branches give equal dtypes and shapes. The results belong to the current `tidy`. */
export function traceCond(tracer: Tracer, predicate: TensorHandle, branches: readonly Body[]): TensorHandle[] {
  const { builder } = tracer;
  const recording = openRecording(tracer);
  const blocks = recording ? branches.map(() => new Block(recording)) : [];
  try {
    const first = traceRegion(tracer, blocks[0], [], branches[0]);
    const second = traceRegion(tracer, blocks[1], [], (none) =>
      branches[1](none).map((result, i) => placedLike('cond', result, first.results[i])),
    );
    const { captured, regions, hasEffects } = closeOver(tracer, [first.region, second.region]);
    const inputs = [builder.use(predicate), ...captured];
    const at = builder.nodes.length;
    const outputs = addControl(tracer, { name: 'Cond', inputs, regions, hasEffects }, first.results);
    builder.nodes[at] = offeringAll(builder.nodes[at]);
    if (recording) recordCond(tracer, predicate, blocks.splice(0), [first.results, second.results], outputs);
    return outputs;
  } finally {
    for (const block of blocks) block[Symbol.dispose]();
  }
}

/** Adds every value of the branches to the node's outputs, under its own id, since the gradient's branches may need it. */
function offeringAll(node: GraphNode): GraphNode {
  const made = node.regions!.map(({ nodes }) => nodes.flatMap(({ outputs }) => outputs));
  const regions = node.regions!.map((region, k) => ({
    ...region,
    outputs: [
      ...region.outputs,
      ...made.flatMap((values, other) => (other === k ? values : values.map((value) => ({ ...value, id: ABSENT })))),
    ],
  }));
  return { ...node, outputs: [...node.outputs, ...made.flat()], regions };
}

/** The gradient is another `Cond`. The branches' own values count as outputs, so that it has a gradient in its turn. Takes over `blocks`. */
function recordCond(
  tracer: Tracer,
  predicate: TensorHandle,
  blocks: readonly Block[],
  results: readonly (readonly TensorHandle[])[],
  outputs: readonly TensorHandle[],
): void {
  const { runtime } = tracer;
  const captures = [...new Map(blocks.flatMap((block) => [...block.captures])).values()];
  const ends = results.map((tensors) => tensors.map((tensor) => alias(tensor)));
  const inner = blocks.map(({ recording }) => [...recording.log.entries].flatMap((entry) => entry.openOutputs()));
  const gradient: Backward = (kept, _outputs, upstream) => {
    const sources = kept.slice(0, -1);
    const branches = blocks.map(({ recording: { log } }, k): Body => () => {
      const start = outputs.length + (k === 0 ? 0 : inner[0].length);
      const given = [
        ...upstream.slice(0, outputs.length),
        ...upstream.slice(start, start + inner[k].length),
      ] as TensorHandle[];
      const targets = [...ends[k], ...inner[k]].filter((_, i) => given[i]);
      const found = backward(runtime, log, { targets, sources, upstream: given.filter(Boolean), consume: false });
      return found.map((each, i) => (each ? track(tracer, [each])[0] : zeroGradientOf(sources[i])));
    });
    return traceCond(tracer, kept.at(-1)!, branches).map((each) => () => each);
  };
  const op = {
    name: 'cond',
    device: (outputs.at(0) ?? predicate).storage.device,
    backward: gradient,
    skipsZeros: true,
  };
  const entries = record(blocks[0].outer, op, captures, [...outputs, ...inner.flat()], [predicate]);
  let holders = entries.length + 1;
  const release = (): void => {
    if (--holders > 0) return;
    disposeAll([...ends.flat(), ...inner.flat()]);
    for (const block of blocks) block[Symbol.dispose]();
  };
  for (const entry of entries) entry.onFree = release;
  release();
}

/** A value of a branch that was not taken has a shape, but cannot be an op's input. */
function zeroGradientOf(source: TensorHandle): TensorHandle {
  const { runtime, dtype, shape, storage } = source;
  if (dtype === 'resource' || isRagged(source)) return zerosFor(source);
  return dispatch(runtime, 'Fill', [shape, 0], { T: dtype }, storage.device)[0];
}

/** The body keeps the state's dtypes and shapes. The results belong to the current `tidy`. */
export function traceWhile(
  tracer: Tracer,
  condition: Body,
  body: Body,
  initial: readonly TensorHandle[],
  loop: LoopOptions | undefined,
): TensorHandle[] {
  const recording = openRecording(tracer);
  using block = recording && new Block(recording);
  for (const tensor of initial) block?.meet(tensor);
  const test = traceRegion(tracer, undefined, initial, condition);
  const step = traceRegion(tracer, block, initial, (state) =>
    body(state).map((next, i) => placedLike('whileLoop', next, initial[i])),
  );
  const { captured, regions, hasEffects } = closeOver(tracer, [test.region, step.region]);
  const inputs = [...initial.map((tensor) => tracer.builder.use(tensor)), ...captured];
  const outputs = addControl(tracer, { name: 'While', inputs, regions, hasEffects, loop }, initial);
  if (block && outputs.length > 0) {
    const op = { name: 'whileLoop', device: outputs[0].storage.device, backward: refuse, flow: 'refuses' } as const;
    record(block.outer, op, [...block.captures.values()], outputs);
  }
  return outputs;
}

function refuse(): never {
  const message =
    'whileLoop has no gradient inside ctx.fn. Run it eagerly, unroll it with a JavaScript loop, or put stopGradient on its result.';
  throw new StatusError('UNIMPLEMENTED', message, { op: 'While' });
}
