// `loadGraph`: from a file or from bytes to a graph that runs.
import {
  checkOptions,
  checkValue,
  option,
  StatusError,
  statusOf,
  type Context,
  type WaitOptions,
} from '../../sdk/index.js';
import { type Path } from '../checkpoint/index.js';
import { CONTEXT, loadFrom, SOURCE } from '../importer/index.js';
import { prepareChecks } from './checks.js';
import { codec } from './codec.js';
import { LoadedGraph } from './loaded-graph.js';
import { deviceChooser, NODE_DEVICES, type NodeDevices } from './node-devices.js';
import { checkFileSize, FREEZE, parseGraph } from './parse.js';

export interface LoadGraphOptions extends WaitOptions {
  /** What becomes of the nodes' `device` fields. Default: `keep`. */
  readonly devices?: NodeDevices;
  /** False runs op by op, which suits inputs whose shapes never repeat. Default: true. */
  readonly compile?: boolean;
}

/** Reads a frozen binary GraphDef. Nothing goes to a device until the graph runs there. */
export async function loadGraph(
  ctx: Context,
  source: Path | Uint8Array,
  options?: LoadGraphOptions,
): Promise<LoadedGraph> {
  const where = 'loadGraph';
  checkValue(where, 'the first argument', ctx, CONTEXT);
  checkValue(where, 'the graph', source, SOURCE);
  checkOptions(where, options, { devices: NODE_DEVICES, compile: option.boolean, signal: option.signal });
  const { devices = 'keep', compile = true, signal } = options ?? {};
  codec.load(where);
  const load = async (bytes: Uint8Array): Promise<LoadedGraph> => {
    const graph = parseGraph(bytes);
    await prepareChecks(ctx, graph);
    return new LoadedGraph(ctx, graph, deviceChooser(devices), compile);
  };

  try {
    return await loadFrom(where, ctx, source, signal, checkFileSize, load);
  } catch (error) {
    const { code, message } = statusOf(error);
    if (code !== 'FAILED_PRECONDITION' || !message.includes('is a directory')) throw error;
    throw new StatusError(code, `${message} If it is a SavedModel: ${FREEZE}`, { cause: error });
  }
}
