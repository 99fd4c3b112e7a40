// A node's attributes as plain values.
import { asBuffer } from '../../formats/protobuf/index.js';
import {
  decodeShape,
  decodeType,
  fromInt64,
  nameOfType,
  type AttrValue,
  type Int64,
  type ListValue,
  type NodeDef,
} from '../../formats/tensorflow/index.js';
import { StatusError, type Attrs } from '../../sdk/index.js';
import type { StoredTensor } from './stored-tensor.js';

/** Counts a tensor attribute among the graph's constants. */
type CountTensor = (attr: AttrValue) => StoredTensor;

const toText = (bytes: Uint8Array): string => asBuffer(bytes).toString();
const toNumber = (value: Int64 | undefined): number => Number(fromInt64(value));

function decodeList({ s = [], i = [], f = [], b = [], type = [] }: ListValue): Attrs[string] {
  return [...s.map(toText), ...i.map(toNumber), ...f, ...b.map(Number), ...type.map(decodeType)] as number[];
}

function decodeAttr(attr: AttrValue, name: string, countTensor: CountTensor): Attrs[string] {
  switch (attr.value) {
    case 'list':
      return decodeList(attr.list!);
    case 's':
      return toText(attr.s!);
    case 'i':
      return toNumber(attr.i);
    case 'f':
    case 'b':
      return attr[attr.value];
    case 'type':
      return decodeType(attr.type);
    case 'shape':
      return decodeShape(attr.shape);
    case 'tensor':
      return countTensor(attr).read();
    case 'func':
      return attr.func!.name;
    case 'placeholder':
      throw new StatusError('UNIMPLEMENTED', `attribute ${name} is a parameter of its function. Inline the function.`);
    case undefined:
      return [];
  }
}

/** Those whose names begin with `_` are notes of TensorFlow's own, and are left out. */
export function attrsOf({ op, attr }: NodeDef, countTensor: CountTensor): Attrs {
  // A loop's unused list of lists is still made. Only its use is refused.
  const isKept = (name: string): boolean => !name.startsWith('_') && !(op === 'EmptyTensorList' && isVariant(name));
  const isVariant = (name: string): boolean => nameOfType(attr[name].type) === 'variant';
  const entries = Object.entries(attr).filter(([name]) => isKept(name));
  return Object.fromEntries(entries.map(([name, value]) => [name, decodeAttr(value, name, countTensor)]));
}
