// All-reduce, all-gather and broadcast by TensorFlow's collective ops.
import * as wire from '../../../formats/tensorflow/index.js';
import { awakeClock, setDeadline } from '../../../kit/index.js';
import { bytesOf, StatusError, type Collective, type DType } from '../../../sdk/index.js';
import type { DeviceQueue } from './queue.js';
import { Interrupted } from '../transport.js';
import { MAX_TRIES, retryIfInterrupted } from './interruptions.js';
import { lengths } from './ops.js';
import { encodeHead, encodeInline, FETCH, RequestWriter } from './request.js';
import { failureOf, QueueItem, Value } from './queue-item.js';
import { checkAll } from './task.js';

const MERGE = { sum: 'Add', mean: 'Add', product: 'Mul', min: 'Min', max: 'Max' } as const;
const OPS = { allReduce: 'AllReduce', allGather: 'AllGather', broadcast: 'Broadcast' } as const;
const BATCH = { items: 64, weight: 64 << 20 };
/**
 * A server's own timeout can crash it if it is waiting for the leader's answer just then. So the client ends a late
 * collective itself, and the server's timeout, later by this many probes, is the last resort.
 */
const GRACE_PROBES = 3;
/** A server crashes if it has no room for a ring's temporaries, which are as large as the result. Fragmentation takes more. */
const roomFor = (resultBytes: number): number => 3 * resultBytes + (16 << 10);
const MAX_KEYS = 2 ** 30;

const groupKeys = new Map<string, number>();
const instanceKeys = new Map<string, number>();
/** Collectives that have had their one second try. */
const retried = new WeakSet<readonly QueueItem[]>();
/** By a member that was lost during a collective, its group. */
const abandoned = new WeakMap<DeviceQueue, readonly DeviceQueue[]>();

function keyFor(keys: Map<string, number>, name: string): number {
  if (!keys.has(name)) keys.set(name, 1 + (keys.size % MAX_KEYS));
  return keys.get(name)!;
}

function groupKeyOf(members: readonly DeviceQueue[]): number {
  const positions = members.map(({ position }) => position);
  return keyFor(groupKeys, positions.sort().join());
}

const int = (value: number): Uint8Array => encodeInline({ dtype: 'int32', shape: [], data: Int32Array.of(value) });

const text = (value: string): wire.AttrValue => ({ s: Buffer.from(value) });

/** The op of one member, and the attributes that are that op's own. */
function opOf(collective: Collective, isSender: boolean): [string, wire.AttrMap] {
  if (collective.kind === 'broadcast')
    return isSender
      ? ['CollectiveBcastSendV2', {}]
      : ['CollectiveBcastRecvV2', { Tshape: { type: wire.encodeType('int64') } }];
  const ring = { communication_hint: text('ring'), Nordering_token: { i: 0 } };
  if (collective.kind === 'allGather') return ['CollectiveGatherV2', ring];
  const { reduction } = collective;
  const final_op = text(reduction === 'mean' ? 'Div' : 'Id');
  return ['CollectiveReduceV2', { ...ring, merge_op: text(MERGE[reduction]), final_op }];
}

/** Without a timeout, a member whose peer has died would wait for ever, and nothing else releases it. */
function headOf(device: string, dtype: DType, [op, attrs]: [string, wire.AttrMap], timeoutMs: number): Uint8Array {
  const timeout_seconds = { f: Math.min(timeoutMs, 2 ** 31) / 1000 };
  return encodeHead(op, { ...attrs, T: { type: wire.encodeType(dtype) }, timeout_seconds }, device);
}

