// From bytes to a GraphDef message, or to the reason why they are none.
import { MAX_MESSAGE_BYTES, type GraphDef } from '../../formats/tensorflow/index.js';
import { invalid, StatusError } from '../../sdk/index.js';
import { formatOf, isText, type Format } from '../importer/index.js';
import { codec } from './codec.js';
import { Library } from './library.js';

/** With each call of a function counted as its body. */
const MAX_NODES = 1_000_000;
/** The version of GraphDef that TensorFlow 2.19 writes. */
export const GRAPH_VERSION = 2129;

export const FREEZE = 'Freeze the model with convert_variables_to_constants_v2, and write its GraphDef in binary.';

const REMEDIES: Partial<Record<Format, string>> = {
  'a GraphDef in text format': 'Write it in binary, with tf.io.write_graph(..., as_text=False).',
  'an ONNX model': 'Give a frozen TensorFlow graph, or load it with tensoryard/plugins/onnx.',
  'a NumPy array': 'Give a frozen TensorFlow graph.',
};

/** The tensors in its attributes are still encoded, for `StoredTensor` to read. */
export interface ParsedGraph extends Omit<GraphDef, 'library'> {
  readonly library: Library;
}

type DecodedGraph = Omit<GraphDef, 'library'> & { readonly library: { readonly function: Uint8Array[] } | null };

export function checkFileSize(bytes: number): void {
  if (bytes <= MAX_MESSAGE_BYTES) return;
  throw new StatusError('RESOURCE_EXHAUSTED', `it has ${bytes} bytes, but a GraphDef is under 2 GiB. Split the model.`);
}

export function checkNodeCount(count: number): void {
  if (count <= MAX_NODES) return;
  throw new StatusError('RESOURCE_EXHAUSTED', `the graph has over ${MAX_NODES} nodes, the limit. Split the model.`);
}

/** The result's tensors and functions are views of `bytes`. */
export function parseGraph(bytes: Uint8Array): ParsedGraph {
  if (bytes.length === 0) throw invalid(`it is empty. ${FREEZE}`);
  const other = formatOf(bytes);
  if (other)
    throw invalid(`it is ${other.format}, not a binary GraphDef. ${other.remedy ?? REMEDIES[other.format] ?? FREEZE}`);
  const fields = outline(bytes);
  checkNodeCount(fields.nodes);
  if (fields.ending === 'foreign' || (fields.ending === 'cut' && isText(bytes)))
    throw invalid(`it is ${isText(bytes) ? 'text, ' : ''}not a GraphDef. ${FREEZE}`);
  if (fields.ending === 'cut') {
    const message = `it is truncated: it ends in mid-field, after ${bytes.length} bytes and ${fields.nodes} whole nodes.`;
    throw new StatusError('DATA_LOSS', `${message} Copy or download it again.`);
  }
  const graph = codec.decode<DecodedGraph>('GraphDef', 'its nodes', bytes);
  if (graph.node.length === 0) throw invalid(`it has no nodes, so it is an empty graph or not a GraphDef. ${FREEZE}`);
  const needed = graph.versions?.min_consumer ?? 0;
  if (needed > GRAPH_VERSION) {
    const message = `it needs a reader of GraphDef version ${needed}, and this is ${GRAPH_VERSION}. Freeze it with TensorFlow 2.19.`;
    throw new StatusError('UNIMPLEMENTED', message);
  }
  return { node: graph.node, versions: graph.versions, library: new Library(graph.library?.function ?? []) };
}

/** Walks the outermost fields. That counts the nodes before any is built, and tells a cut file from a foreign one. */
function outline(bytes: Uint8Array): { nodes: number; ending: 'whole' | 'cut' | 'foreign' } {
  let [at, nodes] = [0, 0];
  const varint = (): number => {
    for (let value = 0, scale = 1; ; scale *= 128) {
      const byte = bytes[at++] ?? 0;
      if (byte < 128) return value + byte * scale;
      value += (byte - 128) * scale;
    }
  };
  while (at < bytes.length) {
    const tag = varint();
    const [field, isDelimited] = [Math.floor(tag / 8), tag % 8 === 2];
    const isKnown = field === 3 ? tag % 8 === 0 : isDelimited && field >= 1 && field <= 5;
    // A field that a later TensorFlow adds comes after the nodes.
    if (!isKnown && (nodes === 0 || !(isDelimited || tag % 8 === 0))) return { nodes, ending: 'foreign' };
    const length = varint();
    if (isDelimited) at += length;
    if (!(at <= bytes.length)) return { nodes, ending: isKnown ? 'cut' : 'foreign' };
    if (field === 1) nodes++;
  }
  return { nodes, ending: 'whole' };
}
