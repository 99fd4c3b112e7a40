// ONNX Runtime as a graph-only device, in a process of its own.
import { processDevice, threadModule } from '../../../devices/worker/index.js';
import { STANDARD_PREFIX } from '../../../kit/index.js';
import { checkOptions, STANDARD_OPS, type GraphNode, type PhysicalDevice } from '../../../sdk/index.js';
import { canTranslate } from '../export/translate.js';
import { OPTIONS, type OnnxruntimeOptions } from './options.js';

/**
 * Starts ONNX Runtime, for `ctx.register`. Call it once for each registration.
 *
 * A thread would not do: stopping one while onnxruntime-node is at work aborts Node.
 */
export function onnxruntimeDevice(options: OnnxruntimeOptions = {}): Promise<PhysicalDevice<number, unknown>> {
  checkOptions('onnxruntimeDevice', options, OPTIONS);
  const { name, timeoutMs, execArgv, env, ...settings } = options;
  return processDevice({
    module: threadModule('#onnxruntime-process'),
    caller: 'onnxruntimeDevice',
    options: settings,
    name,
    timeoutMs,
    execArgv,
    // Otherwise the engine reports its use to Microsoft.
    env: { ORT_DISABLE_TELEMETRY: process.env.ORT_DISABLE_TELEMETRY ?? '1', ...env },
    compiles,
  });
}

/** A plugin's op that has taken a composite op's name is declined by `compile`, which is told of that. */
function compiles(node: GraphNode): boolean {
  const record = STANDARD_OPS.find(({ name }) => name === node.name.replace(STANDARD_PREFIX, ''));
  try {
    return canTranslate(node, () => record);
  } catch (error) {
    if (record?.composite) return false;
    throw error;
  }
}
