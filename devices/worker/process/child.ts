// The child process of a `processDevice`: makes the device on its main thread, and connects its server to the pipes.
import { writeSync } from 'node:fs';
import { Socket } from 'node:net';
import { Worker } from 'node:worker_threads';
import type { Reply } from '../../../kit/index.js';
import { clock, invalid, isThenable, Queue, statusOf, type PhysicalDevice } from '../../../sdk/index.js';
import { writeConsoleDirectly } from '../console.js';
import { endThread, joinExitGate } from '../exit-gate.js';
import { loadDevice } from '../load.js';
import type { Answer, Command } from '../messages.js';
import { errorReply, TURN_MS } from '../serve.js';
import { DeviceServer } from '../server.js';
import { FrameReader, FrameWriter } from './frames.js';
import { Descriptor, HAS_GROUP, type FromChild, type ToChild } from './protocol.js';

/** It has a thread of its own, so it acts even when the device is stuck in a loop or in native code. */
const WATCHDOG = `new (require('node:net').Socket)({ fd: ${Descriptor.LIFELINE}, writable: false })
  .on('error', () => {})
  .on('close', () => process.kill(${HAS_GROUP ? '-' : ''}process.pid, 'SIGKILL'))
  .resume();`;
/** Ops that succeed have no reply, and are reported done together: after this many, this long, or the last one. */
const UNREPORTED = { commands: 256, ms: 1 };

class Child {
  readonly #writer = new FrameWriter(writeReplies);
  readonly #inbox = new Queue<ToChild>();
  readonly #progress = new Int32Array(1);
  #server: DeviceServer | undefined;
  #hasProgressFile = false;
  #isTiming = false;
  #isServing = false;
  #isStopped = false;
  #done = 0;
  #reported = 0;
  /** That of the last command, if it was an op. */
  #slot: number | undefined;

  listen(): void {
    const reader = new FrameReader<ToChild>((message) => this.#inbox.push(message));
    joinExitGate(new Int32Array(new SharedArrayBuffer(8)), () => (this.#isStopped = true));
    process.on('uncaughtException', (error) => this.#stop(`its process failed: ${statusOf(error).message}`));
    new Socket({ fd: Descriptor.COMMANDS, writable: false })
      .on('data', (chunk: Buffer) => {
        reader.push(chunk);
        if (!this.#isServing) void this.#serve();
      })
      .on('close', () => void endThread());
  }

  async #serve(): Promise<void> {
    this.#isServing = true;
    let turnStart = performance.now();
    let reportedAt = turnStart;
    for (let message; !this.#isStopped && (message = this.#inbox.shift());) {
      if ('source' in message) {
        this.#hasProgressFile = message.hasProgressFile;
        this.#send({ started: await loadDevice(message.source, (device) => this.#adopt(device)) });
      } else if ('isTiming' in message) {
        this.#isTiming = message.isTiming;
      } else {
        const pending = this.#carryOut(message);
        if (pending) await pending;
        const now = performance.now();
        if (this.#done - this.#reported >= UNREPORTED.commands || now - reportedAt > UNREPORTED.ms) {
          this.#report();
          reportedAt = now;
        }
        if (now - turnStart < TURN_MS) continue;
        await new Promise(setImmediate);
        turnStart = performance.now();
      }
    }
    this.#report();
    this.#isServing = false;
  }

  #adopt(device: PhysicalDevice): void {
    this.#server = new DeviceServer(device, {
      isTiming: () => this.#isTiming,
      notify: ([read, answer]) => this.#send({ notice: [read, withoutMoved(answer)] }),
      stop: (why) => this.#stop(why),
    });
  }

  #carryOut(command: Command): Promise<void> | void {
    const request = command[1];
    const slot = request[0] === 'run' ? request[1] : undefined;
    // Calls with one slot are of one op, so an error names the right one without a new note.
    if (slot === undefined || slot !== this.#slot) this.#noteProgress();
    this.#slot = slot;
    const start = this.#isTiming ? clock() : undefined;
    try {
      const answer = this.#server!.handle(command);
      return isThenable(answer) ? this.#finishLater(answer, start) : this.#finish(answer, start);
    } catch (thrown) {
      this.#reply(errorReply(this.#done + 1, thrown));
    }
  }

  async #finishLater(answer: PromiseLike<unknown>, start: number | undefined): Promise<void> {
    try {
      this.#finish(await answer, start);
    } catch (thrown) {
      this.#reply(errorReply(this.#done + 1, thrown));
    }
  }

  #finish(answer: unknown, start: number | undefined): void {
    if (answer !== undefined || start !== undefined)
      return this.#reply({
        ticket: this.#done + 1,
        value: withoutMoved(answer),
        span: start === undefined ? undefined : [start, clock()],
      });
    this.#done++;
    // Somebody may be waiting for anything but an op.
    if (this.#slot === undefined) this.#report();
  }

  #reply(reply: Reply): void {
    const done = (this.#reported = ++this.#done);
    try {
      this.#send({ done, reply });
    } catch (thrown) {
      const refusal = invalid(`The answer cannot be sent from the device's process: ${statusOf(thrown).message}`);
      // The spans and late failures that came with it still go.
      this.#send({
        done,
        reply: { ...errorReply(done, refusal), value: { ...(reply.value as object), value: undefined } },
      });
    }
  }

  #report(): void {
    if (this.#reported < this.#done) this.#send({ done: (this.#reported = this.#done) });
  }

  /** Leaves word of the next command, in case it is the last. */
  #noteProgress(): void {
    this.#progress[0] = this.#done + 1;
    try {
      if (this.#hasProgressFile) return void writeSync(Descriptor.PROGRESS, this.#progress, 0, 4, 0);
    } catch {
      // The disk is full.
      this.#hasProgressFile = false;
    }
    this.#report();
  }

  /** The channel fails the command under way along with the device, so nothing is sent after the reason. */
  #stop(why: string): void {
    this.#report();
    this.#send({ death: why });
    this.#isStopped = true;
    setImmediate(() => void endThread());
  }

  #send(message: FromChild): void {
    if (this.#isStopped) return;
    this.#writer.add(message);
    this.#writer.flush();
  }
}

/** Buffers cannot move to another process, and listing them would send a second copy. */
function withoutMoved<T>(answer: T): T {
  return (answer as Answer)?.failure || answer === undefined ? answer : { ...answer, moved: undefined };
}

function writeReplies(bytes: Uint8Array): void {
  try {
    for (let at = 0; at < bytes.length;) at += writeSync(Descriptor.REPLIES, bytes, at);
  } catch {
    // The program has ended, or the driver has closed the pipe.
    process.exit(1);
  }
}

new Worker(WATCHDOG, { eval: true, execArgv: [], env: {} }).unref();
writeConsoleDirectly();
new Child().listen();
