// TensorFlow's ops on lists and arrays of tensors, by name.
import { invalid, isTensor, type Attrs, type Context, type DType, type Tensor } from '../../../sdk/index.js';
import { zeros } from '../../../sdk/ops/index.js';
import { Constant } from '../../importer/index.js';
import { count } from '../rewrites/rewrite.js';
import { forward, numbersOf, share, tensorOf, type Value } from '../values.js';
import { concat, gather, onlyOf, read, scatter, split, write } from './access.js';
import { TensorArray, TensorList, type ListType, type PartialShape } from './list.js';

/** The inputs are borrowed. */
export type ListOp = (inputs: readonly Value[], attrs: Attrs, ctx: Context) => Value | Value[];

function listOf(value: Value): TensorList {
  if (value instanceof TensorList) return value;
  throw invalid('it takes a list of tensors. Feed the tensors that the list is made from, not the list.');
}

function arrayOf(value: Value): TensorArray {
  if (value instanceof TensorArray) return value;
  throw invalid("it takes a TensorArray's handle. Feed the tensors that are written to it, not the handle.");
}

const numberOf = (value: Value): number => onlyOf(numbersOf(value));
const int32 = (ctx: Context, value: number): Tensor => ctx.tensor(value, { dtype: 'int32' });

function lengthOf(value: Value): number {
  const length = numberOf(value);
  if (length >= 0) return length;
  throw invalid(`a list cannot have ${length} items.`);
}

/** A scalar, which is -1, stands for any shape. */
function shapeOf(value: Value): PartialShape {
  const spec = value instanceof Constant ? value.spec : isTensor(value) ? value : undefined;
  return spec?.shape.length === 0 ? undefined : numbersOf(value);
}

const typeOf = ({ element_dtype }: Attrs, shape: Value): ListType => ({
  dtype: element_dtype as DType,
  itemShape: shapeOf(shape),
});

/** What `fill` makes of a new list. */
function filled(list: TensorList, fill: (list: TensorList) => TensorList): TensorList {
  const result = fill(list);
  list.dispose();
  return result;
}

const scatterIntoNew: ListOp = ([rows, indices, shape, length], attrs, ctx) =>
  filled(new TensorList(ctx, typeOf(attrs, shape), length ? Math.max(numberOf(length), 0) : 0), (list) =>
    scatter(list, indices, tensorOf(ctx, rows), true),
  );

