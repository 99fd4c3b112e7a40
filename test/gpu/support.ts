// What the GPU tests share.
import { fileURLToPath } from 'node:url';
import { createContext, type Context, type ContextOptions } from 'tensoryard';
import { webgpuDevice, type WebgpuOptions } from 'tensoryard/devices/webgpu';
import { afterAll, beforeAll } from 'vitest';

/** For a device on which Dawn misbehaves as fixtures/tamper.cjs says. */
export const TAMPERED = { execArgv: ['--require', fileURLToPath(new URL('fixtures/tamper.cjs', import.meta.url))] };

export interface GpuFixture {
  ctx: Context;
  gpu: { name: string; adapter(): Promise<any> };
  /** The device's own figures, once it has done all that is queued. */
  figures(): Record<string, number>;
}

/** One context for the tests of a `describe`, with GPU:0 in it. */
export function sharedGpu(options?: WebgpuOptions, context?: ContextOptions): GpuFixture {
  const fixture = {
    figures: () => fixture.ctx.memory({ detail: true }).devices[fixture.gpu.name].detail!,
  } as GpuFixture;
  beforeAll(async () => {
    fixture.ctx = await createContext({ blas: false, ...context });
    fixture.gpu = await fixture.ctx.register(webgpuDevice(options));
  });
  afterAll(() => fixture.ctx.close());
  return fixture;
}
