// The dispatching thread's side of one CPU device: its memory, its queue, and what runs where.
import {
  bytesOf,
  runReference,
  sizeOf,
  StatusError,
  type DeviceHost,
  type DeviceInput,
  type DeviceOp,
  type Eventually,
  type HostTensor,
  type OpRecord,
  type TensorData,
  type TensorSpec,
} from '../../sdk/index.js';
import { Channel, threadModule, type Reply } from '../worker/index.js';
import { packCall, SHARED_RECORDS, type Command } from './commands.js';
import { Heap, type Block } from './heap.js';
import type { KernelCall } from './kernel.js';
import { Machine, PAGE_BYTES, SCRATCH_BYTES } from './machine.js';
import { returnMemory, takeMemory } from './memory-pool.js';
import { kernelFor } from './select.js';
import { createBoard, MIN_SPLIT_NS } from './team.js';
import type { ThreadData } from './thread.js';

/** Queueing an op and waking for its result costs about this much, so a shorter one runs on the calling thread. */
const MAX_INLINE_NS = 60_000;
const MAX_INLINE_COPY_BYTES = 1 << 20;

/** A CPU device's payload. */
export class CpuBuffer {
  /** The command that writes it. */
  ticket = 0;
  /** The poison, known once that command is done. */
  error: StatusError | undefined = undefined;
  /** The SDK's hold, and one for each copy that another device has queued. */
  holds = 1;

  /** Strings stay in JavaScript; all else has a block. */
  constructor(
    readonly engine: Engine,
    readonly block: Block | undefined,
    readonly strings?: string[],
  ) {}
}

export class Engine {
  readonly #machine: Machine;
  readonly #heap: Heap;
  readonly #board = createBoard();
  /** Devices that this one's thread can copy from, and whether it can also wait for them. */
  readonly #peers = new Map<Engine, { id: number; channel: Channel | undefined }>();
  /** Devices that have queued copies from this one. */
  readonly #readers = new Set<Engine>();
  #channel: Channel | undefined;
  #hasHelpers = false;

  constructor(
    readonly host: DeviceHost,
    readonly threads: number,
    memoryLimit: number,
  ) {
    const start = scratchOf(threads + 1);
    const memory = takeMemory(start + PAGE_BYTES);
    this.#machine = new Machine(memory, scratchOf(threads));
    this.#heap = new Heap(memory, start, memoryLimit);
  }

  get load(): number {
    return this.#channel?.load ?? 0;
  }

