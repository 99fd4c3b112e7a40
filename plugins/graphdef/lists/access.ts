// Reads and writes that lists and arrays share. An index that a trace does not know works on the stacked items.
import { formatShape, invalid, type Context, type Shape, type Tensor } from '../../../sdk/index.js';
import * as ops from '../../../sdk/ops/index.js';
import { count } from '../rewrites/rewrite.js';
import { forAnyData, knownNumbersOf, numbersOf, share, tensorOf, untraceable, type Value } from '../values.js';
import { isFull, join, mergeShapes, TensorList, type PartialShape } from './list.js';

const tidy = <T>(ctx: Context, run: () => T): T => ctx.tidy(run, { spareDevices: true });
const isAllOf = ({ length }: TensorList, indices: readonly number[]): boolean =>
  indices.length === length && indices.every((index, i) => index === i);

export function onlyOf(numbers: readonly number[]): number {
  if (numbers.length === 1) return numbers[0];
  throw invalid(`an index or a length has ${numbers.length} elements. Give it one.`);
}

function gatherTraced(list: TensorList, indices: Value, shape: Shape, asked: PartialShape): Tensor {
  const { ctx } = list;
  return forAnyData(() => tidy(ctx, () => ops.gather(list.stack(asked), ops.reshape(tensorOf(ctx, indices), shape))));
}

export function read(list: TensorList, index: Value, asked?: PartialShape): Tensor {
  const known = knownNumbersOf(index);
  return known ? list.get(onlyOf(known), asked) : gatherTraced(list, index, [], asked);
}

export function gather(list: TensorList, indices: Value, asked: PartialShape): Tensor {
  const { ctx, type } = list;
  const known = knownNumbersOf(indices);
  if (!known) return gatherTraced(list, indices, [-1], asked);
  if (isAllOf(list, known)) return list.stack(asked);
  if (known.length === 0) return new TensorList(ctx, type, 0).stack(list.itemShape(asked));
  const shape = known.map((index) => list.shapeAt(index)).reduce(mergeShapes, asked);
  return tidy(ctx, () => join(known.map((index) => ops.expandDims(list.get(index, shape), 0))));
}

/** @param grows An index beyond the end makes the list longer. */
export function write(list: TensorList, index: Value, item: Tensor, grows: boolean): TensorList {
  const { ctx, type, length } = list;
  const known = knownNumbersOf(index);
  if (known) return list.with([[onlyOf(known), share(item)]], grows ? Math.max(length, known[0] + 1) : length);
  if (grows) throw untraceable('the length of a list depends on data.');
  const updated = (): Tensor => {
    // An update that is out of range would be moved inside, while a gather fails.
    const place = ops.gather(ops.range(ctx, 0, length), ops.reshape(tensorOf(ctx, index), []));
    const starts = ops.mul(place, Int32Array.of(1, ...item.shape.map(() => 0)));
    return ops.dynamicUpdateSlice(list.stack(item.shape), ops.expandDims(item, 0), starts);
  };
  return TensorList.of(
    type,
    forAnyData(() => tidy(ctx, updated)),
  );
}

export function scatter(list: TensorList, indices: Value, rows: Tensor, grows: boolean): TensorList {
  const places = numbersOf(indices);
  const length = grows ? places.reduce((most, index) => Math.max(most, index + 1), list.length) : list.length;
  const given = TensorList.of(list.type, share(rows));
  if (places.length !== given.length) throw invalid(`it has ${places.length} indices for ${given.length} items.`);
  if (length === given.length && isAllOf(given, places)) return given;
  const items = places.map((index, i) => [index, given.get(i)] as const);
  given.dispose();
  return list.with(items, length);
}

/** Pieces of `x` along its first axis, as the items of a list that has at least as many places. */
export function split(list: TensorList, x: Tensor, lengths: readonly number[]): TensorList {
  if (lengths.some((length) => length < 0) || lengths.reduce((sum, length) => sum + length, 0) !== x.shape[0])
    throw invalid(`its lengths do not add up to the first of ${formatShape(x.shape)}.`);
  let start = 0;
  const items = lengths.map((length, i) => [i, ops.stridedSlice(x, [start], [(start += length)])] as const);
  return list.with(items, Math.max(list.length, lengths.length));
}

/**
 * The items joined along their first axis, and each one's length on it.
 * @param leading Those lengths, for the items that were never set.
 */
export function concat(list: TensorList, asked: PartialShape, leading: readonly number[] = []): Tensor[] {
  const { ctx, type } = list;
  const stated = mergeShapes(type.itemShape, asked);
  const shapes = count(list.length).map((index) => list.shapeAt(index));
  if ([stated, ...shapes].some((shape) => shape?.length === 0)) throw invalid('scalars cannot be joined. Stack them.');
  const rest = [stated, ...shapes].map((shape): PartialShape => shape?.slice(1)).reduce(mergeShapes);
  return tidy(ctx, () => {
    const items = shapes.map((shape, index) => {
      const first = stated && stated[0] >= 0 ? stated[0] : (leading[index] ?? -1);
      return list.get(index, shape ?? (rest && [first, ...rest]));
    });
    const lengths = ctx.tensor(BigInt64Array.from(items, ({ shape }) => BigInt(shape[0])));
    if (items.length > 0) return [join(items), lengths];
    if (isFull(rest)) return [ops.zeros(ctx, [0, ...rest], type.dtype), lengths];
    throw invalid("the list is empty, and its items' shape is unknown. Give a full element_shape.");
  });
}