/** Queues one item on each member. The pieces have one shape, and each is on another member. */
export function queueCollective(
  members: readonly DeviceQueue[],
  pieces: readonly Value[],
  collective: Collective,
  isTimed: boolean,
): Value[] {
  const [{ dtype, shape, queue: sender }] = pieces;
  const groupKey = groupKeyOf(members);
  const variant = collective.kind === 'allReduce' ? collective.reduction : `${collective.kind} ${sender.position}`;
  // A key that came again with another shape would fail all later collectives, and servers remember each key for good.
  const instance = keyFor(instanceKeys, `${groupKey} ${dtype} ${shape.join()} ${variant}`);
  const keys = [members.length, groupKey, instance].map(int);
  const result = { dtype, shape: collective.kind === 'allGather' ? shape.with(0, shape[0] * members.length) : shape };
  const group = members.map((queue) => {
    const piece = pieces.find((each) => each.queue === queue);
    const op = opOf(collective, piece !== undefined);
    const operands = piece ? [piece, ...keys] : [...keys, lengths(shape)];
    const write = (writer: RequestWriter, item: QueueItem): void => {
      if (item.testsRoom) writeRoomTest(writer, item);
      const timeoutMs = limitOf(group) + GRACE_PROBES * queue.task.probeMs;
      writer.operation(item.id, headOf(queue.name, dtype, op, timeoutMs), operands);
    };
    // Each has all the pieces as inputs, so that none starts unless all can.
    return new QueueItem(queue, OPS[collective.kind], pieces, [new Value(queue, dtype, result.shape)], write);
  });
  // Each depends on the others, since the loss of a member that only receives fails no piece.
  const settings = { kind: 'collective', group: group, dependsOn: group, start: startIfAllReady, isTimed };
  for (const item of group) item.queue.add(Object.assign(item, settings, { weight: bytesOf(result) }));
  return group.map(({ outputs }) => outputs[0]);
}

/** Allocates the room that the item needs, without touching it, and frees it. A full server then refuses, and does not crash. */
function writeRoomTest(writer: RequestWriter, { id, queue, weight, outputs }: QueueItem): void {
  const head = encodeHead('Empty', { dtype: { type: wire.encodeType('float32') }, init: { b: false } }, queue.name);
  const length = Math.ceil(roomFor(weight) / 4);
  writer.operation(id, head, [encodeInline({ dtype: 'int32', shape: [1], data: Int32Array.of(length) })]);
  writer.release(outputs[0]);
}

function limitOf(group: readonly QueueItem[]): number {
  return Math.min(...group.map(({ queue }) => queue.task.timeoutMs));
}

function canStart(group: readonly QueueItem[]): boolean {
  return group.every(
    (item) => item.queue.next === item && !item.queue.work && !failureOf(item) && item.queue.isReady(item),
  );
}

/** Whether any member has started evictions. */
function makeRoom(group: readonly QueueItem[]): boolean {
  return group.map((item) => item.queue.evictor.makeRoomFor(item, roomFor(item.weight))).includes(true);
}

/** Starts the collective of `item`, and the next ones of the same members, if it is first in every member's queue. */
function startIfAllReady(item: QueueItem): boolean {
  const queues = item.group!.map(({ queue }) => queue);
  const isTight = queues.some(({ evictor }) => evictor.room < Infinity);
  if (isTight && canStart(item.group!) && makeRoom(item.group!)) return false;
  const groups: (readonly QueueItem[])[] = [];
  const hasSameMembers = (group: readonly QueueItem[]): boolean =>
    group.length === queues.length && group.every(({ queue }, k) => queue === queues[k]);
  for (let weight = 0, group; (group = item.queue.next?.group) && hasSameMembers(group) && canStart(group);) {
    groups.push(group);
    for (const queue of queues) queue.shift();
    weight += group[0].weight;
    if (weight > BATCH.weight || groups.length === BATCH.items || item.isTimed || isTight) break;
  }
  if (groups.length === 0) return false;
  queues.forEach((queue, k) => {
    queue.batch = groups.map((group) => group[k]);
    // The test asks for more than may be needed, so it is made only where a refusal can be mended.
    const testsRoom = queue.evictor.canEvict;
    for (const member of queue.batch) member.testsRoom = testsRoom && member.op === OPS.allReduce;
  });
  const work = run(queues, groups);
  for (const queue of queues) queue.occupy(work);
  return true;
}

