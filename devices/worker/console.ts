// A thread's console normally goes through the main event loop, so lines are lost if that is blocked or ends first.
import { Console } from 'node:console';
import { writeSync } from 'node:fs';
import { Writable } from 'node:stream';

const RETRIES = 1000;
const nap = new Int32Array(new SharedArrayBuffer(4));

function streamTo(descriptor: number): Writable {
  return new Writable({
    write(chunk: Buffer, _encoding, done) {
      for (let written = 0, retries = RETRIES; written < chunk.length && retries > 0;) {
        try {
          written += writeSync(descriptor, chunk, written);
        } catch (error) {
          // Retry for about a second if the pipe is full. If it is closed, drop the text.
          retries = (error as NodeJS.ErrnoException).code === 'EAGAIN' ? retries - 1 : 0;
          Atomics.wait(nap, 0, 0, 1);
        }
      }
      done();
    },
  });
}

export function writeConsoleDirectly(): void {
  globalThis.console = new Console({ stdout: streamTo(1), stderr: streamTo(2) });
}
