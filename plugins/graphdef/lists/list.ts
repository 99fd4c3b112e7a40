// TensorFlow's lists and arrays of tensors.
import { formatShape, invalid, type Context, type DType, type Shape, type Tensor } from '../../../sdk/index.js';
import { concat, expandDims, stridedSlice, zeros } from '../../../sdk/ops/index.js';
import { fits } from '../../importer/index.js';
import { UNEVEN } from '../rewrites/rewrite.js';
import { share } from '../values.js';

/** With -1 for an unknown length. Undefined if the rank is unknown too. */
export type PartialShape = Shape | undefined;

export interface ListType {
  readonly dtype: DType;
  readonly itemShape: PartialShape;
  readonly maxLength?: number;
}

/** The most tensors that one op joins. */
const JOIN_LENGTH = 1024;

export function mergeShapes(a: PartialShape, b: PartialShape): PartialShape {
  if (!a || !b) return a ?? b;
  if (fits(a, b)) return a.map((length, i) => Math.max(length, b[i]));
  throw invalid(`the list's items would have the shapes ${formatShape(a)} and ${formatShape(b)}. Give them one shape.`);
}

export const isFull = (shape: PartialShape): shape is Shape => shape?.every((length) => length >= 0) === true;

/** Along their first axis. */
export function join(pieces: readonly Tensor[]): Tensor {
  if (pieces.length <= JOIN_LENGTH) return concat(pieces);
  const starts = [...pieces.keys()].filter((i) => i % JOIN_LENGTH === 0);
  return join(starts.map((start) => concat(pieces.slice(start, start + JOIN_LENGTH))));
}

/** A tensor that several stores may hold. */
interface Held {
  readonly tensor: Tensor;
  holders: number;
}

/** The items of a list and of its earlier versions. A place is filled only once, so each version sees what it saw. */
class Store {
  holders = 1;
  version = 0;
  readonly items = new Map<number, { readonly held: Held; readonly version: number }>();

  /** @param rows Its first `rowCount` rows are the first items, apart from those in `items`. */
  constructor(
    public length: number,
    readonly rows?: Held,
    readonly rowCount = 0,
  ) {}

  release(): void {
    if (--this.holders > 0) return;
    for (const held of [this.rows, ...[...this.items.values()].map(({ held }) => held)])
      if (held && --held.holders === 0) held.tensor.dispose();
  }
}

/** A value, which no op changes. A place that was never set reads as zeros. */
export class TensorList {
  readonly #store: Store;
  readonly #version: number;

  /** Takes over one hold on `store`. */
  constructor(
    readonly ctx: Context,
    readonly type: ListType,
    readonly length: number,
    store = new Store(length),
  ) {
    this.#store = store;
    this.#version = store.version;
  }

  /** Takes over `rows`, whose first axis is the list's. */
  static of(type: ListType, rows: Tensor): TensorList {
    const [length] = rows.shape;
    if (!(length >= 0)) throw invalid(length < 0 ? UNEVEN : 'a scalar has no items. Give a tensor with an axis.');
    mergeShapes(type.itemShape, rows.shape.slice(1));
    return new TensorList(rows.context, type, length, new Store(length, { tensor: rows, holders: 1 }, length));
  }

  /** It then takes one more `dispose`. */
  retain(): this {
    this.#store.holders++;
    return this;
  }

  dispose(): void {
    this.#store.release();
  }

  /** The shape of an item, if it was set. */
  shapeAt(index: number): PartialShape {
    const { rows, rowCount } = this.#store;
    return this.#heldAt(index)?.tensor.shape ?? (index < rowCount ? rows!.tensor.shape.slice(1) : undefined);
  }

  /** The shape that all items have, as far as it is known. Throws if they differ. */
  itemShape(asked?: PartialShape): PartialShape {
    const { rows, rowCount } = this.#store;
    const places = this.#places();
    const usesRows = places.filter((index) => index < rowCount).length < Math.min(rowCount, this.length);
    const shapes = places.map((index) => this.shapeAt(index));
    if (rows && (usesRows || this.length === 0)) shapes.push(rows.tensor.shape.slice(1));
    return [asked, ...shapes].reduce(mergeShapes, this.type.itemShape);
  }

