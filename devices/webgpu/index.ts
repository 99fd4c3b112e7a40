// tensoryard/devices/webgpu: a GPU through WebGPU, on a thread of its own.
import { serialize } from 'node:v8';
import {
  checkOptions,
  STANDARD_OPS,
  StatusError,
  type DeviceHost,
  type GraphNode,
  type OpSpec,
  type PhysicalDevice,
} from '../../sdk/index.js';
import { processLock, threadModule, workerDevice } from '../worker/index.js';
import { compiles, expressionOf, supports } from './kernels/index.js';
import { OPTIONS, type WebgpuMethods, type WebgpuOptions } from './options.js';

export type { AdapterChoice, AdapterInfo, OpenAdapter, WebgpuMethods, WebgpuOptions, WebgpuStatus } from './options.js';
export { webgpuStatus } from './status.js';

/** Drivers crash when two threads open or close them at once. It is made on import, for the program's own threads to inherit. */
const LOCK = processLock('webgpu');
const STANDARD_NAMES = new Set(STANDARD_OPS.map(({ name }) => name));

/** A plugin's record cannot cross threads, so its expression goes along as an attribute. */
function portable<Op extends OpSpec & Pick<GraphNode, 'fusion'>>(op: Op, host: DeviceHost): Op {
  if (op.fusion || STANDARD_NAMES.has(op.name)) return op;
  return { ...op, attrs: { _expr: serialize(expressionOf(host.record(op.name), op)).toString('base64') } };
}

/** Opens an adapter, for `ctx.register`. Several devices may share one. Call it once for each registration. */
export function webgpuDevice(options: WebgpuOptions = {}): Promise<PhysicalDevice<number, WebgpuMethods>> {
  checkOptions('webgpuDevice', options, OPTIONS);
  const { name, timeoutMs, execArgv, ...settings } = options;
  const module = threadModule('#webgpu-thread');
  const hosted = workerDevice({
    module,
    options: settings,
    name,
    timeoutMs,
    execArgv,
    lock: LOCK,
    supports: (op, host) => supports(host.record(op.name), op),
    compiles,
  });
  return hosted.then(
    (device) => ({
      ...(device as PhysicalDevice<number, never>),
      execute: (op, host) => device.execute!(portable(op, host), host),
      compile: (graph, host) =>
        device.compile!({ ...graph, nodes: graph.nodes.map((node) => portable(node, host)) }, host),
    }),
    (cause: StatusError) => {
      const why = cause.message
        .replace(`workerDevice: ${module} `, '')
        .replace(/^made no device: (webgpuDevice )?/, '');
      throw new StatusError(cause.code, `webgpuDevice: ${why}`, { hook: cause.hook, cause });
    },
  );
}
