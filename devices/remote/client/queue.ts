// One device's steps, sent in order and in batches. One call is under way at a time: the next fills meanwhile, and no
// more than one of the server's few threads is ever held.
import { setTimeout as sleep } from 'node:timers/promises';
import { clock, Queue, statusOf, type StatusError } from '../../../sdk/index.js';
import { Figure, type Failure } from '../messages.js';
import { codecOf, type QueueResponse } from '../schema.js';
import { Interrupted, Overdue } from '../transport.js';
import { meet } from './collective.js';
import { MAX_TRIES, RETRY_MS } from './interruptions.js';
import { encodePlace, FETCH, RequestWriter } from './request.js';
import type { Step, Value } from './steps.js';
import { countMade, retire, sweep } from './strays.js';
import { checkAll, diagnose, isSuspicious, newFailure, type Task } from './task.js';

/** A batch's deadline is that of one call, and what it frees is freed only after it. */
const BATCH = { steps: 1024, weight: 64 << 20 };

export class DeviceQueue {
  /** For handles. */
  readonly place: Uint8Array;
  /** The tensors that the server holds and that are still wanted. */
  readonly values = new Set<Value>();
  /** The functions that the server should have, by name. */
  readonly functions = new Map<string, object>();
  /** The steps of the call that is under way. */
  batch: readonly Step[] = [];
  /** Settles when that call, and the sorting out of its failure, has ended. */
  work: Promise<void> | undefined;
  readonly #steps = new Queue<Step>();
  /** Steps that come before those, last first. */
  readonly #again: Step[] = [];
  #garbage: Value[] = [];
  #isDue = false;

  constructor(
    readonly task: Task,
    readonly position: number,
    readonly name: string,
    readonly figures: Float64Array,
  ) {
    this.place = encodePlace(name);
  }

  get next(): Step | undefined {
    return this.#again.at(-1) ?? this.#steps.first;
  }

  get firstOp(): string | undefined {
    return [...this.batch, this.next].find((step) => step && !step.isOptional)?.op;
  }

