// Tensors on the servers, and the steps of work that make and use them.
import type { DType, Shape } from '../../../sdk/index.js';
import type { Failure } from '../messages.js';
import type { QueueResponse } from '../schema.js';
import type { DeviceQueue } from './queue.js';
import type { RequestWriter } from './request.js';

// Servers cut ids to 32 bits, and number their own ops from 1. An id that is still in use would keep its old value.
const FIRST_OP_ID = 2 ** 30;

export class OpIds {
  readonly #free: number[] = [];
  #next = FIRST_OP_ID;

  take(): number {
    return this.#free.pop() ?? this.#next++;
  }

  /** Only once the server is known to hold nothing under it, and to be at no call that names it. */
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

export class Value {
  /** One for its maker, and one for each step that has yet to end. */
  refs = 1;
  /** Set once the step that makes it has been sent. */
  origin: Origin | undefined = undefined;
  index = 0;
  /** The server has it. */
  isThere = false;
  failure: Failure | undefined = undefined;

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

/** One item of a request. */
export class Step {
  /**
   * A call holds steps of one kind.
   * - `op`: makes tensors, or can be repeated without harm.
   * - `fetch`: as an `op`, but it ends its call, so that the answer waits for nothing later.
   * - `pull`: waits for another device. If its call has to be given up, no ordinary work is in doubt.
   * - `collective`: starts with its `meeting`, or not at all.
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
  meeting: readonly Step[] | undefined = undefined;
  /** Fails it before it is sent. */
  doom: Failure | undefined = undefined;
  /** Rewords the server's error. */
  explain: ((message: string) => string) | undefined = undefined;
  onReply: ((reply: QueueResponse) => void) | undefined = undefined;
  onEnd: ((failure: Failure | undefined) => void) | undefined = undefined;

  constructor(
    readonly queue: DeviceQueue,
    /** What errors call it. */
    readonly op: string,
    readonly inputs: readonly Value[],
    public outputs: readonly Value[],
    readonly write: (writer: RequestWriter, step: Step) => void,
  ) {}
}
