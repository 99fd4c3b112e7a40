// Cuts a matrix product into the pieces that threads take.
//
// A library's order of summation depends on the size of each call. So the pieces depend only on the shapes and the
// number of threads, never on which thread comes first, and neighbours are never joined.

/** `batches` products of [rows, depth] by [depth, columns]. */
export interface Product {
  readonly dtype: 'float32' | 'float64';
  readonly batches: number;
  readonly rows: number;
  readonly depth: number;
  readonly columns: number;
}

/** Into how many parts each axis is cut. */
export interface Cuts {
  readonly rows: number;
  readonly depth: number;
  readonly columns: number;
}

/** OpenBLAS makes some 32 float32 multiply-adds a nanosecond with AVX2, and packs about 4 cached elements. */
const PRODUCTS_PER_NS = 32;
const PACKED_PER_NS = 4;
/**
 * A piece packs its operands for itself, so each further cut packs one of them again, from beyond the core's own cache.
 * At 1024 cubed, a million such elements took OpenBLAS 0.3.21 from 0.7 to 1.5 ms of CPU time.
 */
const REPACKED_PER_NS = 1;
const CALL_NS = 1000;
/** Less is not worth handing to another thread. */
const MIN_PIECE_NS = 20_000;
// Several pieces for each thread even out unequal cores, if they are long and add little packing to the whole cost.
const MAX_PIECES_PER_THREAD = 4;
const MIN_EXTRA_PIECE_NS = 500_000;
const MAX_ADDED_PACKING = 0.012;
/** Cuts fall on multiples of this, so that only the last piece has the library's slower edges. */
const ALIGNMENT = 8;

/** Rough nanoseconds on one thread. */
export function costOf({ dtype, batches, rows, depth, columns }: Product): number {
  const elements = rows * depth + depth * columns + rows * columns;
  const each = (rows * depth * columns) / PRODUCTS_PER_NS + elements / PACKED_PER_NS;
  return batches * (CALL_NS + (dtype === 'float64' ? 2 : 1) * each);
}

/** Into how many pieces `cost` nanoseconds of work are cut, if no thread is to have more than one. */
export function piecesFor(cost: number, threads: number): number {
  return Math.max(1, Math.min(threads, Math.floor(cost / MIN_PIECE_NS)));
}

const gcd = (a: number, b: number): number => (b === 0 ? a : gcd(b, a % b));

/** The cuts into `wanted` pieces that move the fewest elements, and how many those are. */
function cheapestCuts({ batches, rows, depth, columns }: Product, wanted: number, weightOfA: number): [Cuts, number] {
  const pieces = batches >= MAX_PIECES_PER_THREAD * wanted ? 1 : wanted / gcd(wanted, batches);
  let [best, least] = [{ rows: 1, depth: 1, columns: 1 }, Infinity];
  for (let down = pieces; down >= 1; down--) {
    for (let across = Math.floor(pieces / down); across >= 1; across--) {
      const deep = pieces / (down * across);
      if (!Number.isInteger(deep) || down > rows || across > columns || deep > depth) continue;
      if (deep > 1 && batches > 1) continue;
      // Each further slice of the depth is cleared, written, read and added, and in a step of its own.
      const moved = across * weightOfA * rows * depth + down * depth * columns + 4 * (deep - 1) * rows * columns;
      if (moved < least) [best, least] = [{ rows: down, depth: deep, columns: across }, moved];
    }
  }
  return [best, batches * least];
}

/** @param weightOfA What an element of A costs to move, with one of B as 1. */
export function cutsOf(product: Product, threads: number, weightOfA: number): Cuts {
  const cost = costOf(product);
  const [cuts, moved] = cheapestCuts(product, piecesFor(cost, threads), weightOfA);
  for (let each = MAX_PIECES_PER_THREAD; threads > 1 && each > 1; each /= 2) {
    if (cost < each * threads * MIN_EXTRA_PIECE_NS) continue;
    const [finer, finerMoved] = cheapestCuts(product, each * threads, weightOfA);
    if ((finerMoved - moved) / REPACKED_PER_NS <= MAX_ADDED_PACKING * cost) return finer;
  }
  return cuts;
}

/** Where part `index` of `parts` begins. No part is empty if `parts` is at most `length`. */
export function edge(length: number, parts: number, index: number): number {
  if (index === parts) return length;
  const grain = length >= 4 * ALIGNMENT * parts ? ALIGNMENT : 1;
  return Math.floor((length * index) / parts / grain) * grain;
}