  get figures(): Record<string, number> {
    return { usedBytes: this.#heap.usedBytes, reservedBytes: this.#heap.top - this.#heap.start };
  }

  execute(op: DeviceOp<CpuBuffer>): Eventually<CpuBuffer[]> {
    const record = SHARED_RECORDS.get(op.name);
    if (!record || hasStrings(op.inputs) || hasStrings(op.outputs))
      return this.#runInJavaScript(record ?? this.host.record(op.name)!, op);
    const idle = this.#isIdle();
    for (let i = 0; i < op.inputs.length; i++) if (op.inputs[i].payload?.error) throw op.inputs[i].payload.error!;
    const kernel = kernelFor(record, op);
    const cost = kernel.cost(op);
    const workspaceBytes = kernel.workspace?.(op) ?? 0;
    const outputs: CpuBuffer[] = [];
    let workspace: CpuBuffer | undefined;
    try {
      for (let i = 0; i < op.outputs.length; i++) outputs.push(this.#allocate(bytesOf(op.outputs[i]), false));
      if (workspaceBytes > 0) workspace = this.#allocate(workspaceBytes, false);
      const call = locate(record, op, outputs, workspace);
      if (idle && cost <= MAX_INLINE_NS) {
        for (const step of kernel.plan(call, this.#machine)) step.run(0, step.units);
      } else {
        const inputs = op.inputs.flatMap(({ payload }) => payload ?? []);
        this.#queue(packCall(call, this.#heap.top), op.name, inputs, workspace ? [...outputs, workspace] : outputs);
        if (cost >= MIN_SPLIT_NS) this.#startHelpers();
      }
      return outputs;
    } catch (error) {
      for (const output of outputs) this.release(output);
      throw error;
    } finally {
      if (workspace) this.release(workspace);
    }
  }

  copyIn({ dtype, shape, data }: HostTensor): Eventually<CpuBuffer> {
    try {
      return this.#write({ dtype, shape }, data);
    } catch (error) {
      if (this.#isIdle()) throw error;
      // Blocks that queued commands still use may make room.
      const kept = data.slice();
      return this.#channel!.whenDone(this.#channel!.sent, () => this.#write({ dtype, shape }, kept));
    }
  }

  /** A view, not a copy. */
  copyOut(buffer: CpuBuffer, spec: TensorSpec): Eventually<TensorData> {
    return this.#when(buffer.ticket, () => this.#read(buffer, spec));
  }

  /** Copies from another CPU device. A pending or large tensor goes from thread to thread. */
  copyFrom(input: DeviceInput<CpuBuffer>): Eventually<CpuBuffer> {
    const { dtype, shape, payload: source } = input;
    const peer = source.engine;
    const bytes = bytesOf(input);
    peer.#channel?.collect();
    if (source.error) throw source.error;
    if (!source.block || (source.ticket <= peer.#done && bytes <= MAX_INLINE_COPY_BYTES)) {
      return this.copyIn({ dtype, shape, data: peer.#read(source, input) });
    }
    const peerId = this.#introduce(peer);
    const copy = this.#allocate(bytes, false);
    source.holds++;
    peer.#readers.add(this);
    const ticket = Math.max(source.ticket, peer.#done);
    this.#queue(['copy', peerId, ticket, source.block.address, copy.block!.address, bytes], 'Copy', [source], [copy]);
    return copy;
  }

  ready(buffer: CpuBuffer): Eventually<void> {
    return this.#when(buffer.ticket, () => {
      if (buffer.error) throw buffer.error;
    });
  }

  sync(): Eventually<void> {
    return this.#when(this.#channel?.sent ?? 0, () => undefined);
  }

  release(buffer: CpuBuffer): void {
    if (--buffer.holds === 0 && buffer.block) this.#heap.free(buffer.block);
  }

  async close(): Promise<void> {
    await this.#channel?.close();
    // A copy that another device has queued still reads this memory.
    const isRead = [...this.#readers].some((reader) => !reader.#isIdle());
    if (!isRead) returnMemory(this.#machine.memory);
  }

  get #done(): number {
    return this.#channel?.done ?? 0;
  }

  #isIdle(): boolean {
    const channel = this.#channel;
    if (!channel) return true;
    channel.collect();
    return channel.done === channel.sent;
  }

  #when<T>(ticket: number, result: () => T): Eventually<T> {
    return this.#channel ? this.#channel.whenDone(ticket, result) : result();
  }

  #allocate(bytes: number, forNow: boolean): CpuBuffer {
    // Their finished copies let go of blocks here.
    if (this.#readers.size > 0) for (const reader of this.#readers) if (reader.#isIdle()) this.#readers.delete(reader);
    return new CpuBuffer(this, this.#heap.allocate(bytes, this.#done, forNow));
  }

  #read({ block, strings, error }: CpuBuffer, { dtype, shape }: TensorSpec): TensorData {
    if (error) throw error;
    return strings ?? this.#machine.view(dtype, block!.address, sizeOf(shape));
  }

  #write(spec: TensorSpec, data: TensorData): CpuBuffer {
    if (Array.isArray(data)) return new CpuBuffer(this, undefined, data.slice());
    this.#channel?.collect();
    const buffer = this.#allocate(bytesOf(spec), true);
    (this.#read(buffer, spec) as Float32Array).set(data as Float32Array);
    return buffer;
  }

  /** Strings and closures cannot be shared with other threads, so such an op runs here once its inputs are ready. */
  #runInJavaScript(record: OpRecord, op: DeviceOp<CpuBuffer>): Eventually<CpuBuffer[]> {
    const ticket = op.inputs.reduce((last, { payload }) => Math.max(last, payload?.ticket ?? 0), 0);
    return this.#when(ticket, () => {
      const results = runReference(
        record,
        op,
        op.inputs.map((input) => input.value ?? this.#read(input.payload, input)),
      );
      const outputs: CpuBuffer[] = [];
      try {
        results.forEach((data, i) => outputs.push(this.#write(op.outputs[i], data)));
        return outputs;
      } catch (error) {
        for (const output of outputs) this.release(output);
        throw error;
      }
    });
  }

  #queue(command: Command, op: string, inputs: readonly CpuBuffer[], outputs: readonly CpuBuffer[]): void {
    // The thread computes on whatever a failed command left behind. Poison is spread here, in the same order.
    const onDone = (reply: Reply | undefined): void => {
      let error: StatusError | undefined;
      for (const input of inputs) {
        const { engine } = input;
        if (engine !== this) {
          engine.#channel?.collect();
          engine.release(input);
        }
        error ??= input.error;
      }
      if (reply?.error)
        error ??= this.host.fail(op, this.#channel!.failure ?? new StatusError(reply.error.code, reply.error.message));
      if (error) for (const output of outputs) output.error = error;
    };
    const ticket = this.#open().send(command, { onDone });
    for (const output of outputs) output.ticket = output.block!.lastUse = ticket;
    for (const input of inputs) if (input.engine === this) input.block!.lastUse = ticket;
  }

  #introduce(peer: Engine): number {
    const known = this.#peers.get(peer);
    if (known && known.channel === peer.#channel) return known.id;
    const id = known?.id ?? this.#peers.size;
    const command: Command = ['peer', id, peer.#machine.memory, peer.#channel?.signals];
    this.#open().send(command, { transfer: [] });
    this.#peers.set(peer, { id, channel: peer.#channel });
    return id;
  }

  #open(): Channel {
    return (this.#channel ??= new Channel(this.host, {
      module: threadModule('#cpu-thread'),
      name: 'lead',
      data: this.#dataFor(0),
    }));
  }

  #startHelpers(): void {
    if (this.#hasHelpers) return;
    this.#hasHelpers = true;
    for (let index = 1; index < this.threads; index++)
      this.#open().addThread(threadModule('#cpu-thread'), 'help', this.#dataFor(index));
  }

  #dataFor(index: number): ThreadData {
    return { memory: this.#machine.memory, scratch: scratchOf(index), board: this.#board, threads: this.threads };
  }
}

/** The device's threads come first, then the dispatching one. The first page is left unused. */
function scratchOf(thread: number): number {
  return PAGE_BYTES + thread * SCRATCH_BYTES;
}

function hasStrings(specs: readonly TensorSpec[]): boolean {
  for (let i = 0; i < specs.length; i++) if (specs[i].dtype === 'string') return true;
  return false;
}

function locate(
  record: OpRecord,
  op: DeviceOp<CpuBuffer>,
  buffers: readonly CpuBuffer[],
  workspace: CpuBuffer | undefined,
): KernelCall {
  const inputs = new Array<KernelCall['inputs'][number]>(op.inputs.length);
  for (let i = 0; i < inputs.length; i++) {
    const { dtype, shape, payload, value } = op.inputs[i];
    inputs[i] = { dtype, shape, address: value ? 0 : payload.block!.address, value };
  }
  const outputs = new Array<KernelCall['inputs'][number]>(buffers.length);
  for (let i = 0; i < outputs.length; i++) {
    outputs[i] = {
      dtype: op.outputs[i].dtype,
      shape: op.outputs[i].shape,
      address: buffers[i].block!.address,
      value: undefined,
    };
  }
  return { name: op.name, record, attrs: op.attrs, inputs, outputs, workspace: workspace?.block!.address ?? 0 };
}
