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
  checkShape,
  checkValue,
  invalid,
  isTensor,
  option,
  shortName,
  show,
  StatusError,
  type Context,
  type Graph,
  type GraphConstant,
  type GraphNode,
  type HostTensor,
  type Tensor,
  type TensorSpec,
  type WaitOptions,
} from '../../sdk/index.js';
import { zeros } from '../../sdk/ops/index.js';
import { withNewFile, type Path } from '../checkpoint/index.js';
import { CONTEXT, prefixed, withPieces } from '../importer/index.js';
import { CHECK } from './checks.js';

import { checkFileSize, GRAPH_VERSION } from './parse.js';
import { isPluginOp } from './plan.js';

export interface ExportGraphOptions extends WaitOptions {
  /** The function's arguments in order, by the names of their placeholders. A tensor gives its dtype and shape. */
  readonly inputs: Readonly<Record<string, TensorSpec>>;
  /** `keep` writes where each op was placed into its `device` field. Default: `clear`. */
  readonly devices?: 'keep' | 'clear';
}

/** The outputs of an object get its keys for names, and others `Identity`, `Identity_1` and so on. */
export type Exportable = (...inputs: Tensor[]) => Tensor | readonly Tensor[] | Readonly<Record<string, Tensor>>;

const OPTIONS = {
  inputs: option.required(
    option.rule(
      "an object such as { x: { dtype: 'float32', shape: [1, 784] } }",
      (value) =>
        option.object.accepts(value) && Object.values(value as object).every((spec) => option.object.accepts(spec)),
    ),
  ),
  devices: option.oneOf('keep', 'clear'),
  signal: option.signal,
};

let encoder: MessageCodec<GraphDef> | undefined;

/** Traces `f` for these inputs. Variables and captured tensors become constants, with the values that they have now. */
export async function exportGraph(ctx: Context, f: Exportable, options: ExportGraphOptions): Promise<Uint8Array> {
  const where = 'exportGraph';
  checkValue(where, 'the first argument', ctx, CONTEXT);
  checkValue(where, 'the function', f, option.function);
  checkOptions(where, options, OPTIONS);
  const { encode } = (encoder ??= loadSchema(where)<GraphDef>('GraphDef'));
  const { inputs, devices, signal } = options;
  const inputNames = Object.keys(inputs);
  let outputNames: string[] = [];
  using traced = ctx.fn(
    (...args: Tensor[]) => {
      const results = namedResults(f(...args));
      outputNames = results.map(([name]) => name);
      return results.map(([, tensor]) => tensor);
    },
    { fuse: false },
  );
  try {
    const { graph, reads } = ctx.detached(() =>
      ctx.tidy(() => {
        const args = Object.entries(inputs).map(([name, { dtype, shape }]) =>
          zeros(ctx, Int32Array.from(checkShape(shape, `the shape of ${name}`)), dtype),
        );
        const whole = ctx.device('CPU:0', () => traced.graph(...args));
        checkNames([...inputNames, ...outputNames]);
        for (const node of whole.nodes) checkExportable(ctx, node);
        return withPieces(ctx, whole, args, needsPieces, (pieces) => freeze(ctx, pieces, signal));
      }),
    );
    const constants = new Map(await reads);
    const deviceOf = devices === 'keep' ? ({ device }: GraphNode): string => device : undefined;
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

function namedResults(result: unknown): [string, Tensor][] {
  const list: unknown = isTensor(result) ? [result] : result;
  const named: [string, unknown][] = Array.isArray(list)
    ? list.map((tensor, i) => [i === 0 ? 'Identity' : `Identity_${i}`, tensor])
    : Object.entries(list ?? {});
  if (named.length > 0 && named.every(([, tensor]) => isTensor(tensor))) return named as [string, Tensor][];
  throw invalid(
    `the function returned ${show(result)}. Return a tensor, or an array or object of them, without awaiting.`,
  );
}

function checkNames(names: readonly string[]): void {
  names.forEach((name, i) => {
    // JavaScript would move a key that is a number to the front.
    if (!/^[a-z\d.][\w./>-]*$/i.test(name) || /^\d+$/.test(name))
      throw invalid(
        `${show(name)} cannot name a node. Begin with a letter, and go on with letters, digits and _ . / -`,
      );
    if (names.indexOf(name) !== i) throw invalid(`${show(name)} names both an input and an output. Rename one.`);
  });
}

function checkExportable(ctx: Context, node: GraphNode): void {
  const { name } = node;
  if (node.kind === 'pack' || node.kind === 'unpack')
    throw new StatusError(
      'UNIMPLEMENTED',
      `TensorFlow has no tensors with parts, and the function has one on ${shortName(node.device)}. Trace the function on one device.`,
    );
  checkEncodable(node);
  if (usesVariable(node) && name !== 'ReadVariableOp')
    throw new StatusError(
      'UNIMPLEMENTED',
      `the function changes a variable (${name}), but a frozen graph has none. Return the new value instead.`,
    );
  if (RECORDS.has(name) && isPluginOp(ctx, name))
    throw new StatusError(
      'UNIMPLEMENTED',
      `this ${name} is a plugin's op, not TensorFlow's. Write it in standard ops.`,
    );
}

/** The graph without its reads of variables, and the values of those and of its constants, by id. */
function freeze(
  ctx: Context,
  { inputs, nodes, outputs, constants }: Graph & { readonly constants: readonly GraphConstant[] },
  signal: AbortSignal | undefined,
): { graph: Graph; reads: Promise<[number, HostTensor][]> } {
  const tensors = new Map(constants.map(({ id, tensor }) => [id, tensor]));
  for (const node of nodes.filter(usesVariable))
    tensors.set(node.outputs[0].id, ctx.execute('ReadVariableOp', [tensors.get(node.inputs[0].id)!])[0]);
  // A loaded graph's assertion becomes TensorFlow's own again, which the outputs wait for.
  const kept = nodes
    .filter((node) => !usesVariable(node))
    .map((node) => {
      if (node.name !== CHECK) return node;
      tensors.set(node.outputs[0].id, ctx.tensor(true));
      return { ...node, name: 'Assert', outputs: [] };
    });
  const read = async ([id, tensor]: [number, Tensor]): Promise<[number, HostTensor]> => [
    id,
    { dtype: tensor.dtype, shape: tensor.shape, data: await tensor.data({ signal, bits: true }) },
  ];
  const reads = Promise.all([...tensors].filter(([, tensor]) => !isHandle(tensor)).map(read));
  return { graph: { inputs, nodes: kept, outputs }, reads };
}

function usesVariable({ inputs, outputs }: GraphNode): boolean {
  return [...inputs, ...outputs].some(isHandle);
}

function isHandle({ dtype }: TensorSpec): boolean {
  return dtype === 'resource';
}

function needsPieces({ name }: GraphNode): boolean {
  // TensorFlow's kernel may write zeros over its input before it reads that.
  if (name === 'MaxPoolGradGrad') return true;
  return RECORDS.get(name)?.composite === true && !WHOLE_COMPOSITES.includes(name);
}
