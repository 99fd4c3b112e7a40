// A function of tensors as a frozen GraphDef.
import {
  checkEncodable,
  encodeAttrs,
  encodeGraph,
  encodeShape,
  encodeType,
  loadSchema,
  RECORDS,
  WHOLE_COMPOSITES,
  type GraphDef,
  type MessageCodec,
  type NodeDef,
} from '../../formats/tensorflow/index.js';
import {
  bytesOf,
  checkOptions,
  checkValue,
  invalid,
  option,
  show,
  StatusError,
  type Context,
  type GraphNode,
} from '../../sdk/index.js';
import { withNewFile, type Path } from '../checkpoint/index.js';
import { CONTEXT, EXPORT_OPTIONS, freeze, prefixed, type Exportable, type ExportOptions } from '../importer/index.js';
import { CHECK } from './checks.js';

import { checkFileSize, GRAPH_VERSION } from './parse.js';
import { isPluginOp } from './plan.js';

export type { Exportable };

export interface ExportGraphOptions extends ExportOptions {
  /** `keep` writes where each op was placed into its `device` field. Default: `clear`. */
  readonly devices?: 'keep' | 'clear';
}

const OPTIONS = { ...EXPORT_OPTIONS, devices: option.oneOf('keep', 'clear') };

let encoder: MessageCodec<GraphDef> | undefined;

/** Traces `f` for these inputs. Variables and captured tensors become constants, with the values that they have now. */
export async function exportGraph(ctx: Context, f: Exportable, options: ExportGraphOptions): Promise<Uint8Array> {
  const where = 'exportGraph';
  checkValue(where, 'the first argument', ctx, CONTEXT);
  checkValue(where, 'the function', f, option.function);
  checkOptions(where, options, OPTIONS);
  const { encode } = (encoder ??= loadSchema(where)<GraphDef>('GraphDef'));
  try {
    const frozen = await freeze(ctx, f, options, {
      name: 'TensorFlow',
      output: 'Identity',
      checkName,
      checkNode: (node) => checkExportable(ctx, node),
      needsPieces,
    });
    const { constants, inputNames, outputNames } = frozen;
    // A loaded graph's assertion becomes TensorFlow's own again, which the outputs wait for.
    const nodes = frozen.graph.nodes.map((node) => {
      if (node.name !== CHECK) return node;
      constants.set(node.outputs[0].id, { dtype: 'bool', shape: [], data: Uint8Array.of(1) });
      return { ...node, name: 'Assert', outputs: [] };
    });
    const graph = { ...frozen.graph, nodes };
    const deviceOf = options.devices === 'keep' ? ({ device }: GraphNode): string => device : undefined;
    checkFileSize([...constants.values()].reduce((bytes, value) => bytes + bytesOf(value), 0));
    const body = encodeGraph(graph, { inputs: inputNames, reserved: outputNames, constants, deviceOf });
    const placeholders = graph.inputs.map(({ dtype, shape }, i): NodeDef => {
      const attr = { dtype: { type: encodeType(dtype) }, shape: { shape: encodeShape(shape) } };
      return { name: inputNames[i], op: 'Placeholder', input: [], attr };
    });
    const outputs = graph.outputs.map(({ dtype }, i): NodeDef => {
      const input = [body.outputs[i], ...(body.lastEffect ? [`^${body.lastEffect}`] : [])];
      return {
        name: outputNames[i],
        op: 'Identity',
        input,
        attr: encodeAttrs({ name: 'Identity', attrs: { T: dtype } }),
      };
    });
    return encode({ node: [...placeholders, ...body.nodes, ...outputs], versions: { producer: GRAPH_VERSION } });
  } catch (cause) {
    throw prefixed(where, cause);
  }
}

/** Writes what `exportGraph` gives. The path holds its old file until the new one is whole. */
export async function saveGraph(ctx: Context, path: Path, f: Exportable, options: ExportGraphOptions): Promise<void> {
  const bytes = await exportGraph(ctx, f, options);
  await withNewFile('saveGraph', ctx, path, options.signal, (write) => write(bytes));
}

function checkName(name: string): void {
  // JavaScript would move a key that is a number to the front.
  if (!/^[a-z\d.][\w./>-]*$/i.test(name) || /^\d+$/.test(name))
    throw invalid(`${show(name)} cannot name a node. Begin with a letter, and go on with letters, digits and _ . / -`);
}

function checkExportable(ctx: Context, node: GraphNode): void {
  const { name } = node;
  checkEncodable(node);
  if (RECORDS.has(name) && isPluginOp(ctx, name))
    throw new StatusError(
      'UNIMPLEMENTED',
      `this ${name} is a plugin's op, not TensorFlow's. Write it in standard ops.`,
    );
}

function needsPieces({ name }: GraphNode): boolean {
  // TensorFlow's kernel may write zeros over its input before it reads that.
  if (name === 'MaxPoolGradGrad') return true;
  return RECORDS.get(name)?.composite === true && !WHOLE_COMPOSITES.includes(name);
}
