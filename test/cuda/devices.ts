// Opens CUDA devices for tests: in this process, or in a program of its own.
import { symlinkSync } from 'node:fs';
import { join } from 'node:path';
import { createContext, type Context, type ContextOptions, type DeviceRef } from 'tensoryard';
import { cudaDevice, type CudaMethods, type CudaOptions } from 'tensoryard/devices/cuda';
import { afterAll, beforeAll } from 'vitest';
import { project, ROOT, run, type Ended } from '../support/processes.js';
import { LIBRARIES } from './stand-in/build.mjs';
import { ENVIRONMENT, ON_CARD, STAND_IN } from './support.js';

export type Gpu = { name: string } & CudaMethods;

export interface GpuFixture {
  ctx: Context;
  gpu: Gpu;
}

/** The card of a second device. A machine with a real card may have only the one. */
export const SECOND_CARD = ON_CARD ? 0 : 1;

/** One context for the tests of a `describe`, with GPU:0 in it. */
export function sharedGpu(options?: CudaOptions, context?: ContextOptions): GpuFixture {
  const fixture = {} as GpuFixture;
  beforeAll(async () => {
    fixture.ctx = await createContext({ blas: false, ...context });
    fixture.gpu = await fixture.ctx.register(cudaDevice(options));
  });
  afterAll(() => fixture.ctx.close());
  return fixture;
}

/** GPU:0, GPU:1 and so on, on these cards. */
export function addGpus(ctx: Context, cards: readonly number[], options?: CudaOptions): Promise<Gpu[]> {
  return Promise.all(cards.map((index, i) => ctx.register(cudaDevice({ name: `GPU:${i}`, index, ...options }))));
}

/** A device's own figures, once it has issued all that is queued. */
export const figuresOf = (ctx: Context, { name }: Gpu) => ctx.memory({ detail: true }).devices[name].detail!;

/** How much each of a device's figures grows during some work. */
export async function growthOf(ctx: Context, gpu: Gpu, work: () => unknown): Promise<Record<string, number>> {
  const before = figuresOf(ctx, gpu);
  await ctx.tidy(async () => void (await work()));
  return Object.fromEntries(Object.entries(figuresOf(ctx, gpu)).map(([key, value]) => [key, value - before[key]]));
}

/** A test's body, with its ops on `device` and its tensors disposed of afterwards. */
export const on = (ctx: Context, device: DeviceRef, body: () => Promise<unknown>) =>
  ctx.tidy(() => ctx.device(device, body));

/** For TENSORYARD_CUDA_PATH: a folder with all of the stand-in's libraries but these. It goes when the test ends. */
export function librariesWithout(...missing: string[]): string {
  const folder = project();
  for (const file of LIBRARIES)
    if (!missing.some((name) => file.startsWith(`lib${name}.`))) symlinkSync(join(STAND_IN, file), join(folder, file));
  return folder;
}

/** Runs Node with the tests' libraries and cache, and with these further variables. */
export function nodeWith(variables: Record<string, string>, ...args: string[]): Promise<Ended> {
  const assignments = Object.entries({ ...ENVIRONMENT, ...variables }).map(([name, value]) => `${name}=${value}`);
  return run(ROOT, 'env', ...assignments, process.execPath, ...args);
}
