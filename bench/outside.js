// Peers that run in a process of their own and time themselves: TensorFlow, the BLAS, and libraries on WebGPU.
import { spawn } from 'node:child_process';
import { createInterface } from 'node:readline';
import { fileURLToPath } from 'node:url';
import { assertClose } from './measure.js';

export const programPath = (name) => fileURLToPath(new URL(`programs/${name}`, import.meta.url));

/**
 * A line of JSON each way: first the inputs and the first result, as base64 float32; then for each turn the number
 * of repeats and the milliseconds that they took. The process ends with its input.
 */
export async function outsideSide(command, args, { inputs, expected, tolerance }) {
  const child = spawn(command, args);
  let log = '';
  child.on('error', ({ message }) => (log += message));
  child.stderr.on('data', (text) => (log += text));
  child.stdin.on('error', () => {});
  const closed = new Promise((resolve) => child.on('close', resolve));
  const lines = createInterface({ input: child.stdout })[Symbol.asyncIterator]();
  async function ask(request) {
    child.stdin.write(`${JSON.stringify(request)}\n`);
    const line = await Promise.race([lines.next(), closed]);
    if (line?.value !== undefined) return JSON.parse(line.value);
    await closed;
    throw new Error(`${command} ended early:\n${log}`);
  }
  const encoded = inputs.map(({ shape, values }) => ({ shape, data: Buffer.from(values.buffer).toString('base64') }));
  const result = new Float32Array(new Uint8Array(Buffer.from(await ask(encoded), 'base64')).buffer);
  assertClose(result, expected, tolerance);
  return async (repeats) => ({ ms: await ask(repeats) });
}

/** Undefined unless a Python was named. `work` is a function of programs/tensorflow_peer.py. */
export function tensorflow({ python }, work, task) {
  return python === undefined ? undefined : outsideSide(python, [programPath('tensorflow_peer.py'), work], task);
}

export function directBlas(path, threads, task) {
  return outsideSide(process.execPath, [programPath('sgemm.js'), path, String(threads)], task);
}

/** @param {'jax-js' | 'tfjs-webgpu'} peer */
export function webgpuPeer(peer, task) {
  return outsideSide(process.execPath, [programPath('webgpu-peer.js'), peer], task);
}
