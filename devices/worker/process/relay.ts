// The thread between a channel and a child process. A blocked dispatching thread gets no events from pipes or children,
// so this one passes on the commands as they come, and turns what the child does into the channel's signals.
import { spawn, type ChildProcess } from 'node:child_process';
import { randomUUID } from 'node:crypto';
import { closeSync, openSync, readSync, unlinkSync } from 'node:fs';
import type { Socket } from 'node:net';
import { tmpdir } from 'node:os';
import { join } from 'node:path';
import { statusOf } from '../../../sdk/index.js';
import { beforeStop, endThread } from '../exit-gate.js';
import type { Answer, Description } from '../messages.js';
import { announceDeath, dataOf, isTiming, ServingEnd } from '../serve.js';
import { Slot } from '../signals.js';
import type { ThreadTask } from '../thread.js';
import { FrameReader, FrameWriter } from './frames.js';
import { Descriptor, HAS_GROUP, type FromChild, type Launch, type ToChild } from './protocol.js';

/** An idle child has this long to drain and exit by itself. */
const EXIT_MS = 2000;
/** How long a dead child's replies are awaited, in case another process keeps their pipe open. */
const LAST_REPLIES_MS = 200;
const PROGRESS_MS = 25;
/** A pause after each write gathers the next commands into one, and spares their sender from waking this thread. */
const GATHER_MS = 0.05;

export function relayDevice(task: ThreadTask): Promise<Answer<Description>> {
  return new Promise((onStart) => void new Relay(task, onStart).forward());
}

class Relay {
  readonly #task: ThreadTask;
  readonly #end: ServingEnd;
  readonly #onStart: (answer: Answer<Description>) => void;
  readonly #progressFile = openProgressFile();
  readonly #child: ChildProcess;
  readonly #commands: Socket | undefined;
  readonly #writer = new FrameWriter((bytes) => this.#commands?.write(bytes));
  readonly #ended: Promise<void>;
  #sent = 0;
  #done = 0;
  #hasStarted = false;
  #hasExited = false;
  #progressTimer: NodeJS.Timeout | undefined;
  #death: string | undefined;

  constructor(task: ThreadTask, onStart: (answer: Answer<Description>) => void) {
    const { source, script, execArgv, env } = dataOf(task) as Launch;
    this.#task = task;
    this.#end = new ServingEnd(task);
    this.#onStart = onStart;
    beforeStop(() => this.#stop());
    const child = (this.#child = spawn(process.execPath, [...execArgv, script], {
      env,
      stdio: ['ignore', 'inherit', 'inherit', 'pipe', 'pipe', 'pipe', this.#progressFile ?? 'ignore'],
      // This also keeps Ctrl-C from the child, so a program that handles it still has its device.
      detached: HAS_GROUP,
    }));
    this.#ended = new Promise<string>((resolve) => {
      child.on('error', (error) => resolve(`could not start: ${error.message}.`));
      child.on('exit', (code, signal) => {
        this.#kill();
        this.#hasExited = true;
        const how = signal ? `was killed by ${signal}.` : `exited with code ${code}.`;
        child.on('close', () => resolve(how));
        setTimeout(() => setImmediate(resolve, how), LAST_REPLIES_MS);
      });
    }).then((how) => this.#reportEnd(`its process ${how}`));
    // Without enough descriptors there are no pipes. A broken one needs no report: the child's exit says more.
    const pipes = (child.stdio ?? []) as readonly unknown[] as readonly (Socket | undefined)[];
    for (const pipe of pipes) pipe?.on('error', () => undefined);
    const reader = new FrameReader<FromChild>((message, buffers) => this.#take(message, buffers));
    pipes[Descriptor.REPLIES]?.on('data', (chunk: Buffer) => {
      try {
        if (!this.#death) reader.push(chunk);
      } catch (error) {
        this.#death = `its process cannot be understood: ${statusOf(error).message}.`;
        this.#kill();
      }
    });
    this.#commands = pipes[Descriptor.COMMANDS];
    this.#writer.add({ source, hasProgressFile: this.#progressFile !== undefined } satisfies ToChild);
    this.#writer.flush();
  }

  /** Never waits for an answer. The channel's `load` bounds what is under way. */
  async forward(): Promise<void> {
    const [end, writer] = [this.#end, this.#writer];
    const addEncoded = (bytes: Uint8Array): true => (writer.addEncoded(bytes), true);
    const never = new Int32Array(new SharedArrayBuffer(4));
    for (let wasTiming = false; ;) {
      while (!end.has(this.#sent + 1)) await end.sleep(this.#sent + 1);
      if (end.isDead) return;
      while (end.has(this.#sent + 1)) {
        if (isTiming(this.#task) !== wasTiming) writer.add({ isTiming: (wasTiming = !wasTiming) } satisfies ToChild);
        const command = end.take(++this.#sent, addEncoded);
        if (command !== true) writer.add(command);
      }
      writer.flush();
      this.#progressTimer ??= setInterval(() => this.#readProgress(), PROGRESS_MS);
      Atomics.wait(never, 0, 0, GATHER_MS);
      await new Promise(setImmediate);
    }
  }

  #take(message: FromChild, buffers: readonly ArrayBuffer[]): void {
    if ('done' in message) {
      if (message.reply) this.#end.post(message.reply, buffers);
      this.#end.markDone((this.#done = message.done));
    } else if ('notice' in message) {
      this.#end.notify(message.notice, buffers);
    } else if ('started' in message) {
      this.#hasStarted = true;
      this.#onStart(message.started);
    } else {
      this.#death = message.death;
      if (this.#hasStarted) this.#reportEnd(message.death);
    }
  }

  #readProgress(): void {
    const ticket = new Int32Array(1);
    if (this.#progressFile !== undefined && readSync(this.#progressFile, ticket, 0, 4, 0) === 4)
      Atomics.store(this.#end.signals, Slot.RUNNING, ticket[0]);
    if (this.#done < this.#sent) return;
    clearInterval(this.#progressTimer);
    this.#progressTimer = undefined;
  }

  #reportEnd(how: string): void {
    const why = this.#death ?? how;
    if (!this.#hasStarted)
      return this.#onStart({ failure: { id: 0, code: 'UNAVAILABLE', message: why, hook: 'factory', op: undefined } });
    if (this.#end.isDead) return;
    this.#readProgress();
    announceDeath(this.#task, why);
    this.#end.ring();
    // A dispatching thread that is not waiting on the channel notices only this thread's exit.
    void endThread();
  }

  /** Ends the child, and waits for that, so that it leaves no zombie. */
  async #stop(): Promise<void> {
    const mayExit = this.#death !== undefined || (this.#hasStarted && this.#done === this.#sent);
    this.#commands?.end();
    const timer = setTimeout(() => this.#kill(), mayExit ? EXIT_MS : 0);
    await this.#ended;
    clearTimeout(timer);
    clearInterval(this.#progressTimer);
    if (this.#progressFile !== undefined) closeSync(this.#progressFile);
  }

  #kill(): void {
    const pid = this.#child?.pid;
    // After the exit its id may be another's.
    if (pid === undefined || this.#hasExited) return;
    try {
      process.kill(HAS_GROUP ? -pid : pid, 'SIGKILL');
    } catch {
      // Nothing of it is left.
    }
  }
}

/** A file without a name. Undefined if there is no folder to make it in. */
function openProgressFile(): number | undefined {
  const path = join(tmpdir(), `tensoryard-${randomUUID()}`);
  try {
    const file = openSync(path, 'wx+', 0o600);
    unlinkSync(path);
    return file;
  } catch {
    return undefined;
  }
}
