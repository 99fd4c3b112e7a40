// Records where a block's ops ran, what was copied for them, and what it left alive.
import { AsyncLocalStorage } from 'node:async_hooks';
import {
  checkValue,
  isThenable,
  option,
  printable,
  shortName,
  type Context,
  type Explanation,
  type InputCopy,
  type PlacementReason,
  type PlannedCollective,
} from '../../sdk/index.js';
import { CONTEXT } from '../rules.js';
import { LeakFinder, type Leak } from './leaks.js';

/** One op on one device that did the work. An op on a parallel device gives one for each component. */
export interface PlacedOp {
  /** A literal is `Const`, and `tensor.to` is `Copy`. */
  readonly op: string;
  /** The full name that the scope asked for. Empty outside any scope. */
  readonly requested: string;
  /** The full name of the device that ran it. */
  readonly actual: string;
  /** The wrappers and groups that it passed on the way, outermost first. */
  readonly through: readonly string[];
  readonly reason: PlacementReason;
  readonly by: Explanation['by'];
  /** After a fallback: which device declined the op, and why. */
  readonly declined?: Explanation['declined'];
  readonly copies: readonly InputCopy[];
  /** The copies of its inputs, and after a fallback of its outputs. */
  readonly bytesCopied: number;
}

export interface Recording<T = unknown> {
  readonly context: Context;
  /** What the block returned. */
  readonly value: T;
  /** In the order of dispatch. */
  readonly ops: readonly PlacedOp[];
  /** Those of `ops` that fell back to CPU:0. */
  readonly fallbacks: readonly PlacedOp[];
  readonly bytesCopied: number;
  /** What moved between the devices of a mesh, in order. */
  readonly collectives: readonly PlannedCollective[];
  /** Tensors and variables that it made and neither freed nor returned. */
  readonly leaks: readonly Leak[];
}

export type Recorded<T> = T extends PromiseLike<infer Value> ? Promise<Recording<Value>> : Recording<T>;

function placedOps(step: Explanation, top: Explanation = step, through: readonly string[] = []): PlacedOp[] {
  const { op, device, by, declined, copies, children } = step;
  if (by === 'custom' && children.length > 0) {
    // A mesh passes an op to itself when it moves blocks.
    const path = through.at(-1) === device ? through : [...through, device];
    return children.flatMap((child) => placedOps(child, top, path));
  }
  const bytesCopied = copies.reduce((sum, { bytes }) => sum + bytes, declined?.bytesBack ?? 0);
  const [requested, reason] = [top.requested, declined ? 'fallback' : top.reason] as const;
  return [{ op, requested, actual: device, through, reason, by, ...(declined && { declined }), copies, bytesCopied }];
}

const PLACED_OP = option.rule('one of the ops of a recording', (placed) =>
  Array.isArray((placed as Partial<PlacedOp> | null | undefined)?.through),
);

/** As in `Exp ran on CPU:0 (GPU:0 declined: it has no Exp kernel); 16 bytes copied from GPU:0 to CPU:0`. */
export function formatPlacedOp(placed: PlacedOp): string {
  checkValue('formatPlacedOp', 'the op', placed, PLACED_OP);
  const { op, actual, through, reason, declined, copies } = placed;
  const path = through.length > 0 ? ` through ${through.map(shortName).join(', ')}` : '';
  const why = declined ? `${shortName(declined.device)} declined: ${printable(declined.why)}` : `reason: ${reason}`;
  const back = declined?.bytesBack ? [{ from: actual, to: declined.device, bytes: declined.bytesBack }] : [];
  const moves = [...copies, ...back].map(
    ({ from, to, bytes }) => `; ${bytes} bytes copied from ${shortName(from)} to ${shortName(to)}`,
  );
  return `${op} ran on ${shortName(actual)}${path} (${why})${moves.join('')}`;
}

/**
 * Runs `block` and records what it does on `ctx`, across its awaits. Other tasks' work is left out. The result is a
 * promise if the block's is.
 */
export function record<T>(ctx: Context, block: () => T): Recorded<T> {
  checkValue('record', 'the context', ctx, CONTEXT);
  checkValue('record', 'the block', block, option.function);
  const inside = new AsyncLocalStorage<true>();
  const leaks = new LeakFinder(ctx);
  const ops: PlacedOp[] = [];
  const collectives: PlannedCollective[] = [];
  // Observers hear of an op in the task that dispatched it, just before its outputs are tracked.
  const unobserve = ctx.observe((step) => {
    if (!inside.getStore()) return leaks.pause();
    leaks.resume();
    for (const placed of placedOps(step)) ops.push(placed);
    collectives.push(...(step.collectives ?? []));
  });
  const stop = (): void => {
    unobserve();
    inside.disable();
    leaks.pause();
  };
  const fail = (error: unknown): never => {
    stop();
    throw error;
  };
  const finish = (value: unknown): Recording => {
    stop();
    const fallbacks = ops.filter(({ declined }) => declined);
    const bytesCopied = ops.reduce((sum, op) => sum + op.bytesCopied, 0);
    return { context: ctx, value, ops, fallbacks, bytesCopied, collectives, leaks: leaks.end(value) };
  };
  let result: T;
  try {
    leaks.resume();
    result = inside.run(true, block);
  } catch (error) {
    return fail(error);
  }
  return (isThenable(result) ? Promise.resolve(result).then(finish, fail) : finish(result)) as Recorded<T>;
}
