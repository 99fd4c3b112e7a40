// Contexts and assertions that the core tests share.
import { readFileSync } from 'node:fs';
import { createContext, StatusError, type Context, type ContextOptions } from 'tensoryard';
import type { DeviceRef, StatusCode, Tensor } from 'tensoryard';
import { floorDiv, matMul, ones } from 'tensoryard/ops';
import { expect, onTestFinished } from 'vitest';

export const full = (name: string): string => `/job:localhost/replica:0/task:0/device:${name}`;

/** A context with three one-thread CPU devices, closed when the test ends. */
export async function open(options?: ContextOptions): Promise<Context> {
  const ctx = await createContext({ cpus: 3, threads: 1, ...options });
  onTestFinished(() => ctx.close({ timeoutMs: 500 }));
  return ctx;
}

export function recordedCases(file: string): any[] {
  const text = readFileSync(new URL(`../oracle/${file}`, import.meta.url), 'utf8');
  return text
    .trim()
    .split('\n')
    .map((line) => JSON.parse(line));
}

function checkStatus(error: unknown, code: StatusCode, fragments: readonly string[]): StatusError {
  expect(error).toBeInstanceOf(StatusError);
  const status = error as StatusError;
  expect(status.code, status.message).toBe(code);
  for (const fragment of fragments) expect(status.message).toContain(fragment);
  return status;
}

/** `fn` must throw at once, with this code and every fragment in its message. */
export function expectThrow(fn: () => unknown, code: StatusCode, ...fragments: string[]): StatusError {
  let error: unknown;
  try {
    fn();
  } catch (thrown) {
    error = thrown;
  }
  return checkStatus(error, code, fragments);
}

export async function expectReject(promise: Promise<unknown>, code: StatusCode, ...fragments: string[]) {
  return checkStatus(
    await promise.then(
      () => 'it resolved',
      (error) => error,
    ),
    code,
    fragments,
  );
}

export async function expectTensor(tensor: Tensor | null, device: string, values: unknown): Promise<void> {
  expect(tensor?.device).toBe(full(device));
  expect(await tensor!.array()).toEqual(values);
}

export async function expectNoLeaks(ctx: Context): Promise<void> {
  await ctx.sync();
  expect(ctx.memory()).toMatchObject({ tensors: 0, bytes: 0 });
}

export const memoryOn = (ctx: Context, device: string) => ctx.memory().devices[full(device)];

/** A matmul far too large to run inline, so that the ops after it queue. Every element of the result is `size`. */
export function keepBusy(ctx: Context, device: DeviceRef, size = 512): Tensor {
  return ctx.tidy(() =>
    ctx.device(device, () => {
      const x = ones(ctx, [size, size]);
      return matMul(x, x);
    }),
  );
}

/** An int32 vector that is poisoned by a division by zero. */
export function poisoned(ctx: Context, device: DeviceRef = 'CPU:0', length = 2): Tensor {
  return ctx.tidy(() => ctx.device(device, () => floorDiv(ctx.tensor(new Int32Array(length).fill(6)), 0)));
}

/** A promise that the test settles. */
export function gate(): { passed: Promise<void>; open: () => void } {
  let open!: () => void;
  return { passed: new Promise((resolve) => (open = resolve)), open };
}

/** Numbers in [0, 1) that depend only on the seed. */
export function seededRandom(seed: number): () => number {
  let state = seed >>> 0;
  return () => (state = (Math.imul(state, 1664525) + 1013904223) >>> 0) / 2 ** 32;
}
