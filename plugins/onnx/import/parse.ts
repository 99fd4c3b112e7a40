// From bytes to a ModelProto, or to the reason why they are none.
import { fromInt64, type Int64 } from '../../../formats/tensorflow/index.js';
import { invalid, StatusError } from '../../../sdk/index.js';
import { formatOf, isText } from '../../importer/index.js';
import { codec, MAX_MODEL_BYTES, type GraphProto, type ModelProto } from '../schema.js';

export function damaged(fault: string): StatusError {
  return new StatusError('DATA_LOSS', `it is damaged: ${fault}. ${codec.remedy}`);
}

/** Values past 2^53 are rounded. In attributes they only stand for "to the end". */
export const toNumber = (value: Int64): number => Number(fromInt64(value));

export function checkFileSize(bytes: number): void {
  if (bytes <= MAX_MODEL_BYTES) return;
  const message = `it has ${bytes} bytes, but an ONNX file is under 2 GiB. Save its weights as external data.`;
  throw new StatusError('RESOURCE_EXHAUSTED', message);
}

/** The result's tensors are views of `bytes`. */
export function parseModel(bytes: Uint8Array): ModelProto & { readonly graph: GraphProto } {
  if (bytes.length === 0) throw damaged('it is empty');
  const other = formatOf(bytes);
  if (other && other.format !== 'an ONNX model')
    throw invalid(`it is ${other.format}, not a binary ONNX model. ${other.remedy ?? 'Give a .onnx file.'}`);
  if (isText(bytes)) throw invalid('it is text, not a binary ONNX model. Give a .onnx file.');
  // A model opens with its version, and a GraphDef with a node.
  if (bytes[0] === 0x0a)
    throw invalid(
      'it is not an ONNX model. If it is a frozen TensorFlow graph, load it with tensoryard/plugins/graphdef.',
    );
  const model = codec.decode<ModelProto>('ModelProto', 'its nodes', bytes);
  // The operator sets follow the graph, so a file that was cut between two fields lacks them.
  if (!model.graph || model.opset_import.length === 0)
    throw damaged(`it has no ${model.graph ? 'operator set' : 'graph'}, so it may be truncated`);
  return model as ModelProto & { readonly graph: GraphProto };
}