  /** A new tensor. */
  get(index: number, asked?: PartialShape): Tensor {
    this.checkIndex(index);
    const held = this.#heldAt(index);
    if (held) return share(held.tensor);
    const { rows, rowCount } = this.#store;
    const shape = mergeShapes(this.shapeAt(index) ?? this.type.itemShape, asked);
    if (index < rowCount) return stridedSlice(rows!.tensor, [index], [index + 1], [1], { shrinkAxisMask: 1 });
    return this.#zeros([], isFull(shape) ? shape : this.itemShape(asked));
  }

  /** A new tensor of all the items. */
  stack(asked?: PartialShape): Tensor {
    const { ctx, length } = this;
    const { rows, rowCount } = this.#store;
    const shape = this.itemShape(asked);
    if (length === 0) return this.#zeros([0], shape);
    const stacked = (): Tensor => {
      const pieces: Tensor[] = [];
      let start = 0;
      for (const end of [...this.#places().sort((a, b) => a - b), length]) {
        const lastRow = Math.max(start, Math.min(end, rowCount));
        const isWhole = start === 0 && lastRow === rows?.tensor.shape[0];
        if (start < lastRow) pieces.push(isWhole ? rows.tensor : stridedSlice(rows!.tensor, [start], [lastRow]));
        if (lastRow < end) pieces.push(this.#zeros([end - lastRow], shape));
        if (end < length) pieces.push(expandDims(this.#heldAt(end)!.tensor, 0));
        start = end + 1;
      }
      return join(pieces);
    };
    return ctx.tidy(stacked, { spareDevices: true });
  }

  /** A new list, which has `length` places and takes over the items. */
  with(items: readonly (readonly [index: number, item: Tensor])[], length = this.length): TensorList {
    const { ctx, type } = this;
    const last = new Map(items);
    for (const [index, item] of items) {
      this.checkIndex(index, length);
      if (item.dtype !== type.dtype) throw invalid(`the list holds ${type.dtype}, and is given ${item.dtype}.`);
      mergeShapes(type.itemShape, item.shape);
      if (last.get(index) !== item) item.dispose();
    }
    let store = this.#store;
    const isNewest = this.#version === store.version;
    const uncovers = length > this.length && this.length < store.length;
    if (isNewest && !uncovers && !items.some(([index]) => store.items.has(index))) store.holders++;
    else store = this.#copy((index) => !last.has(index));
    const version = ++store.version;
    store.length = Math.max(store.length, length);
    for (const [index, tensor] of last) store.items.set(index, { held: { tensor, holders: 1 }, version });
    return new TensorList(ctx, type, length, store);
  }

  checkIndex(index: number, length = this.length): void {
    if (!(index >= 0 && index < length)) throw invalid(`index ${index} is out of range for a list of ${length} items.`);
  }

  #heldAt(index: number): Held | undefined {
    const item = this.#store.items.get(index);
    return item && item.version <= this.#version && index < this.length ? item.held : undefined;
  }

  /** Those of the items that were set one by one. */
  #places(): number[] {
    return [...this.#store.items.keys()].filter((index) => this.#heldAt(index));
  }

  #copy(isKept: (index: number) => boolean): Store {
    const { rows, rowCount } = this.#store;
    const store = new Store(this.length, rows, Math.min(rowCount, this.length));
    if (rows) rows.holders++;
    for (const index of this.#places().filter(isKept)) {
      const held = this.#heldAt(index)!;
      held.holders++;
      store.items.set(index, { held, version: 0 });
    }
    return store;
  }

  #zeros(leading: Shape, shape: PartialShape): Tensor {
    if (isFull(shape)) return zeros(this.ctx, [...leading, ...shape], this.type.dtype);
    const known = shape ? formatShape(shape) : 'unknown';
    throw invalid(
      `it reads a list where nothing was set, and the items' shape is ${known}. Give a full element_shape.`,
    );
  }
}

/** TensorFlow 1's array: a handle to a list that writes replace. Its `flow` values only put the ops in order. */
export class TensorArray {
  #list: TensorList;
  #holders = 1;

  /** @param grows A write beyond its end makes it longer. */
  constructor(
    list: TensorList,
    readonly grows: boolean,
  ) {
    this.#list = list;
  }

  /** Borrowed. One that is assigned is taken over. */
  get list(): TensorList {
    return this.#list;
  }

  set list(list: TensorList) {
    this.#list.dispose();
    this.#list = list;
  }

  /** It then takes one more `dispose`. */
  retain(): this {
    this.#holders++;
    return this;
  }

  dispose(): void {
    if (--this.#holders === 0) this.#list.dispose();
  }
}
