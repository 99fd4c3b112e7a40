// Sides that run in a process of their own and time themselves. protocol.js states what they are told.
import { spawn } from 'node:child_process';
import { createInterface } from 'node:readline';
import { fileURLToPath } from 'node:url';
import { threadsEach } from 'tensoryard/devices/cpu';
import { blasStatus } from 'tensoryard/plugins/blas';
import { assertClose } from './measure.js';
import { decode, encode } from './protocol.js';

// After their work a library's threads spin, which would slow the next side. OpenBLAS's do so for 2^28 cycles,
// and ONNX Runtime's for about 50 ms.
export const SPIN_MS = 25;
export const LONG_SPIN_MS = 150;

const LOG_KEPT = 3000;

export const programPath = (name) => fileURLToPath(new URL(`programs/${name}`, import.meta.url));

/** Starts when it is first asked something, and again if it has ended. */
export class Program {
  #running;

  constructor(command, args, env) {
    Object.assign(this, { command, args, env: { ...process.env, ...env } });
  }

  #start() {
    const child = spawn(this.command, this.args, { env: this.env });
    const lines = createInterface({ input: child.stdout })[Symbol.asyncIterator]();
    const running = { child, lines, log: '' };
    const note = (text) => (running.log = `${running.log}${text}`.slice(-LOG_KEPT));
    child.on('error', ({ message }) => note(message));
    child.stderr.on('data', note);
    child.stdin.on('error', () => {});
    running.closed = new Promise((resolve) =>
      child.on('close', (code, signal) => resolve(`ended with ${signal ?? `code ${code}`}`)),
    );
    return running;
  }

  async ask(request, timeoutSeconds = 600) {
    const running = (this.#running ??= this.#start());
    let timer;
    const late = new Promise((resolve) => {
      timer = setTimeout(resolve, timeoutSeconds * 1000, `gave no answer in ${timeoutSeconds} s`);
    });
    try {
      running.child.stdin.write(`${JSON.stringify(request)}\n`);
      const line = await Promise.race([running.lines.next(), running.closed, late]);
      if (line.value !== undefined) return JSON.parse(line.value);
      const fault = await Promise.race([running.closed, late]);
      throw new Error(`${[this.command, ...this.args].join(' ')} ${fault}.\n${running.log}`.trim());
    } catch (error) {
      this.stop();
      throw error;
    } finally {
      clearTimeout(timer);
    }
  }

  /** Gives the elements of the result that `stride` picks, or undefined if the side lacks the device. */
  async setUp({ work, inputs, options = {}, calls = 1 }, { stride = 1, ...where }, timeoutSeconds) {
    const encoded = inputs.map(({ values, ...input }) => ({ ...input, data: encode(values) }));
    const answer = await this.ask({ work, inputs: encoded, options, calls, stride, ...where }, timeoutSeconds);
    return answer === null ? undefined : decode(answer);
  }

  /** The work that was last set up, as a side for `measure`. */
  side(timeoutSeconds) {
    return async (repeats) => ({ ms: await this.ask(repeats, timeoutSeconds) });
  }

  stop() {
    this.#running?.child.kill('SIGKILL');
    this.#running = undefined;
  }
}

export const nodeProgram = (name, ...args) => new Program(process.execPath, [programPath(name), ...args]);

/** Undefined unless a Python was named. */
export function pytorchProgram() {
  const python = process.env.TENSORYARD_TORCH_PYTHON;
  if (python) return new Program(python, [programPath('pytorch_peer.py')], { KMP_BLOCKTIME: String(SPIN_MS - 5) });
}

/** Undefined on a machine without a BLAS. */
export function blasProgram() {
  const { native, path } = blasStatus();
  if (native && path) return nodeProgram('sgemm.js', path, String(threadsEach(1)));
}

async function checkedSide(program, task) {
  if (!program) return undefined;
  assertClose(await program.setUp(task, { device: 'cpu', threads: threadsEach(1) }), task.expected, task.tolerance);
  return program.side();
}

export const outsideSide = (command, args, task) => checkedSide(new Program(command, args), task);

/** Undefined unless a Python was named. `work` is a function of programs/tensorflow_peer.py. */
export function tensorflow({ python }, work, task) {
  return python === undefined ? undefined : outsideSide(python, [programPath('tensorflow_peer.py'), work], task);
}

export const pytorch = (work, task) => checkedSide(pytorchProgram(), { ...task, work });

export const directBlas = (task) => checkedSide(blasProgram(), task);

/** @param {'jax-js' | 'tfjs-webgpu'} peer */
export const webgpuPeer = (peer, task) =>
  checkedSide(nodeProgram('webgpu-peer.js', peer), { ...task, work: 'matmulAndRead' });
