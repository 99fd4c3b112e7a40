// Runs the steps of a Loop, a Scan or a recurrent layer: one by one, or in a trace as one `whileLoop` if they are many or depend on data.
import { isTaping, loopDeadline } from '../../../kit/index.js';
import { sameShape, StatusError, statusOf, whileLoop, type Tensor } from '../../../sdk/index.js';
import * as ops from '../../../sdk/ops/index.js';
import type { Call } from './call.js';
import { knownBool, knownInts, reshapeTo, tensorsIn, Value, type Item } from './value.js';

/** A trace takes this many nodes of a loop's steps in line, where they run fastest. */
const MAX_UNROLLED_NODES = 2048;

export interface Step {
  /** One bool: whether another step follows. */
  readonly goesOn: Value;
  readonly state: readonly Item[];
  /** Those of all the steps are stacked. */
  readonly outputs: readonly Value[];
}

export interface Loop {
  /** The most steps, as a number or a tensor of one. */
  readonly trips: number | Value;
  readonly goesOn?: Value;
  readonly state: readonly Item[];
  /** About how many nodes a step has. */
  readonly size: number;
  /** Borrows the state. @param index One integer, which is known unless the loop is traced whole. */
  readonly step: (index: Value, goesOn: Value, state: readonly Item[]) => Step;
}

const TRUE = knownBool(true);

export function truthOf(node: Call, flag: Value): boolean {
  return node.with([flag]).number(0) !== 0;
}

/** Fails a trace so that the model runs op by op, where a fault of its own shows again. */
export function orUntraceable<T>(trace: () => T): T {
  try {
    return trace();
  } catch (cause) {
    const { code, message } = statusOf(cause);
    throw code === 'ABORTED' ? cause : new StatusError('FAILED_PRECONDITION', message, { cause });
  }
}

/** A traced branch or loop carries only tensors. */
export function asTensors(node: Call, items: readonly Item[]): Tensor[] {
  return items.map((_, i) => node.with(items).tensor(i));
}

/** The slice of `x` that a step takes. */
export function rowAt(node: Call, x: Tensor, index: Value): Tensor {
  return ops.gather(x, index.scalar ?? node.tensorOf(index));
}

/** Gives the last state, and each output stacked along a new first axis. There are no outputs if there was no step. */
export function runLoop(node: Call, loop: Loop): { state: readonly Item[]; stacked: Tensor[] } {
  const { ctx } = node;
  const anchor = ctx.tensor(0, { dtype: 'int32' });
  const [checkDeadline, mayRoll] = [loopDeadline(anchor), node.runner.isTraced && !isTaping(anchor)];
  let { goesOn = TRUE, state, trips } = loop;
  if (typeof trips !== 'number' && (trips.known || !mayRoll)) trips = node.with([trips]).number(0);
  const rows: (readonly Value[])[] = [];
  const lent = new Set(tensorsIn([goesOn, ...state, ...node.inputs]));
  const owned = new Set<Tensor>();
  for (let index = 0; ; index++) {
    const left = typeof trips === 'number' ? trips - index : Infinity;
    if (left <= 0 || goesOn.scalar === 0) break;
    // The first step shows the shapes of the outputs.
    const isLong = index > 0 && (left < 2 ** 31 ? (trips as number) : index) * loop.size > MAX_UNROLLED_NODES;
    if (mayRoll && (isLong || !goesOn.known || typeof trips !== 'number'))
      return orUntraceable(() => rollUp(node, { ...loop, trips, goesOn, state }, index, rows));
    if (!truthOf(node, goesOn)) break;
    checkDeadline();
    let step!: Step;
    const take = (): Tensor[] => {
      step = loop.step(knownInts([index], []), goesOn, state);
      return tensorsIn([step.goesOn, ...step.state, ...step.outputs]);
    };
    const made = node.runner.isTraced ? (take(), []) : ctx.tidy(take, { spareDevices: true });
    ({ goesOn, state } = step);
    if (step.outputs.length > 0) rows.push(step.outputs);
    // What a step has made is freed once no later one holds it, unless it is to be stacked.
    for (const tensor of tensorsIn(step.outputs)) lent.add(tensor);
    for (const tensor of owned)
      if (!made.includes(tensor) && owned.delete(tensor) && !lent.has(tensor)) tensor.dispose();
    for (const tensor of made) if (!node.runner.isBorrowed(tensor)) owned.add(tensor);
  }
  return { state, stacked: stack(node, rows) };
}

/** No op takes more tensors than this at once. */
const MAX_JOINED = 1024;

function stack(node: Call, rows: readonly (readonly Value[])[]): Tensor[] {
  return (rows.at(0) ?? []).map((_, output) => {
    const column = rows.map((row) => node.tensorOf(row[output]));
    const blocks = Array.from({ length: Math.ceil(column.length / MAX_JOINED) }, (_, i) =>
      ops.stack(column.slice(i * MAX_JOINED, (i + 1) * MAX_JOINED)),
    );
    return blocks.length === 1 ? blocks[0] : ops.concat(blocks);
  });
}

/** The steps from `first` on as one `whileLoop`. Outputs are written into tensors of their final length, so that must be known. */
function rollUp(
  node: Call,
  { trips, goesOn, state, step }: Loop,
  first: number,
  rows: readonly (readonly Value[])[],
): { state: Item[]; stacked: Tensor[] } {
  const { ctx } = node;
  const most = 2 ** 31 - 1;
  const limit =
    typeof trips === 'number'
      ? Math.min(trips, most)
      : ops.cast(ops.clipByValue(reshapeTo(node.tensorOf(trips), []), 0, most), 'int32');
  const stacked = stack(node, rows).map((done) =>
    ops.pad(
      done,
      done.shape.map((_, axis) => [0, axis === 0 ? (limit as number) - first : 0]),
    ),
  );
  const flagOf = (flag: Value): Tensor => reshapeTo(node.tensorOf(flag), []);
  const last = whileLoop(
    ({ index, flag }) => ops.logicalAnd(ops.less(index, limit), flag),
    (now) => {
      const given = goesOn!.known && stacked.length > 0 ? goesOn! : new Value(reshapeTo(now.flag, goesOn!.shape));
      const next = step(
        new Value(now.index),
        given,
        now.state.map((each) => new Value(each)),
      );
      if (next.outputs.length > 0 && (next.goesOn.scalar !== 1 || stacked.length === 0 || limit === most))
        throw new StatusError('FAILED_PRECONDITION', "the length of the loop's outputs depends on data.");
      const written = now.stacked.map((all, i) => {
        const row = node.tensorOf(next.outputs[i]);
        if (!sameShape(row.shape, all.shape.slice(1)))
          throw new StatusError('FAILED_PRECONDITION', 'an output changes its shape.');
        return ops.dynamicUpdateSlice(all, ops.expandDims(row), [now.index, ...row.shape.map(() => 0)]);
      });
      return {
        index: ops.add(now.index, 1),
        flag: flagOf(next.goesOn),
        state: asTensors(node, next.state),
        stacked: written,
      };
    },
    { index: ctx.tensor(first, { dtype: 'int32' }), flag: flagOf(goesOn!), state: asTensors(node, state), stacked },
  );
  return { state: last.state.map((each) => new Value(each)), stacked: last.stacked };
}
