// Starting and stopping one thread.
import { createRequire } from 'node:module';
import { pathToFileURL } from 'node:url';
import { isMainThread, type MessagePort } from 'node:worker_threads';
import type { Piscina } from 'piscina';
import { StatusError, statusOf } from '../../sdk/index.js';
import { ThreadReservation } from './address-space.js';
import { ExitGate } from './exit-gate.js';
import { withLock } from './lock.js';

/** What `entry.ts` is given. */
export interface ThreadTask {
  /** URL of the module. */
  readonly module: string;
  /** Its function to call with `data`. The thread lives on after that has returned. */
  readonly name: string;
  readonly data: unknown;
  /** Marked dead if the thread exits. */
  readonly signals: Int32Array;
  /** Takes commands, and carries replies and the reason why the thread died. */
  readonly port?: MessagePort;
}

const DRAIN_MS = 5000;

export interface ThreadSettings {
  readonly execArgv?: readonly string[];
  /** Caps V8's young generation, which otherwise grows to some 48 MB on a busy thread. */
  readonly youngHeapMb?: number;
  /** From `processLock`. It is held while the thread's function runs, and while the thread drains and ends. */
  readonly lock?: SharedArrayBuffer;
  /** If a program's own worker starts the thread, terminating that waits for `uninterrupted` work. */
  readonly guard?: boolean;
}

/** The URL of a file that threads or other programs load, by its name among this package's `imports`. */
export function threadModule(name: string): string {
  try {
    // Jest 29 has no `import.meta.resolve`.
    return import.meta.resolve?.(name) ?? pathToFileURL(createRequire(import.meta.url).resolve(name)).href;
  } catch (cause) {
    const message = `The file ${name} of tensoryard cannot be found. If the program is bundled, mark tensoryard as external.`;
    throw new StatusError('FAILED_PRECONDITION', message, { cause });
  }
}

/** A pool of one, since piscina does not tie tasks to threads. It never keeps the process alive once started. */
export class Thread {
  /** What the task's function returned. */
  readonly started: Promise<unknown>;
  readonly #pool: Piscina;
  readonly #gate: ExitGate;
  readonly #reservation: ThreadReservation;
  readonly #lock: SharedArrayBuffer | undefined;
  #stopped: Promise<void> | undefined;
  #destroyed: Promise<void> | undefined;

  /** @param onDeath Called from the event loop if the thread ends before `stop`. */
  constructor(
    task: ThreadTask,
    onDeath: (why: string) => void,
    { execArgv = [], youngHeapMb, lock, guard }: ThreadSettings,
  ) {
    const filename = threadModule('#thread-boot');
    const { Piscina } = createRequire(import.meta.url)('piscina') as typeof import('piscina');
    this.#reservation = new ThreadReservation();
    try {
      this.#pool = new Piscina({
        filename,
        // With 0, the thread would only start from the event loop, which a blocking wait never reaches.
        minThreads: 1,
        maxThreads: 1,
        // Otherwise an idle thread blocks inside piscina, and its timers and promises stall.
        atomics: 'disabled',
        recordTiming: false,
        execArgv: [...execArgv],
        resourceLimits: youngHeapMb === undefined ? undefined : { maxYoungGenerationSizeMb: youngHeapMb },
      });
    } catch (error) {
      this.#reservation.ended();
      throw error;
    }
    this.#gate = new ExitGate();
    this.#lock = lock;
    const die = (why: string): void => {
      const isExpected = this.#stopped !== undefined;
      // Left alone, the pool would start an empty thread in its place.
      const destroyed = this.#destroy();
      this.#stopped ??= destroyed;
      if (!isExpected) onDeath(why);
    };
    const fail = (error: unknown): void => die(`its thread failed: ${statusOf(error).message}`);
    this.#pool.on('error', fail);
    this.#pool.threads[0].once('exit', (code) => die(`its thread exited with code ${code}.`));
    this.started = this.#run(task, guard === true && !isMainThread);
    this.started.then(() => this.#reservation.started(), fail);
  }

  /** A thread that is slow to drain is not waited for. It is stopped when it has, or with the process. */
  stop(): Promise<void> {
    return (this.#stopped ??= withLock(this.#lock, async () => {
      if (this.#gate.close() || (await this.#gate.whenIdle(DRAIN_MS))) return this.#destroy();
      void this.#gate.whenIdle().then(() => withLock(this.#lock, () => this.#destroy()));
    }));
  }

  /** Kept out of the constructor, whose closures live as long as the pool and would hold on to the task's memory. */
  #run(task: ThreadTask, guard: boolean): Promise<unknown> {
    return withLock(this.#lock, () => {
      if (this.#stopped) throw new StatusError('CANCELLED', 'it was stopped before it began.');
      return this.#pool.run({ ...task, gate: this.#gate.slots, guard }, { transferList: task.port ? [task.port] : [] });
    });
  }

  #destroy(): Promise<void> {
    this.#gate.forget();
    this.#reservation.ended();
    return (this.#destroyed ??= this.#pool.destroy().catch(() => undefined));
  }
}
