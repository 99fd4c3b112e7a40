// The codec of GraphDefs.
import { CORE } from '../../formats/tensorflow/index.js';
import { Codec } from '../importer/index.js';

/** Tensors and functions stay as views of the file until they are needed, since they can be most of it. */
const SCHEMA = `
${CORE.replace('TensorProto tensor = 8', 'bytes tensor = 8').replace('repeated FunctionDef', 'repeated bytes')}
message FunctionName {
  message Signature { string name = 1; }
  Signature signature = 1;
}`;

export const codec = new Codec(SCHEMA, 'a GraphDef', 'Use another copy, or freeze the model again.');
