// `loadGraph`: from a file or from bytes to a graph that runs.
import { isUint8Array } from 'node:util/types';
import {
  checkOptions,
  checkValue,
  option,
  StatusError,
  statusOf,
  type Context,
  type WaitOptions,
} from '../../sdk/index.js';
import { withOpenFile, type Path } from '../checkpoint/index.js';
import { prepareChecks } from './checks.js';
import { loadDecoder } from './decode.js';
import { prefixed } from './errors.js';
import { LoadedGraph } from './loaded-graph.js';
import { deviceChooser, NODE_DEVICES, type NodeDevices } from './node-devices.js';
import { checkFileSize, FREEZE, parseGraph } from './parse.js';

export interface LoadGraphOptions extends WaitOptions {
  /** What becomes of the nodes' `device` fields. Default: `keep`. */
  readonly devices?: NodeDevices;
  /** False runs op by op, which suits inputs whose shapes never repeat. Default: true. */
  readonly compile?: boolean;
}

export const CONTEXT = option.rule(
  'the context first',
  (value) => typeof (value as Partial<Context>)?.fn === 'function',
);
const SOURCE = option.rule(
  "a path, a URL or a Uint8Array with the file's bytes",
  (value) => isUint8Array(value) || value instanceof URL || (typeof value === 'string' && value !== ''),
);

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
  loadDecoder(where);
  const load = async (bytes: Uint8Array): Promise<LoadedGraph> => {
    const graph = parseGraph(bytes);
    await prepareChecks(ctx, graph);
    return new LoadedGraph(ctx, graph, deviceChooser(devices), compile);
  };

  if (isUint8Array(source)) {
    try {
      checkFileSize(source.length);
      // Copy the bytes: weights are read from them for each new device, and the caller may reuse its buffer before then.
      return await load(new Uint8Array(source));
    } catch (cause) {
      throw prefixed(`${where}: the data`, cause);
    }
  }
  try {
    return await withOpenFile(where, ctx, source, signal, async (file) => {
      checkFileSize(file.size);
      return load(await file.read(0, file.size));
    });
  } catch (error) {
    const { code, message } = statusOf(error);
    if (code !== 'FAILED_PRECONDITION' || !message.includes('is a directory')) throw error;
    throw new StatusError(code, `${message} If it is a SavedModel: ${FREEZE}`, { cause: error });
  }
}
