// The queue of commands from the dispatching thread to a CPU device's threads, which start when first needed.
import { FailureTracker, type Outcome, type Tracked } from '../../kit/index.js';
import { StatusError, type DeviceHost, type Eventually, type ResolvedModule } from '../../sdk/index.js';
import { Channel, threadModule, type Reply } from '../worker/index.js';
import { createWorkQueue, type WorkQueueMemory } from './work-queue.js';
import type { Command, ThreadSpans, Source } from './commands.js';
import type { Block } from './heap.js';
import { scratchOf } from './machine.js';
import type { ThreadData } from './thread.js';
import { machineCodeSettingOf } from './x86/setting.js';

/** Tensors live outside the heap, and what a command allocates is garbage by the next. */
const YOUNG_HEAP_MB = 4;

/** A buffer that commands read or write. */
export interface Operand {
  /** The queue of the device that owns it. */
  readonly queue: CommandQueue;
  readonly block: Block | undefined;
  /** The last command that writes it. */
  ticket: number;
  /** That command's outcome, which has settled once the command is done. */
  outcome: Outcome;
  retain(): void;
  release(): void;
}

/** What a command does, for ordering, poison and errors. */
export interface Effects {
  readonly op: string;
  readonly hook?: string;
  /** The thread reports a span for each op in it. */
  readonly timesItself?: boolean;
  /** They may be other devices'. */
  readonly reads: readonly Operand[];
  readonly writes: readonly Operand[];
  /** The outcomes that its own depends on. Default: those of `reads`. */
  readonly dependsOn?: readonly Tracked[];
}

export class CommandQueue {
  /** Other devices' queues with commands that read this device's memory. */
  readonly #readers = new Set<CommandQueue>();
  readonly #peers = new Map<CommandQueue, { id: number; channel: Channel | undefined }>();
  /** Queues that have this one among their peers. */
  readonly #peerOf = new Set<CommandQueue>();
  readonly #loaded = new Map<ResolvedModule, number>();
  readonly #failures: FailureTracker;
  #workQueue: WorkQueueMemory | undefined;
  #memory: WebAssembly.Memory | undefined;
  #channel: Channel | undefined;
  #hasHelpers = false;
  #ids = 0;
  /** The last command from `submit`, as opposed to `notify`. */
  #lastWork = 0;

  constructor(
    readonly host: DeviceHost,
    memory: WebAssembly.Memory,
    readonly threads: number,
  ) {
    this.#memory = memory;
    this.#failures = new FailureTracker(host);
  }

  get load(): number {
    return this.#channel?.load ?? 0;
  }

  get sent(): number {
    return this.#channel?.sent ?? 0;
  }

  /** The last command known to be done. */
  get done(): number {
    return this.#channel?.done ?? 0;
  }

  /** Whether every command was done at the last `collect`. */
  get isIdle(): boolean {
    return this.done === this.sent;
  }

  /** Whether other devices still had to read this one's memory at the last `collectReaders`. */
  get hasReaders(): boolean {
    return this.#readers.size > 0;
  }

  /** Retires the commands that the threads have finished. */
  collect(): void {
    this.#channel?.collect();
  }

