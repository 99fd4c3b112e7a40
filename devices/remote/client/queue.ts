// One device's items, sent in order and in batches. One call is under way at a time: the next fills meanwhile, and no
// more than one of the server's few threads is ever held.
import { setTimeout as sleep } from 'node:timers/promises';
import { clock, Queue, statusOf, type StatusError } from '../../../sdk/index.js';
import { Figure, type Failure } from '../messages.js';
import { codecOf, type QueueResponse } from '../schema.js';
import { Interrupted, Overdue } from '../transport.js';
import { bytesOfAll, Evictor } from './eviction.js';
import { MAX_TRIES, RETRY_MS } from './interruptions.js';
import { encodePlace, FETCH, RequestWriter } from './request.js';
import { failedWith, failureOf, nameOutputs, type QueueItem, type Value } from './queue-item.js';
import { countMade, retire, freeOrphans } from './orphans.js';
import { checkAll, diagnose, mayMeanLoss, newFailure, type Task } from './task.js';

/** A batch's deadline is that of one call, and what it frees is freed only after it. */
const BATCH = { items: 1024, weight: 64 << 20 };

export class DeviceQueue {
  /** The device's name, encoded for tensor handles. */
  readonly place: Uint8Array;
  /** The tensors that the server holds and that are still wanted. */
  readonly values = new Set<Value>();
  /** The functions that the server should have, by name. */
  readonly functions = new Map<string, object>();
  readonly evictor: Evictor = new Evictor(this);
  /** The items of the call that is under way. */
  batch: readonly QueueItem[] = [];
  /** Settles when that call, and the handling of its failure, has ended. */
  work: Promise<void> | undefined;
  readonly #items = new Queue<QueueItem>();
  /** Items that have been put back ahead of those, in reverse order. */
  readonly #front: QueueItem[] = [];
  #garbage: Value[] = [];
  #isDue = false;
  /** During `addFirst`, the items that it has added. */
  #urgent: QueueItem[] | undefined;

  constructor(
    readonly task: Task,
    readonly position: number,
    readonly name: string,
    readonly figures: Float64Array,
  ) {
    this.place = encodePlace(name);
  }

  get next(): QueueItem | undefined {
    return this.#front.at(-1) ?? this.#items.first;
  }

  get firstOp(): string | undefined {
    return [...this.batch, this.next].find((item) => item && !item.isOptional)?.op;
  }