const LISTS: Record<string, ListOp> = {
  EmptyTensorList: ([shape, most], attrs, ctx) =>
    new TensorList(ctx, { ...typeOf(attrs, shape), maxLength: numberOf(most) }, 0),
  TensorListReserve: ([shape, length], attrs, ctx) => new TensorList(ctx, typeOf(attrs, shape), lengthOf(length)),
  TensorListFromTensor: ([rows, shape], attrs, ctx) => TensorList.of(typeOf(attrs, shape), share(tensorOf(ctx, rows))),
  TensorListScatter: scatterIntoNew,
  TensorListScatterV2: scatterIntoNew,
  TensorListSplit: ([x, shape, lengths], attrs, ctx) =>
    filled(new TensorList(ctx, typeOf(attrs, shape), 0), (list) => split(list, tensorOf(ctx, x), numbersOf(lengths))),

  TensorListLength: ([list], _, ctx) => int32(ctx, listOf(list).length),
  TensorListElementShape: ([list], { shape_type }, ctx) =>
    ctx.tensor(listOf(list).type.itemShape ?? -1, { dtype: shape_type as 'int32' }),
  TensorListGetItem: ([list, index, shape]) => read(listOf(list), index, shapeOf(shape)),
  TensorListGather: ([list, indices, shape]) => gather(listOf(list), indices, shapeOf(shape)),
  TensorListStack([given, shape], { num_elements = -1 }) {
    const list = listOf(given);
    if (num_elements === -1 || num_elements === list.length) return list.stack(shapeOf(shape));
    throw invalid(`it stacks ${num_elements as number} items, but the list has ${list.length}.`);
  },
  TensorListConcat: ([list], { element_shape }) => concat(listOf(list), element_shape as PartialShape),
  TensorListConcatV2: ([list, shape, leading]) => concat(listOf(list), shapeOf(shape), numbersOf(leading)),

  TensorListSetItem: ([list, index, item], { resize_if_index_out_of_bounds }, ctx) =>
    write(listOf(list), index, tensorOf(ctx, item), resize_if_index_out_of_bounds === true),
  TensorListScatterIntoExistingList: ([list, rows, indices], _, ctx) =>
    scatter(listOf(list), indices, tensorOf(ctx, rows), true),
  TensorListResize: ([list, length]) => listOf(list).with([], lengthOf(length)),
  TensorListPushBack([given, item], _, ctx) {
    const list = listOf(given);
    if (list.length === list.type.maxLength) throw invalid(`the list is full, with its ${list.length} items.`);
    return list.with([[list.length, share(tensorOf(ctx, item))]], list.length + 1);
  },
  TensorListPopBack([given, shape]) {
    const list = listOf(given);
    if (list.length === 0) throw invalid('the list is empty.');
    return [list.with([], list.length - 1), list.get(list.length - 1, shapeOf(shape))];
  },
  TensorListConcatLists([first, second]) {
    const [a, b] = [listOf(first), listOf(second)];
    const items = count(b.length).flatMap((i) => (b.shapeAt(i) ? [[a.length + i, b.get(i)] as const] : []));
    return a.with(items, a.length + b.length);
  },
};

/** An op that takes a handle, a position, a tensor and a flow, in some order, and gives the flow. */
function writing(change: (array: TensorArray, inputs: readonly Value[], ctx: Context) => TensorList): ListOp {
  return ([handle, ...inputs], _, ctx) => {
    const array = arrayOf(handle);
    array.list = change(array, inputs, ctx);
    return forward(inputs[2] ?? tensorOf(ctx, undefined));
  };
}

/** Each is the same in V2 and in V3, except that V2 makes no first flow. */
const ARRAYS: Record<string, ListOp> = {
  TensorArray([length], { dtype, element_shape, dynamic_size }, ctx) {
    const list = new TensorList(ctx, { dtype, itemShape: element_shape } as ListType, lengthOf(length));
    return [new TensorArray(list, dynamic_size === true), zeros(ctx, [])];
  },
  TensorArraySize: ([array], _, ctx) => int32(ctx, arrayOf(array).list.length),
  TensorArrayRead: ([array, index]) => read(arrayOf(array).list, index),
  TensorArrayGather: ([array, indices], { element_shape }) =>
    gather(arrayOf(array).list, indices, element_shape as PartialShape),
  TensorArrayConcat([array], attrs) {
    const rest = attrs.element_shape_except0 as PartialShape;
    return concat(arrayOf(array).list, rest && [-1, ...rest]);
  },
  TensorArrayWrite: writing(({ list, grows }, [index, item], ctx) => write(list, index, tensorOf(ctx, item), grows)),
  TensorArrayScatter: writing(({ list, grows }, [indices, rows], ctx) =>
    scatter(list, indices, tensorOf(ctx, rows), grows),
  ),
  TensorArraySplit: writing(({ list, grows }, [x, given], ctx) => {
    const lengths = numbersOf(given);
    if (lengths.length === list.length || (grows && lengths.length > list.length))
      return split(list, tensorOf(ctx, x), lengths);
    throw invalid(`it has ${lengths.length} lengths for an array of ${list.length} items.`);
  }),
  TensorArrayClose: () => [],
};

const OPS = new Map([
  ...Object.entries(LISTS),
  ...Object.entries(ARRAYS).flatMap(([name, op]) => ['V2', 'V3'].map((version) => [name + version, op] as const)),
]);

export const findListOp = (op: string): ListOp | undefined => OPS.get(op);
