import { API_VERSION, createContext, definePlugin, StatusError } from 'tensoryard';
import { expect, onTestFinished } from 'vitest';

export const ACME = new URL('fixtures/acme.mjs', import.meta.url);
export const CODE = new URL('fixtures/code.mjs', import.meta.url);

export async function open(options?) {
  const ctx = await createContext(options);
  onTestFinished(() => ctx.close({ timeoutMs: 200 }));
  return ctx;
}

let plugins = 0;
export const plugin = (setup) => definePlugin({ name: `plugin-${plugins++}`, apiVersion: API_VERSION, setup });

export const sharedCounters = () => new Int32Array(new SharedArrayBuffer(8));

export async function failure(work: () => unknown): Promise<StatusError> {
  let error;
  try {
    await work();
  } catch (thrown) {
    error = thrown;
  }
  expect(error).toBeInstanceOf(StatusError);
  return error;
}
