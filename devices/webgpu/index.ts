// tensoryard/devices/webgpu: a GPU through WebGPU, on a thread of its own.
import { canPlan, canPlanNode, probeInProcess } from '../../kit/index.js';
import { checkOptions, type PhysicalDevice } from '../../sdk/index.js';
import { processLock, threadModule, workerDevice } from '../worker/index.js';
import { OPTIONS, TYPES, type WebgpuMethods, type WebgpuOptions, type WebgpuStatus } from './options.js';

export type { AdapterChoice, AdapterInfo, OpenAdapter, WebgpuMethods, WebgpuOptions, WebgpuStatus } from './options.js';

/** Drivers crash when two threads open or close them at once. It is made on import, for the program's own threads to inherit. */
const LOCK = processLock('webgpu');

/** Opens an adapter, for `ctx.register`. Several devices may share one. Call it once for each registration. */
export function webgpuDevice(options: WebgpuOptions = {}): Promise<PhysicalDevice<number, WebgpuMethods>> {
  checkOptions('webgpuDevice', options, OPTIONS);
  const { name, timeoutMs, execArgv, ...settings } = options;
  return workerDevice({
    module: threadModule('#webgpu-thread'),
    caller: 'webgpuDevice',
    options: settings,
    name,
    timeoutMs,
    execArgv,
    lock: LOCK,
    supports: (op, host) => canPlan(TYPES, host.record(op.name), op),
    compiles: (node) => canPlanNode(TYPES, node),
  }) as Promise<PhysicalDevice<number, never>>;
}

/** The adapters that `webgpuDevice` can open; or if there are none, the reason and the remedy. It opens no device. */
export async function webgpuStatus(): Promise<WebgpuStatus> {
  const module = threadModule('#webgpu-thread');
  const { result, ending, stderr } = await probeInProcess<WebgpuStatus>({ module, export: 'findStatus' });
  const { adapters, reason } = result ?? {
    adapters: [],
    reason: `Looking for WebGPU adapters ${ending}. Check the driver of your GPU.`,
  };
  const said = /^(?:Warning|Error): (.*)/m.exec(stderr)?.[1];
  return reason ? { adapters, reason: said ? `${reason}\nDawn says: ${said}` : reason } : { adapters };
}
