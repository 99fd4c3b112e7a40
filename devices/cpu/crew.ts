// A CPU device's threads, as the dispatching thread sees them. They start when they are first needed.
import { StatusError, type DeviceHost, type Eventually, type ResolvedModule } from '../../sdk/index.js';
import { Channel, threadModule, type Reply } from '../worker/threads.js';
import { createBoard, type BoardMemory } from './board.js';
import type { CpuBuffer } from './buffer.js';
import type { Command, ThreadSpans, Source } from './commands.js';
import { PAGE_BYTES, SCRATCH_BYTES } from './machine.js';
import type { ThreadData } from './thread.js';

/** Tensors live outside the heap, and what a command allocates is garbage by the next. */
const YOUNG_HEAP_MB = 4;

/** The device's threads come first, then the dispatching one. The first page is left unused. */
export function scratchOf(thread: number): number {
  return PAGE_BYTES + thread * SCRATCH_BYTES;
}

/** What a command does, for ordering, poison and errors. */
export interface Effects {
  readonly op: string;
  readonly hook?: string;
  /** The thread reports a span for each op in it. */
  readonly timesItself?: boolean;
  /** They may be other devices'. */
  readonly reads: readonly CpuBuffer[];
  readonly writes: readonly CpuBuffer[];
}

export class Crew {
  /** Crews that have queued commands which read this one's memory. */
  readonly #readers = new Set<Crew>();
  readonly #peers = new Map<Crew, { id: number; channel: Channel | undefined }>();
  /** Crews that have this one among their peers. */
  readonly #knownTo = new Set<Crew>();
  readonly #loaded = new Map<ResolvedModule, number>();
  #board: BoardMemory | undefined;
  #memory: WebAssembly.Memory | undefined;
  #channel: Channel | undefined;
  #hasHelpers = false;
  #ids = 0;
  /** The last command that does more than tell the thread something. */
  #lastWork = 0;

  constructor(
    readonly host: DeviceHost,
    memory: WebAssembly.Memory,
    readonly threads: number,
  ) {
    this.#memory = memory;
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

  /** Takes note of what has been done, and says whether that is all. */
  isIdle(): boolean {
    const channel = this.#channel;
    if (!channel) return true;
    channel.collect();
    return channel.done === channel.sent;
  }

  /** Whether other devices still have to read this one's memory. Their finished commands let go of it here. */
  isRead(): boolean {
    if (this.#readers.size === 0) return false;
    for (const reader of this.#readers) if (reader.isIdle()) this.#readers.delete(reader);
    return this.#readers.size > 0;
  }

  when<T>(ticket: number, result: () => T): Eventually<T> {
    return this.#channel ? this.#channel.whenDone(ticket, result) : result();
  }

  queue(command: Command, { op, hook, reads, writes, timesItself }: Effects): void {
    // The thread computes on whatever a failed command left behind. Poison is spread here, in the same order.
    const onDone = (reply: Reply | undefined): void => {
      let error: StatusError | undefined;
      for (const input of reads) {
        const { engine } = input;
        if (engine.crew !== this) engine.release(input);
        error ??= input.error;
      }
      if (reply?.error)
        error ??= this.host.fail(
          reply.error.op ?? op,
          this.#channel!.failure ?? new StatusError(reply.error.code, reply.error.message),
          hook,
        );
      if (error) for (const output of writes) output.error ??= error;
      for (const [thread, start, end, name, helps] of (reply?.value as ThreadSpans | undefined) ?? []) {
        this.host.recordSpan({ op: name, thread: `thread ${thread}`, start, end, helps });
      }
    };
    const after = reads.flatMap(({ engine: { crew }, ticket }) =>
      crew !== this && ticket > crew.done ? [[crew.#channel!, ticket] as const] : [],
    );
    const ticket = this.#open().send(command, { op, onDone, after, timesItself });
    this.#lastWork = ticket;
    for (const output of writes) output.ticket = output.block!.lastUse = ticket;
    for (const input of reads) {
      const { crew } = input.engine;
      if (crew === this) input.block!.lastUse = ticket;
      else {
        input.holds++;
        crew.#readers.add(this);
      }
    }
  }

  /** How this crew's thread finds `buffer`, from `offset` bytes on, once its command `ticket` is done. */
  sourceOf(buffer: CpuBuffer, offset = 0, ticket = buffer.ticket): Source {
    const peer = buffer.engine.crew;
    let known = this.#peers.get(peer);
    if (!known || known.channel !== peer.#channel) {
      const channel = this.#open();
      this.#peers.set(peer, (known = { id: known?.id ?? this.nextId(), channel: peer.#channel }));
      peer.#knownTo.add(this);
      channel.send(
        ['peer', known.id, peer === this ? undefined : peer.#memory, peer.#channel?.signals] satisfies Command,
        { transfer: [] },
      );
    }
    // An old ticket could look like a future one, since the shared count wraps.
    return [known.id, Math.max(ticket, peer.done), buffer.block!.address + offset];
  }

  /** Sends, by structured clone, a command that touches no tensor. A lost device needs to know nothing more. */
  tell(command: Command): void {
    if (!this.#channel?.failure) this.#open().send(command, { transfer: [] });
  }

  /** For a program. */
  nextId(): number {
    return ++this.#ids;
  }

  /** The number by which the thread knows a plugin's code. */
  codeOf(source: ResolvedModule): number {
    if (!this.#loaded.has(source)) {
      this.tell(['load', this.#loaded.size, source]);
      this.#loaded.set(source, this.#loaded.size);
    }
    return this.#loaded.get(source)!;
  }

  /** Deletes the states of plugins' kernels. */
  clearCaches(): Eventually<void> {
    if (this.#loaded.size === 0) return;
    this.queue(['clear'], { op: 'clearCaches', hook: 'delete', reads: [], writes: [] });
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
  leave(): void {
    for (const peer of this.#peers.keys()) peer.#knownTo.delete(this);
    for (const other of this.#knownTo) {
      other.tell(['forgetPeer', other.#peers.get(this)!.id]);
      other.#peers.delete(this);
    }
    this.#peers.clear();
    this.#knownTo.clear();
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
      board: (this.#board ??= createBoard(this.threads)),
    };
  }
}
