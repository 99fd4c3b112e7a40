// A function of tensors as an ONNX model.
import {
  checkOptions,
  checkValue,
  invalid,
  option,
  printable,
  show,
  StatusError,
  type Context,
  type GraphNode,
} from '../../../sdk/index.js';
import { withNewFile, type Path } from '../../checkpoint/index.js';
import {
  CONTEXT,
  EXPORT_OPTIONS,
  freeze,
  graphsOf,
  prefixed,
  type Exportable,
  type ExportOptions,
} from '../../importer/index.js';
import { codec } from '../schema.js';
import { canTranslate, translate, type Records } from './translate.js';

export type ExportOnnxOptions = ExportOptions;

/**
 * Traces `f` for these inputs. Variables and captured tensors become initialisers, with the values that they have now.
 * The outputs of an object get its keys for names, and others `output`, `output_1` and so on.
 */
export async function exportOnnx(ctx: Context, f: Exportable, options: ExportOnnxOptions): Promise<Uint8Array> {
  const where = 'exportOnnx';
  checkValue(where, 'the first argument', ctx, CONTEXT);
  checkValue(where, 'the function', f, option.function);
  checkOptions(where, options, EXPORT_OPTIONS);
  codec.load(where);
  const records: Records = (op) => ctx.findOp(op);
  const needsPieces = (node: GraphNode): boolean =>
    node.kind !== 'copy' && !node.regions && !canTranslate(node, records);
  try {
    const frozen = await freeze(ctx, f, options, { name: 'ONNX', output: 'output', checkName, needsPieces });
    const graphs = graphsOf(frozen.graph);
    if (graphs.some(({ inputs, outputs }) => [...inputs, ...outputs].some(({ dtype }) => dtype === 'string')))
      throw new StatusError('UNIMPLEMENTED', 'string tensors cannot be written. Keep strings out of the function.');
    refuseAll(graphs.flatMap(({ nodes }) => nodes.filter(needsPieces)));
    return translate(frozen, records);
  } catch (cause) {
    throw prefixed(where, cause);
  }
}

/** Writes what `exportOnnx` gives. The path holds its old file until the new one is whole. */
export async function saveOnnx(ctx: Context, path: Path, f: Exportable, options: ExportOnnxOptions): Promise<void> {
  const bytes = await exportOnnx(ctx, f, options);
  await withNewFile('saveOnnx', ctx, path, options.signal, (write) => write(bytes));
}

function checkName(name: string): void {
  // JavaScript would move a key that is a number to the front.
  if (/^\d*$|\0|\p{Surrogate}/u.test(name))
    throw invalid(`${show(name)} cannot name an input or an output. Give text that is not a number.`);
}

function refuseAll(nodes: readonly GraphNode[]): void {
  if (nodes.length === 0) return;
  const calls = nodes.map(({ name, inputs }) => {
    const dtype = inputs.find(({ value }) => !value)?.dtype;
    return printable(name) + (dtype ? ` on ${dtype}` : '');
  });
  throw new StatusError(
    'UNIMPLEMENTED',
    `these ops cannot be written for ONNX, whole or in pieces: ${[...new Set(calls)].join(', ')}. ` +
      "Use other ops or dtypes there, or give a plugin's op a decompose or a scalar.",
    { op: nodes[0].name },
  );
}
