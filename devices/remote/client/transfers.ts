// Moves tensors up, down and across. Large ones go in pieces: asked for 2 GiB in one message, a server aborts.
import * as wire from '../../../formats/tensorflow/index.js';
import {
  allocate,
  bytesOf,
  bytesPerElement,
  copyOf,
  sizeOf,
  StatusError,
  type DType,
  type HostTensor,
  type TensorData,
  type TensorSpec,
} from '../../../sdk/index.js';
import { addAndWait, barrier, lengths, itemOf, viewOf } from './ops.js';
import type { DeviceQueue } from './queue.js';
import { encodeHead } from './request.js';
import { QueueItem, Value } from './queue-item.js';

/** Small enough that each call meets its deadline on a slow link, and that its copies stay in the allocator's hands. */
const PIECE_BYTES = 8 << 20;
const PEER_PIECE_BYTES = 256 << 20;
/** Pieces count for this many times their size, so that each gets a call of its own. */
const WEIGHT = 8;
const MAX_STRING_BYTES = 2 ** 29;
const STRING_OVERHEAD = 8;

type Range = readonly [start: number, end: number, bytes: number];

function evenRanges(spec: TensorSpec, pieceBytes: number): Range[] {
  const [size, width] = [sizeOf(spec.shape), bytesPerElement(spec.dtype)];
  const each = pieceBytes / width;
  return Array.from({ length: Math.max(1, Math.ceil(size / each)) }, (_, i) => {
    const end = Math.min(size, (i + 1) * each);
    return [i * each, end, (end - i * each) * width];
  });
}

function stringRanges(sizes: ArrayLike<number>): Range[] {
  const ranges: Range[] = [];
  let [start, bytes] = [0, 0];
  for (let i = 0; i < sizes.length; i++) {
    if (sizes[i] < 0 || sizes[i] > MAX_STRING_BYTES)
      throw new StatusError('RESOURCE_EXHAUSTED', `element ${i} is longer than a JavaScript string can be.`);
    if (bytes > 0 && bytes + sizes[i] > PIECE_BYTES) {
      ranges.push([start, i, bytes]);
      [start, bytes] = [i, 0];
    }
    bytes += sizes[i] + STRING_OVERHEAD;
  }
  return [...ranges, [start, sizes.length, bytes]];
}

const type = (dtype: DType): wire.AttrValue => ({ type: wire.encodeType(dtype) });

function queued(item: QueueItem, settings?: Partial<QueueItem>): Value {
  item.queue.add(Object.assign(item, settings));
  return item.outputs[0];
}

/** Concatenates the pieces, and releases them. */
function join(op: string, pieces: readonly Value[], size: number): Value {
  if (pieces.length === 1) return pieces[0];
  const [{ queue, dtype }] = pieces;
  const head = encodeHead('ConcatV2', { T: type(dtype), N: { i: pieces.length }, Tidx: type('int64') }, queue.name);
  const whole = queued(itemOf(queue, op, head, [...pieces, lengths([0], [])], [{ dtype, shape: [size] }]));
  for (const piece of pieces) piece.release();
  return whole;
}

/** One item for each range of `value`, not queued yet, which `use` must queue. */
function eachPiece<T>(
  op: string,
  value: Value,
  ranges: readonly Range[],
  use: (item: QueueItem, range: Range) => T,
): T[] {
  const { queue, dtype, shape } = value;
  const flat = viewOf(value, [sizeOf(shape)]);
  const head = encodeHead('Slice', { T: type(dtype), Index: type('int64') }, queue.name);
  const results = ranges.map((range) => {
    const [start, end] = range;
    return use(
      itemOf(queue, op, head, [flat, lengths([start]), lengths([end - start])], [{ dtype, shape: [end - start] }]),
      range,
    );
  });
  flat.release();
  return results;
}

export function upload(queue: DeviceQueue, tensor: HostTensor): Value {
  const { dtype, data } = tensor;
  const ranges = Array.isArray(data)
    ? stringRanges(data.map((text) => Buffer.byteLength(text)))
    : evenRanges(tensor, PIECE_BYTES);
  const pieces = ranges.map(([start, end, bytes]) => {
    const slice = (): TensorData => (Array.isArray(data) ? data.slice(start, end) : data.subarray(start, end));
    const piece = ranges.length === 1 ? tensor : { dtype, shape: [end - start], data: slice() };
    const item = new QueueItem(queue, 'CopyIn', [], [new Value(queue, dtype, piece.shape)], (writer, { id }) =>
      writer.item({ send_tensor: { op_id: id, tensors: [wire.encodeTensor(piece)], device_name: queue.name } }),
    );
    return queued(item, { bytes, weight: bytes * WEIGHT });
  });
  return join('CopyIn', pieces, data.length);
}

/** The data goes from task to task, not through the client. */
export function copy(queue: DeviceQueue, source: Value): Value {
  const head = encodeHead('Identity', { T: type(source.dtype) }, queue.name);
  const pull = (piece: Value): Value =>
    queued(itemOf(queue, 'Copy', head, [piece], [piece]), { kind: 'pull', weight: bytesOf(piece) });
  const ranges = evenRanges(source, PEER_PIECE_BYTES);
  if (ranges.length === 1) return pull(source);
  const pieces = eachPiece('Copy', source, ranges, (item) => {
    const piece = queued(item);
    const pulled = pull(piece);
    piece.release();
    return pulled;
  });
  return join('Copy', pieces, sizeOf(source.shape));
}

/** The values, in memory of their own. With a `size` of 0 it only waits for them. */
export async function download(value: Value, size: number): Promise<TensorData> {
  const { queue, dtype } = value;
  if (value.evicted) return size === 0 ? allocate(dtype, 0) : copyOf(dtype, value.evicted);
  if (size === 0) return barrier(queue, value).then(() => allocate(dtype, 0));
  value.refs++;
  try {
    const ranges = dtype === 'string' ? stringRanges(await stringSizes(value)) : evenRanges(value, PIECE_BYTES);
    const data = allocate(dtype, sizeOf(value.shape));
    const fetch = (item: QueueItem, [start, , bytes]: Range): Promise<void> => {
      const onReply: QueueItem['onReply'] = ({ tensor: [proto] }) => {
        const piece = wire.decodeTensor(proto).data;
        if (Array.isArray(piece)) piece.forEach((text, i) => (data[start + i] = text));
        else (data as Float32Array).set(piece as Float32Array, start);
      };
      return addAndWait(
        Object.assign(item, { kind: 'fetch', outputs: [], isOptional: true, weight: bytes * WEIGHT, onReply }),
      );
    };
    if (ranges.length > 1) await Promise.all(eachPiece('CopyOut', value, ranges, fetch));
    else
      await fetch(
        itemOf(queue, 'CopyOut', encodeHead('Identity', { T: type(dtype) }, queue.name), [value], []),
        ranges[0],
      );
    return data;
  } finally {
    value.release();
  }
}

/** A string tensor's shape says nothing of its size. */
async function stringSizes(value: Value): Promise<Int32Array> {
  const { queue, shape } = value;
  const head = encodeHead('StringLength', {}, queue.name);
  const sizes = queued(itemOf(queue, 'CopyOut', head, [value], [{ dtype: 'int32', shape }]), { isOptional: true });
  try {
    return (await download(sizes, sizeOf(shape))) as Int32Array;
  } finally {
    sizes.release();
  }
}
