// Whether there is a WebGPU adapter. Tests that need one use `describe.skipIf(!HAS_GPU)`.
import { webgpuStatus } from 'tensoryard/devices/webgpu';

const { adapters, reason } = await webgpuStatus();

export const ADAPTERS = adapters;
export const HAS_GPU = adapters.length > 0;

if (!HAS_GPU && process.env.TENSORYARD_REQUIRE_GPU === '1')
  throw new Error(`TENSORYARD_REQUIRE_GPU is set, but the GPU tests cannot run. ${reason}`);
if (!HAS_GPU) console.warn(`The tests that need a GPU are skipped. ${reason}`);