  /** Retires other devices' finished commands, which releases the buffers of this device that they read. */
  collectReaders(): void {
    if (this.#readers.size === 0) return;
    for (const reader of this.#readers) {
      reader.collect();
      if (reader.isIdle) this.#readers.delete(reader);
    }
  }

  /** Calls `result` once command `ticket` is done: at once, if it already is. */
  when<T>(ticket: number, result: () => T): Eventually<T> {
    return this.#channel ? this.#channel.whenDone(ticket, result) : result();
  }

  submit(command: Command, { op, hook, reads, writes, dependsOn = reads, timesItself }: Effects): void {
    // The thread computes on whatever a failed command left behind. The outcome keeps those values from being read.
    const outcome = this.#failures.start(dependsOn);
    const onDone = (reply: Reply | undefined): void => {
      for (const input of reads) if (input.queue !== this) input.release();
      if (reply?.error) {
        const { code, message, op: failedOp = op } = reply.error;
        // If either device is lost, the other device's command that this one waited for may still be pending.
        outcome.abandon(failedOp, this.#channel!.failure ?? new StatusError(code, message), hook);
      } else outcome.succeed();
      for (const [thread, start, end, name, helps] of (reply?.value as ThreadSpans | undefined) ?? []) {
        this.host.recordSpan({ op: name, thread: `thread ${thread}`, start, end, helps });
      }
    };
    const after = reads.flatMap(({ queue, ticket }) =>
      queue !== this && ticket > queue.done ? [[queue.#channel!, ticket] as const] : [],
    );
    const ticket = this.#open().send(command, { op, onDone, after, timesItself });
    this.#lastWork = ticket;
    for (const output of writes) {
      output.ticket = output.block!.lastUse = ticket;
      output.outcome = outcome;
    }
    for (const input of reads) {
      if (input.queue === this) input.block!.lastUse = ticket;
      else {
        input.retain();
        input.queue.#readers.add(this);
      }
    }
  }

  /** Where this device's thread finds `buffer`, from `offset` bytes on, once its owner has done command `ticket`. */
  sourceOf(buffer: Operand, offset = 0, ticket = buffer.ticket): Source {
    const peer = buffer.queue;
    let known = this.#peers.get(peer);
    if (!known || known.channel !== peer.#channel) {
      const channel = this.#open();
      this.#peers.set(peer, (known = { id: known?.id ?? this.nextId(), channel: peer.#channel }));
      peer.#peerOf.add(this);
      channel.send(
        ['peer', known.id, peer === this ? undefined : peer.#memory, peer.#channel?.signals] satisfies Command,
        { transfer: [] },
      );
    }
    // The shared count wraps, so a very old ticket could be mistaken for a future one. Send a recent one instead.
    return [known.id, Math.max(ticket, peer.done), buffer.block!.address + offset];
  }

  /** Sends, by structured clone, a command that touches no tensor. On a lost device it does nothing. */
  notify(command: Command): void {
    if (!this.#channel?.failure) this.#open().send(command, { transfer: [] });
  }

  /** A new id for a program or a peer. */
  nextId(): number {
    return ++this.#ids;
  }

  /** Has the thread import a plugin's code, unless it already has, and returns the id that commands name it by. */
  loadCode(source: ResolvedModule): number {
    if (!this.#loaded.has(source)) {
      this.notify(['load', this.#loaded.size, source]);
      this.#loaded.set(source, this.#loaded.size);
    }
    return this.#loaded.get(source)!;
  }

  /** Deletes the states of plugins' kernels. */
  clearCaches(): Eventually<void> {
    if (this.#loaded.size === 0) return;
    this.submit(['clear'], { op: 'clearCaches', hook: 'delete', reads: [], writes: [] });
    return this.when(this.sent, () => undefined);
  }

  startHelpers(): void {
    if (this.#hasHelpers) return;
    this.#hasHelpers = true;
    for (let index = 1; index < this.threads; index++)
      this.#open().addThread(threadModule('#cpu-thread'), 'help', this.#dataFor(index));
  }

  async close(): Promise<void> {
    const channel = this.#channel;
    channel?.collect();
    if (channel && !channel.failure && this.#loaded.size > 0 && channel.done >= this.#lastWork)
      await channel.finish(['clear'] satisfies Command);
    await channel?.close();
  }

  /** After `close`: lets go of the memory, and has other devices' threads do so once they have finished reading it. */
  disconnect(): void {
    for (const peer of this.#peers.keys()) peer.#peerOf.delete(this);
    for (const other of this.#peerOf) {
      other.notify(['forgetPeer', other.#peers.get(this)!.id]);
      other.#peers.delete(this);
    }
    this.#peers.clear();
    this.#peerOf.clear();
    this.#memory = undefined;
  }

  #open(): Channel {
    return (this.#channel ??= new Channel({
      module: threadModule('#cpu-thread'),
      name: 'lead',
      youngHeapMb: YOUNG_HEAP_MB,
      data: this.#dataFor(0),
    }).attach(this.host));
  }

  #dataFor(index: number): ThreadData {
    return {
      device: this.host.name,
      memory: this.#memory!,
      index,
      scratch: scratchOf(index),
      machineCode: machineCodeSettingOf(this.host),
      workQueue: (this.#workQueue ??= createWorkQueue(this.threads)),
    };
  }
}