async function run(queues: readonly DeviceQueue[], groups: readonly (readonly QueueItem[])[]): Promise<void> {
  const limit = limitOf(groups[0]);
  const start = awakeClock();
  const calls = queues.map((queue) => queue.send(queue.batch, limit + (GRACE_PROBES + 1) * queue.task.probeMs));
  // The leader matches up the members of a group, even of one that it is not in.
  const [leader] = queues[0].task.shared.tasks;
  let error: StatusError | undefined;
  let giveUp!: () => void;
  let stopTiming!: () => void;
  const late = new Promise((_, reject) => {
    const message = `it did not end within ${limit} ms. If it takes that long, raise timeoutMs.`;
    stopTiming = setDeadline(limit, () => reject(new StatusError('DEADLINE_EXCEEDED', message)));
    giveUp = () => reject(new StatusError('UNAVAILABLE', leader.loss!.message));
  });
  leader.lossListeners.add(giveUp);
  await Promise.race([Promise.all(calls), late]).catch((thrown: StatusError) => (error = thrown));
  stopTiming();
  leader.lossListeners.delete(giveUp);
  if (!error && !queues.some(({ task }) => task.loss)) {
    for (const queue of queues) for (const item of queue.batch) queue.commit(item);
    return;
  }

  // A server repeats an earlier collective's error at once, until its context is replaced. So a quick failure gets a second try.
  const isEarly = awakeClock() - start < limit / 2;
  const tasks = [...new Set([...queues.map(({ task }) => task), leader])];
  if (error) await checkAll(tasks, error);
  await Promise.allSettled([...queues.map((queue) => abort(queue, queues)), ...calls]);
  // What the members have made stays on the servers until their contexts are replaced.
  const loss = tasks.find((task) => task.loss)?.loss;
  for (const queue of queues) if (queue.task.loss) abandoned.set(queue, queues);
  if (!loss) tasks[0].shared.renewLater();
  if (!loss && error?.code === 'RESOURCE_EXHAUSTED' && retryWithRoom(queues)) return;
  const isInterrupted = error instanceof Interrupted;
  if (!loss && (isInterrupted ? ++groups[0][0].interruptions < MAX_TRIES : isEarly && !retried.has(groups[0]))) {
    if (!isInterrupted) for (const group of groups) retried.add(group);
    for (const queue of queues) queue.putBack(queue.batch);
    return;
  }
  const failure = loss ?? queues[0].report(groups[0][0], error!);
  for (const queue of queues) for (const item of queue.batch) queue.end(item, failure);
}

/** The error does not say which member was full, so each will make room. False if none can. */
function retryWithRoom(queues: readonly DeviceQueue[]): boolean {
  const mayFit = queues
    .map((queue) => queue.noteFull(queue.batch[0]) || queue.batch.some(({ testsRoom }) => testsRoom))
    .includes(true);
  for (const queue of queues) {
    if (mayFit) queue.putBack(queue.batch);
    else queue.evictor.forgetLimit();
  }
  return mayFit;
}

/** A task that was only frozen starts its collective when it wakes. Evicted with that under way, it crashes at the timeout. */
export async function abortAbandoned(queue: DeviceQueue): Promise<void> {
  const members = abandoned.get(queue);
  abandoned.delete(queue);
  if (members) await abort(queue, members).catch(() => undefined);
}

/** There is no call that cancels a collective. But one that fails cancels all others on its task, so this sends one of a wrong size. */
async function abort(queue: DeviceQueue, members: readonly DeviceQueue[]): Promise<void> {
  const writer = new RequestWriter(queue.task.shared.context);
  const head = headOf(queue.name, 'int32', opOf({ kind: 'allReduce', reduction: 'sum' }, true), queue.task.probeMs / 2);
  writer.operation(FETCH, head, [0, members.length + 1, groupKeyOf(members), 0].map(int));
  // Its answer is the first failure of a collective there, which may itself tell of a broken connection.
  const send = (): Promise<unknown> =>
    queue.call(writer, queue.task.probeMs).catch((error: StatusError) => {
      if (!/collective/i.test(error.message)) throw error;
    });
  await retryIfInterrupted(queue.task.timeoutMs, send);
}
