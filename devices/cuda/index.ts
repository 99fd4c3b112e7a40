// tensoryard/devices/cuda: an NVIDIA card through CUDA, on a thread of its own.
import { canPlan, canPlanNode, convertsOperands, probeInProcess } from '../../kit/index.js';
import { checkOptions, type PhysicalDevice } from '../../sdk/index.js';
import { threadModule, workerDevice } from '../worker/index.js';
import { OPTIONS, TYPES, type CudaMethods, type CudaOptions, type CudaStatus } from './options.js';

export type { CudaCard, CudaMethods, CudaOptions, CudaStatus } from './options.js';

/** Opens a card, for `ctx.register`. Several devices may share one. Call it once for each registration. */
export function cudaDevice(options: CudaOptions = {}): Promise<PhysicalDevice<number, CudaMethods>> {
  checkOptions('cudaDevice', options, OPTIONS);
  const { name, timeoutMs, execArgv, ...settings } = options;
  return workerDevice({
    module: threadModule('#cuda-thread'),
    caller: 'cudaDevice',
    options: settings,
    name,
    timeoutMs,
    execArgv,
    guard: true,
    supports: (op, host) => canPlan(TYPES, host.record(op.name), op),
    // Products go to libraries, so what follows one is better fused with what comes next. No library converts operands.
    compiles: (node) => (node.fusion?.kind !== 'tail' || convertsOperands(node)) && canPlanNode(TYPES, node),
  }) as Promise<PhysicalDevice<number, never>>;
}

/** The cards that `cudaDevice` can open; or if there are none, the reason and the remedy. It opens no device. */
export async function cudaStatus(): Promise<CudaStatus> {
  const module = threadModule('#cuda-thread');
  const { result, ending } = await probeInProcess<CudaStatus>({ module, export: 'findStatus' });
  return result ?? { devices: [], reason: `Looking for CUDA cards ${ending}. Check NVIDIA's driver with nvidia-smi.` };
}
