// Tells what a file is from its first bytes, so that one of the wrong kind is refused by name.
import { isUtf8 } from 'node:buffer';
import { asBuffer } from '../../formats/protobuf/index.js';

/** Patterns for the first bytes, read as Latin-1, and what to do whichever model was wanted. */
const FORMATS = [
  [/^(\xef\xbb\xbf)?(\s|#[^\n]*\n)*(node|library|versions)\s*:?\s*[{<]/, 'a GraphDef in text format'],
  [/^(\xef\xbb\xbf)?[\s<]*ir_version\s*:/, 'an ONNX model in text format'],
  [/^version https:\/\/git-lfs/, 'a Git LFS pointer', 'Fetch the file itself with git lfs pull.'],
  [/^\s*\{\s*"/, 'JSON', 'Run a TF.js model through tensoryard/plugins/tfjs.'],
  [/^\s*<(!doctype|html)/i, 'a web page', 'Download the file itself.'],
  /* eslint-disable no-control-regex */
  [/^\x08\x01\x12|^saved_model_schema_version/, 'a SavedModel'],
  [/^\x08[\x02-\x1f][\x12\x1a\x22\x28\x32\x3a\x42]/, 'an ONNX model'],
  // Its MetaInfoDef opens with a list of ops, where a node opens with its name.
  [/^\n[\x80-\xff]*[\0-\x7f]\x12[\x80-\xff]*[\0-\x7f]\n/, "a MetaGraphDef, such as a checkpoint's .meta file"],
  [/^\x89HDF/, 'a Keras HDF5 file'],
  [/^PK\x03\x04/, 'a zip archive, such as a .keras file or a PyTorch checkpoint'],
  [/^\x1f\x8b/, 'compressed by gzip', 'Unpack it first.'],
  /* eslint-enable no-control-regex */
  [/^.{4}TFL3/s, 'a TensorFlow Lite model'],
  [/^.{4}ORTM/s, "a model in ONNX Runtime's .ort format", 'Use the .onnx file that it was made from.'],
  [/^[^\n].{3}\0{4}\{"/s, 'a safetensors file, which holds weights and no graph'],
  [/^GGUF/, 'a GGUF file'],
  [/^\x93NUMPY/, 'a NumPy array'],
] as const;

export type Format = (typeof FORMATS)[number][1];

/** Undefined for a binary GraphDef, which has no signature, and for what is not known. */
export function formatOf(bytes: Uint8Array): { readonly format: Format; readonly remedy?: string } | undefined {
  const head = asBuffer(bytes).toString('latin1', 0, 4096);
  const found = FORMATS.find(([pattern]) => pattern.test(head));
  return found && { format: found[1], remedy: found[2] };
}

export function isText(bytes: Uint8Array): boolean {
  const head = bytes.subarray(0, 4096);
  return head.length > 8 && head.every((byte) => byte >= 32 || (byte >= 9 && byte <= 13)) && isUtf8(bytes);
}
