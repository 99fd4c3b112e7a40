// From bytes to a GraphDef message, or to the reason why they are none.
import { isUtf8 } from 'node:buffer';
import { asBuffer, MAX_MESSAGE_BYTES, type GraphDef } from '../../formats/tensorflow/index.js';
import { invalid, StatusError } from '../../sdk/index.js';
import { decodeMessage } from './decode.js';
import { Library } from './library.js';

/** With each call of a function counted as its body. */
const MAX_NODES = 1_000_000;
/** The version of GraphDef that TensorFlow 2.19 writes. */
export const GRAPH_VERSION = 2129;

export const FREEZE = 'Freeze the model with convert_variables_to_constants_v2, and write its GraphDef in binary.';

/** Patterns for the first bytes, read as Latin-1. */
const OTHER_FORMATS: readonly (readonly [RegExp, string, string?])[] = [
  [
    /^(\xef\xbb\xbf)?(\s|#[^\n]*\n)*(node|library|versions)\s*:?\s*[{<]/,
    'a GraphDef in text format',
    'Write it in binary, with tf.io.write_graph(..., as_text=False).',
  ],
  [/^version https:\/\/git-lfs/, 'a Git LFS pointer', 'Fetch the file itself with git lfs pull.'],
  [/^\s*\{\s*"/, 'JSON', 'Run a TF.js model through tensoryard/plugins/tfjs.'],
  [/^\s*<(!doctype|html)/i, 'a web page', 'Download the file itself.'],
  /* eslint-disable no-control-regex */
  [/^\x08\x01\x12|^saved_model_schema_version/, 'a SavedModel'],
  [/^\x08[\x02-\x1f][\x12\x1a\x28\x3a\x42]/, 'an ONNX model', 'Give a frozen TensorFlow graph.'],
  // Its MetaInfoDef opens with a list of ops, where a node opens with its name.
  [/^\n[\x80-\xff]*[\0-\x7f]\x12[\x80-\xff]*[\0-\x7f]\n/, "a MetaGraphDef, such as a checkpoint's .meta file"],
  [/^\x89HDF/, 'a Keras HDF5 file'],
  [/^PK\x03\x04/, 'a zip archive, such as a .keras file'],
  [/^\x1f\x8b/, 'compressed by gzip', 'Unpack it first.'],
  /* eslint-enable no-control-regex */
  [/^.{4}TFL3/s, 'a TensorFlow Lite model'],
  [/^\x93NUMPY/, 'a NumPy array', 'Give a frozen TensorFlow graph.'],
];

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
  const head = asBuffer(bytes).toString('latin1', 0, 4096);
  const [, format, remedy = FREEZE] = OTHER_FORMATS.find(([pattern]) => pattern.test(head)) ?? [];
  if (format) throw invalid(`it is ${format}, not a binary GraphDef. ${remedy}`);
  const fields = outline(bytes);
  checkNodeCount(fields.nodes);
  if (fields.ending === 'foreign' || (fields.ending === 'cut' && isText(bytes)))
    throw invalid(`it is ${isText(bytes) ? 'text, ' : ''}not a GraphDef. ${FREEZE}`);
  if (fields.ending === 'cut') {
    const message = `it is truncated: it ends in mid-field, after ${bytes.length} bytes and ${fields.nodes} whole nodes.`;
    throw new StatusError('DATA_LOSS', `${message} Copy or download it again.`);
  }
  const graph = decodeMessage<DecodedGraph>('GraphDef', 'its nodes', bytes);
  if (graph.node.length === 0) throw invalid(`it has no nodes, so it is an empty graph or not a GraphDef. ${FREEZE}`);
  const needed = graph.versions?.min_consumer ?? 0;
  if (needed > GRAPH_VERSION) {
    const message = `it needs a reader of GraphDef version ${needed}, and this is ${GRAPH_VERSION}. Freeze it with TensorFlow 2.19.`;
    throw new StatusError('UNIMPLEMENTED', message);
  }
  return { node: graph.node, versions: graph.versions, library: new Library(graph.library?.function ?? []) };
}

function isText(bytes: Uint8Array): boolean {
  const head = bytes.subarray(0, 4096);
  return head.length > 8 && head.every((byte) => byte >= 32 || (byte >= 9 && byte <= 13)) && isUtf8(bytes);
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