  add(step: Step): void {
    for (const input of step.inputs) input.refs++;
    for (const output of step.outputs) output.refs++;
    this.figures[Figure.queuedOps]++;
    this.figures[Figure.queuedBytes] += step.bytes;
    if (this.task.loss) return this.end(step, this.task.loss);
    this.#steps.push(step);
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

  shift(): Step {
    return this.#again.pop() ?? this.#steps.shift()!;
  }

  /** Puts steps that the server has not carried out back at the head. */
  putBack(steps: readonly Step[]): void {
    this.#again.push(...steps.toReversed());
  }

  /** Fails all that it has. */
  lose(failure: Failure): void {
    for (const value of this.values) Object.assign(value, { isThere: false, failure });
    this.values.clear();
    this.forgetContext();
    const { batch } = this;
    this.batch = [];
    for (const step of batch) this.end(step, failure);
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

  /** One call with these steps, and with the releases so far. Gives each step's reply. */
  async send(
    steps: readonly Step[],
    timeoutMs = this.task.timeoutMs,
    signal?: AbortSignal,
  ): Promise<readonly Uint8Array[]> {
    const { figures, task } = this;
    const { ids, context } = task.shared;
    const writer = new RequestWriter(context);
    // They come first, so they take effect even if a step fails.
    const garbage = this.#garbage.splice(0);
    for (const value of garbage) writer.release(value);
    for (const step of steps) {
      step.id = step.kind === 'fetch' ? FETCH : ids.take();
      figures[Figure.peakOpId] = Math.max(figures[Figure.peakOpId], step.id);
      nameOutputs(step);
      step.write(writer, step);
    }
    const start = clock();
    let replies;
    try {
      replies = await this.call(writer, timeoutMs, signal);
    } catch (error) {
      if (isSuspicious(error as StatusError)) {
        retire(steps.flatMap(({ inputs, outputs }) => [...inputs, ...outputs]));
        sweep(this, garbage, []);
      }
      throw error;
    } finally {
      if (!task.loss) figures[Figure.tensors] -= garbage.length;
    }
    for (const { origin } of garbage) if (--origin!.held === 0 && !origin!.isRetired) ids.recycle(origin!.id);
    if (steps[0]?.isTimed) task.shared.notify(['span', this.position, steps[0].op, start, clock()]);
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

  /** The server has carried out `step`. */
  commit(step: Step, reply?: Uint8Array): void {
    let failure: Failure | undefined;
    try {
      step.onReply?.(codecOf<QueueResponse>('QueueResponse').decode(reply!));
    } catch (error) {
      failure = newFailure({ ...statusOf(error), device: this.position });
    }
    const { outputs } = step;
    if (outputs.length === 0 && step.id !== FETCH) this.task.shared.ids.recycle(step.id);
    for (const output of outputs) {
      output.isThere = true;
      this.values.add(output);
    }
    this.figures[Figure.tensors] += outputs.length;
    this.figures[Figure.totalOps]++;
    if (step.kind === 'pull') this.figures[Figure.totalPeerCopies]++;
    if (step.kind === 'collective') this.figures[Figure.totalCollectives]++;
    this.end(step, failure);
  }

  /** The failure of `step` with the server's `error`, of which the dispatching thread is told. */
  blame(step: Step, { code, message }: Pick<Failure, 'code' | 'message'>): Failure {
    // A function's nodes are named after their ops.
    const inner = step.op === 'Call' ? /\{\{node ([A-Z]\w*?)_\d+\}\}/.exec(message)?.[1] : undefined;
    const text = message.replace(/\{\{function_node [^}]*\}\} ?|\s*\[\[.*\]\]|\s*Additional GRPC error[^]*/g, '');
    const failure = newFailure({
      code,
      message: step.explain?.(text) ?? text,
      device: this.position,
      op: inner ?? step.op,
    });
    if (!step.isOptional) this.task.shared.notify(['failed', failure]);
    return failure;
  }

  end(step: Step, failure: Failure | undefined): void {
    // The first op to meet a lost tensor makes the loss a failure that `ctx.sync` reports.
    if (failure && failure.op === undefined && !step.isOptional) {
      Object.assign(failure, newFailure({ ...failure, op: step.op }));
      this.task.shared.notify(['failed', failure]);
    }
    if (failure) for (const output of step.outputs) output.failure = failure;
    step.onEnd?.(failure);
    for (const input of step.inputs) input.release();
    for (const output of step.outputs) output.release();
    this.figures[Figure.queuedOps]--;
    this.figures[Figure.queuedBytes] -= step.bytes;
  }

  /** Whether `step` could go now. Until then it holds up those behind it. */
  isReady({ inputs }: Step): boolean {
    for (const input of inputs) if (input.queue !== this && !input.isThere) return false;
    return true;
  }

  #start(): void {
    if (this.work || this.task.loss || this.task.shared.isPaused) return;
    const batch = this.#take();
    if (batch.length === 0 && this.next?.meeting && meet(this.next)) return;
    if (batch.length === 0 && this.#garbage.length === 0) return;
    this.batch = batch;
    this.occupy(this.#run(batch));
  }

  #take(): Step[] {
    const batch: Step[] = [];
    let weight = 0;
    for (let step; (step = this.next) && batch.length < BATCH.steps;) {
      const failure = failureOf(step);
      // What is in the batch ends first, for those who wait for all that came before.
      if (failure && batch.length === 0) {
        this.end(this.shift(), failure);
        this.task.shared.wake();
        continue;
      }
      const last = batch.at(-1);
      weight += step.weight;
      if (failure || step.meeting || !this.isReady(step) || (last && (weight > BATCH.weight || !canFollow(step, last))))
        break;
      batch.push(this.shift());
    }
    return batch;
  }

  async #run(batch: readonly Step[]): Promise<void> {
    const { task } = this;
    const peers = new Set(batch.flatMap(({ kind, inputs }) => (kind === 'pull' ? inputs[0].queue.task : [])));
    const giveUp = peers.size > 0 ? new AbortController() : undefined;
    const abort = (): void => giveUp!.abort();
    for (const peer of peers) peer.watchers.add(abort);
    try {
      const replies = await this.send(batch, task.timeoutMs, giveUp?.signal);
      if (this.batch === batch) batch.forEach((step, i) => this.commit(step, replies[i]));
    } catch (thrown) {
      const error = thrown as StatusError;
      if (error instanceof Overdue && !giveUp) task.lose(diagnose(task.spec, error, task.timeoutMs));
      else if (isSuspicious(error) || giveUp) await checkAll([task, ...peers], error);
      if (this.batch === batch) await (giveUp ? this.#sortOutPulls(batch, error) : this.#sortOut(batch, error));
    } finally {
      for (const peer of peers) peer.watchers.delete(abort);
    }
  }

  async #sortOutPulls(batch: readonly Step[], error: StatusError): Promise<void> {
    const isDoomed = batch.some(failureOf);
    if (!isDoomed && !(error instanceof Overdue)) return this.#sortOut(batch, error);
    sweep(this, [], outputsOf(batch));
    if (isDoomed) return this.putBack(batch);
    const message = `the copy from ${batch[0].inputs[0].queue.name} took over ${this.task.timeoutMs} ms. Raise timeoutMs.`;
    this.#fail(batch, { code: error.code, message });
  }

  /**
   * A server stops at the step that fails, and does not say which that was. Those before it have left their outputs.
   * The few that are then in doubt go again, one by one. After an interruption, all that have left none go again.
   */
  async #sortOut(batch: readonly Step[], error: StatusError): Promise<void> {
    const { task } = this;
    const isInterrupted = error instanceof Interrupted;
    const isKnown = batch.length === 1 && (!isInterrupted || batch[0].hasEffects);
    const makers = isKnown ? [] : batch.filter(({ outputs }) => outputs.length > 0);
    const firsts = makers.map(({ outputs }) => outputs[0]);
    const made = await countMade(this, firsts).catch((thrown: StatusError) => {
      if (this.batch === batch) task.lose(diagnose(task.spec, thrown, task.timeoutMs));
      return 0;
    });
    if (this.batch !== batch) return;
    const done = new Set(makers.slice(0, made));
    const undone = batch.filter((step) => !done.has(step));
    for (const step of done) this.commit(step);
    if (undone.length === 0) return;
    if (isSuspicious(error)) sweep(this, [], outputsOf(undone));
    else for (const { id } of undone) if (id !== FETCH) task.shared.ids.recycle(id);
    if (isInterrupted) return this.#tryAgain(undone, error);
    if (batch.length === 1) return this.#fail(batch, error);
    for (const step of undone) {
      step.isAlone = true;
      if (step === makers[made]) break;
    }
    this.putBack(undone);
  }

