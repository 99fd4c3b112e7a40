// Tensors on the servers, and the queued items of work that make and use them.
import { FailureTracker, knownFailure, SUCCEEDED, type Outcome, type Tracked } from '../../../kit/index.js';
import type { DType, Shape, TensorData } from '../../../sdk/index.js';
import type { Failure } from '../messages.js';
import type { QueueResponse } from '../schema.js';
import type { DeviceQueue } from './queue.js';
import type { RequestWriter } from './request.js';

// Servers cut ids to 32 bits, and number their own ops from 1. An id that is still in use would keep its old value.
const FIRST_OP_ID = 2 ** 30;

/** The queue numbers and reports each failure before it ends an item with it, so nothing is left to do here. */
export const tracker = new FailureTracker<Failure>({ fail: (_, failure) => failure as Failure });

export function failedWith(failure: Failure): Outcome<Failure> {
  const outcome = tracker.start();
  outcome.fail('', failure);
  return outcome;
}

const NONE: readonly never[] = [];

export class OpIds {
  readonly #free: number[] = [];
  #next = FIRST_OP_ID;

  take(): number {
    return this.#free.pop() ?? this.#next++;
  }

  /** Only once the server is known to hold nothing under it, and to be running no call that names it. */
  recycle(id: number): void {
    this.#free.push(id);
  }
}

/** An op's id, which all its outputs go by. */
export interface Origin {
  readonly id: number;
  /** Outputs that the server still holds. */
  held: number;
  /** A call that names it went unanswered, so it is never used again. */
  isRetired: boolean;
}

export class Value implements Tracked<Failure> {
  /** One for its maker, and one for each item that has yet to end. */
  refs = 1;
  /** Set once the item that makes it has been sent. */
  origin: Origin | undefined = undefined;
  index = 0;
  /** The server has it. */
  isThere = false;
  /** That of the item that makes it, until its task is lost. */
  outcome: Outcome<Failure> = SUCCEEDED;
  /** It may be moved off the server when that is full. Set only while an id of the dispatching thread refers to it. */
  mayEvict = false;
  /** Its elements, from when it leaves the server until it is known to be back. */
  evicted: TensorData | undefined = undefined;

  constructor(
    readonly queue: DeviceQueue,
    readonly dtype: DType,
    /** As the server has it. */
    public shape: Shape,
  ) {}

  release(): void {
    if (--this.refs === 0 && this.isThere) this.queue.discard(this);
  }
}

/** One item of an Enqueue request. It is sent only if nothing that it depends on is known to have failed. */
export class QueueItem implements Tracked<Failure> {
  readonly outcome = tracker.start();
  /**
   * A call holds items of one kind.
   * - `op`: makes tensors, or can be repeated without harm.
   * - `fetch`: as an `op`, but it ends its call, so that the answer waits for nothing later.
   * - `pull`: waits for another device. If its call has to be given up, no ordinary work is given up with it.
   * - `collective`: starts with its whole `group`, or not at all.
   */
  kind: 'op' | 'fetch' | 'pull' | 'collective' = 'op';
  /** It gets a call of its own, so that an error is certain to be its own. */
  isAlone = false;
  isTimed = false;
  /** It may change something on the server, so it is never sent twice. */
  hasEffects = false;
  /** How many of its calls were interrupted. */
  interruptions = 0;
  /** Nobody is told if it fails. */
  isOptional = false;
  /** The bytes that it works on, which stand for its time and memory. */
  weight = 0;
  /** Memory of this process that it holds. */
  bytes = 0;
  id = 0;
  /** What it fails with, besides its inputs. */
  dependsOn: readonly Tracked<Failure>[] = NONE;
  /** Of a collective: the items of all its members. */
  group: readonly QueueItem[] | undefined = undefined;
  /** Of a collective: starts it on all its members' queues if they are ready, and says whether it has. */
  start: ((item: QueueItem) => boolean) | undefined = undefined;
  /** Of a collective: the server is first asked whether it has the room. */
  testsRoom = false;
  /** Rewords the server's error. */
  explain: ((message: string) => string) | undefined = undefined;
  onReply: ((reply: QueueResponse) => void) | undefined = undefined;

  constructor(
    readonly queue: DeviceQueue,
    /** What errors call it. */
    readonly op: string,
    readonly inputs: readonly Value[],
    public outputs: readonly Value[],
    readonly write: (writer: RequestWriter, item: QueueItem) => void,
  ) {
    for (const output of outputs) output.outcome = this.outcome;
  }
}

export function failureOf({ inputs, dependsOn }: QueueItem): Failure | undefined {
  return knownFailure(inputs) ?? knownFailure(dependsOn);
}

/** Gives the outputs the names by which the server knows them. */
export function nameOutputs({ id, outputs }: Pick<QueueItem, 'id' | 'outputs'>): void {
  const origin = { id, held: outputs.length, isRetired: false };
  for (let i = 0; i < outputs.length; i++) {
    outputs[i].origin = origin;
    outputs[i].index = i;
  }
}
