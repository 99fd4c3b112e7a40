// What the GPU tests share.
import { fileURLToPath } from 'node:url';
import { createContext, type Context, type ContextOptions } from 'tensoryard';
import { webgpuDevice, type WebgpuOptions } from 'tensoryard/devices/webgpu';
import { afterAll, beforeAll } from 'vitest';

/** For a device on which Dawn misbehaves as fixtures/tamper.cjs says. */
export const TAMPERED = { execArgv: ['--require', fileURLToPath(new URL('fixtures/tamper.cjs', import.meta.url))] };

export interface Rig {
  ctx: Context;
  gpu: { name: string; adapter(): Promise<any> };
  /** The device's own figures, once it has done all that is queued. */
  figures(): Record<string, number>;
}

/** One context for the tests of a `describe`, with GPU:0 in it. */
export function sharedGpu(options?: WebgpuOptions, context?: ContextOptions): Rig {
  const rig = { figures: () => rig.ctx.memory({ detail: true }).devices[rig.gpu.name].detail! } as Rig;
  beforeAll(async () => {
    rig.ctx = await createContext({ blas: false, ...context });
    rig.gpu = await rig.ctx.register(webgpuDevice(options));
  });
  afterAll(() => rig.ctx.close());
  return rig;
}