  add(item: QueueItem): void {
    for (const input of item.inputs) input.refs++;
    for (const output of item.outputs) output.refs++;
    this.figures[Figure.queuedOps]++;
    this.figures[Figure.queuedBytes] += item.bytes;
    if (this.task.loss) return this.end(item, this.task.loss);
    (this.#urgent ?? this.#items).push(item);
    this.wake();
  }

  /** Frees a tensor on the server, with the next call. */
  discard(value: Value): void {
    this.values.delete(value);
    this.#garbage.push(value);
    this.wake();
  }

  wake(): void {
    if (this.#isDue || this.work) return;
    this.#isDue = true;
    // Commands that have arrived together go in one batch.
    setImmediate(() => {
      this.#isDue = false;
      this.#start();
    });
  }

  shift(): QueueItem {
    return this.#front.pop() ?? this.#items.shift()!;
  }

  /** Puts items that the server has not carried out back at the head. */
  putBack(items: readonly QueueItem[]): void {
    for (const item of items.toReversed()) this.#front.push(item);
  }

  /** Calls `work`, and puts the items that it adds at the head, as optional ones. */
  addFirst<T>(work: () => T): T {
    const items: QueueItem[] = (this.#urgent = []);
    const result = work();
    this.#urgent = undefined;
    for (const item of items) item.isOptional = true;
    this.putBack(items);
    return result;
  }

  /** The device had no room for `item`. Says whether it will have more when that is sent again. */
  noteFull(item: QueueItem): boolean {
    this.evictor.lowerLimit([...this.values, ...this.#garbage, ...item.outputs]);
    return this.evictor.canEvict || this.#garbage.length > 0;
  }

  /** Fails all its tensors and items. */
  lose(failure: Failure): void {
    const outcome = failedWith(failure);
    for (const value of this.values) Object.assign(value, { isThere: false, outcome });
    this.values.clear();
    this.forgetContext();
    const { batch } = this;
    this.batch = [];
    for (const item of batch) this.end(item, failure);
    while (this.next) this.end(this.shift(), failure);
  }

  /** The server's context is gone, and with it whatever was still to be freed. */
  forgetContext(): void {
    this.#garbage = [];
    this.figures[Figure.tensors] = this.values.size;
  }

  /** Holds the queue until `work` has ended. */
  occupy(work: Promise<void>): void {
    this.work = work.then(() => {
      this.work = undefined;
      this.batch = [];
      this.#start();
      this.task.shared.wake();
    });
  }

  /** One call with these items, and with the releases so far. Gives each item's reply. */
  async send(
    items: readonly QueueItem[],
    timeoutMs = this.task.timeoutMs,
    signal?: AbortSignal,
  ): Promise<readonly Uint8Array[]> {
    const { figures, task } = this;
    const { ids, context } = task.shared;
    const writer = new RequestWriter(context);
    // They come first, so they take effect even if an item fails.
    const garbage = this.#garbage.splice(0);
    for (const value of garbage) writer.release(value);
    for (const item of items) {
      item.id = item.kind === 'fetch' ? FETCH : ids.take();
      figures[Figure.peakOpId] = Math.max(figures[Figure.peakOpId], item.id);
      nameOutputs(item);
      item.write(writer, item);
    }
    const start = clock();
    let replies;
    try {
      replies = await this.call(writer, timeoutMs, signal);
    } catch (error) {
      if (mayMeanLoss(error as StatusError)) {
        retire(items.flatMap(({ inputs, outputs }) => [...inputs, ...outputs]));
        freeOrphans(this, garbage, []);
      }
      throw error;
    } finally {
      if (!task.loss) figures[Figure.tensors] -= garbage.length;
    }
    for (const { origin } of garbage) if (--origin!.held === 0 && !origin!.isRetired) ids.recycle(origin!.id);
    if (items[0]?.isTimed) task.shared.notify(['span', this.position, items[0].op, start, clock()]);
    return replies.slice(garbage.length);
  }

  async call(writer: RequestWriter, timeoutMs: number, signal?: AbortSignal): Promise<readonly Uint8Array[]> {
    const { figures } = this;
    const request = writer.finish();
    figures[Figure.totalCalls]++;
    figures[Figure.totalBytesSent] += request.length;
    const replies = (await this.task.transport.call('Enqueue', request, timeoutMs, signal)).queue_response;
    const received = replies.reduce((sum, { length }) => sum + length, 0);
    figures[Figure.totalBytesReceived] += received;
    figures[Figure.peakMessageBytes] = Math.max(figures[Figure.peakMessageBytes], request.length, received);
    return replies;
  }

  /** The server has carried out `item`. */
  commit(item: QueueItem, reply?: Uint8Array): void {
    let failure: Failure | undefined;
    try {
      item.onReply?.(codecOf<QueueResponse>('QueueResponse').decode(reply!));
    } catch (error) {
      failure = newFailure({ ...statusOf(error), device: this.position });
    }
    const { outputs } = item;
    if (outputs.length === 0 && item.id !== FETCH) this.task.shared.ids.recycle(item.id);
    for (const output of outputs) {
      output.isThere = true;
      this.values.add(output);
    }
    this.figures[Figure.tensors] += outputs.length;
    this.figures[Figure.totalOps]++;
    if (item.kind === 'pull') this.figures[Figure.totalPeerCopies]++;
    if (item.kind === 'collective') this.figures[Figure.totalCollectives]++;
    this.end(item, failure);
  }

  /** Makes the server's `error` a failure of `item`, and reports it to the dispatching thread. */
  report(item: QueueItem, { code, message }: Pick<Failure, 'code' | 'message'>): Failure {
    // A function's nodes are named after their ops.
    const inner = item.op === 'Call' ? /\{\{node ([A-Z]\w*?)_\d+\}\}/.exec(message)?.[1] : undefined;
    const text = message.replace(/\{\{function_node [^}]*\}\} ?|\s*\[\[.*\]\]|\s*Additional GRPC error[^]*/g, '');
    const failure = newFailure({
      code,
      message: item.explain?.(text) ?? text,
      device: this.position,
      op: inner ?? item.op,
    });
    if (!item.isOptional) this.task.shared.notify(['failed', failure]);
    return failure;
  }

  end(item: QueueItem, failure: Failure | undefined): void {
    // The first op to meet a lost tensor makes the loss a failure that `ctx.sync` reports.
    if (failure && failure.op === undefined && !item.isOptional) {
      Object.assign(failure, newFailure({ ...failure, op: item.op }));
      this.task.shared.notify(['failed', failure]);
    }
    if (failure) item.outcome.fail(item.op, failure);
    else item.outcome.succeed();
    for (const input of item.inputs) input.release();
    for (const output of item.outputs) output.release();
    this.figures[Figure.queuedOps]--;
    this.figures[Figure.queuedBytes] -= item.bytes;
  }

  /** Whether `item` could go now. Until then it holds up those behind it. */
  isReady(item: QueueItem): boolean {
    for (const input of item.inputs) if (input.queue !== this && !input.isThere) return false;
    return item !== this.evictor.waiting;
  }

  #start(): void {
    if (this.work || this.task.loss || this.task.shared.isPaused) return;
    const batch = this.#take();
    if (batch.length === 0 && this.next?.start?.(this.next)) return;
    if (batch.length === 0 && this.#garbage.length === 0) return;
    this.batch = batch;
    this.occupy(this.#run(batch));
  }

  #take(): QueueItem[] {
    const batch: QueueItem[] = [];
    let weight = 0;
    let room = this.evictor.room;
    for (let item; (item = this.next) && batch.length < BATCH.items;) {
      const failure = failureOf(item);
      // The batch so far ends first, so that items end in order.
      if (failure && batch.length === 0) {
        this.end(this.shift(), failure);
        this.task.shared.wake();
        continue;
      }
      const last = batch.at(-1);
      weight += item.weight;
      if (failure || item.group || !this.isReady(item)) break;
      if (room < Infinity && item.outputs.length > 0 && (room -= bytesOfAll(item.outputs)) < 0) {
        // The end of a batch may release tensors, and leave others idle.
        if (last) break;
        if (this.evictor.makeRoomFor(item)) return this.#take();
      }
      if (last && (weight > BATCH.weight || !canFollow(item, last))) break;
      batch.push(this.shift());
    }
    return batch;
  }

  async #run(batch: readonly QueueItem[]): Promise<void> {
    const { task } = this;
    const peers = new Set(batch.flatMap(({ kind, inputs }) => (kind === 'pull' ? inputs[0].queue.task : [])));
    const giveUp = peers.size > 0 ? new AbortController() : undefined;
    const abort = (): void => giveUp!.abort();
    for (const peer of peers) peer.lossListeners.add(abort);
    try {
      const replies = await this.send(batch, task.timeoutMs, giveUp?.signal);
      if (this.batch === batch) batch.forEach((item, i) => this.commit(item, replies[i]));
    } catch (thrown) {
      const error = thrown as StatusError;
      if (error instanceof Overdue && !giveUp) task.lose(diagnose(task.spec, error, task.timeoutMs));
      else if (mayMeanLoss(error) || giveUp) await checkAll([task, ...peers], error);
      if (this.batch === batch)
        await (giveUp ? this.#handleFailedPulls(batch, error) : this.#handleFailedCall(batch, error));
    } finally {
      for (const peer of peers) peer.lossListeners.delete(abort);
    }
  }

  async #handleFailedPulls(batch: readonly QueueItem[], error: StatusError): Promise<void> {
    const hasFailedInput = batch.some(failureOf);
    if (!hasFailedInput && !(error instanceof Overdue)) return this.#handleFailedCall(batch, error);
    freeOrphans(this, [], outputsOf(batch));
    if (hasFailedInput) return this.putBack(batch);
    const message = `the copy from ${batch[0].inputs[0].queue.name} took over ${this.task.timeoutMs} ms. Raise timeoutMs.`;
    this.#fail(batch, { code: error.code, message });
  }

  /**
   * A server stops at the item that fails, and does not say which that was. Those before it have left their outputs.
   * The few that may be the failed one are sent again, one by one. After an interruption, all that have left none are.
   */
  async #handleFailedCall(batch: readonly QueueItem[], error: StatusError): Promise<void> {
    const { task } = this;
    const isInterrupted = error instanceof Interrupted;
    const needsNoSearch = batch.length === 1 && (!isInterrupted || batch[0].hasEffects);
    const producers = needsNoSearch ? [] : batch.filter(({ outputs }) => outputs.length > 0);
    const firstOutputs = producers.map(({ outputs }) => outputs[0]);
    const made = await countMade(this, firstOutputs).catch((thrown: StatusError) => {
      if (this.batch === batch) task.lose(diagnose(task.spec, thrown, task.timeoutMs));
      return 0;
    });
    if (this.batch !== batch) return;
    const done = new Set(producers.slice(0, made));
    const undone = batch.filter((item) => !done.has(item));
    for (const item of done) this.commit(item);
    if (undone.length === 0) return;
    if (mayMeanLoss(error)) freeOrphans(this, [], outputsOf(undone));
    else for (const { id } of undone) if (id !== FETCH) task.shared.ids.recycle(id);
    if (isInterrupted) return this.#tryAgain(undone, error);
    const suspect = producers[made] ?? undone[0];
    const mayFit = error.code === 'RESOURCE_EXHAUSTED' && this.noteFull(suspect);
    if (batch.length === 1 && (!mayFit || suspect.hasEffects || suspect.outputs.length === 0)) {
      if (error.code === 'RESOURCE_EXHAUSTED') this.evictor.forgetLimit();
      return this.#fail(batch, error);
    }
    for (const item of undone) {
      item.isAlone = true;
      if (item === producers[made]) break;
    }
    this.putBack(undone);
  }

  async #tryAgain(items: readonly QueueItem[], { code, message }: Interrupted): Promise<void> {
    const [first] = items;
    const detail = message.split('\n')[0].replace(/\.? *$/, '');
    const fail = (text: string): void => this.#fail(items, { code, message: `${text} The task is still there.` });
    if (first.hasEffects) return fail(`the call was interrupted (${detail}), so the op may or may not have run.`);
    if (++first.interruptions === MAX_TRIES)
      return fail(`the call was interrupted ${MAX_TRIES} times (${detail}). Check the network, and compute it again.`);
    this.batch = [];
    this.putBack(items);
    if (first.interruptions > 1) await sleep(RETRY_MS * 2 ** (first.interruptions - 2));
  }

  #fail(items: readonly QueueItem[], error: Pick<Failure, 'code' | 'message'>): void {
    const failure = this.report(items.find((item) => !item.isOptional) ?? items[0], error);
    for (const item of items) this.end(item, failure);
  }
}

const outputsOf = (items: readonly QueueItem[]): Value[] => items.flatMap(({ outputs }) => outputs);

function canFollow(item: QueueItem, last: QueueItem): boolean {
  if (item.isAlone || last.isAlone || item.isTimed || last.isTimed) return false;
  return item.kind === last.kind || (item.kind === 'fetch' && last.kind === 'op');
}