  async #tryAgain(steps: readonly Step[], { code, message }: Interrupted): Promise<void> {
    const [first] = steps;
    const detail = message.split('\n')[0].replace(/\.? *$/, '');
    const fail = (text: string): void => this.#fail(steps, { code, message: `${text} The task is still there.` });
    if (first.hasEffects) return fail(`the call was interrupted (${detail}), so the op may or may not have run.`);
    if (++first.interruptions === MAX_TRIES)
      return fail(`the call was interrupted ${MAX_TRIES} times (${detail}). Check the network, and compute it again.`);
    this.batch = [];
    this.putBack(steps);
    if (first.interruptions > 1) await sleep(RETRY_MS * 2 ** (first.interruptions - 2));
  }

  #fail(steps: readonly Step[], error: Pick<Failure, 'code' | 'message'>): void {
    const failure = this.blame(steps.find((step) => !step.isOptional) ?? steps[0], error);
    for (const step of steps) this.end(step, failure);
  }
}

const outputsOf = (steps: readonly Step[]): Value[] => steps.flatMap(({ outputs }) => outputs);

export function nameOutputs({ id, outputs }: Pick<Step, 'id' | 'outputs'>): void {
  const origin = { id, held: outputs.length, isRetired: false };
  for (let i = 0; i < outputs.length; i++) {
    outputs[i].origin = origin;
    outputs[i].index = i;
  }
}

export function failureOf({ doom, inputs }: Step): Failure | undefined {
  for (const { failure } of inputs) if (failure) return failure;
  return doom;
}

function canFollow(step: Step, last: Step): boolean {
  if (step.isAlone || last.isAlone || step.isTimed || last.isTimed) return false;
  return step.kind === last.kind || (step.kind === 'fetch' && last.kind === 'op');
}
