// Batches of products so small that B fits in a few vectors: nothing is packed, and each product is written out in full.
import { load, loadSplat, store, storePart, transpose, VECTOR_BYTES, type Lanes } from './lanes.js';
import { add, int, renderModule, times, type Body, type Code } from './wat.js';

/** The most rows, columns and depth. */
export const SMALL_SIDE = 8;

export interface SmallMatmulCode {
  /** `aStep` and `bStep` are the bytes from each matrix to the next. */
  multiply(c: number, a: number, aStep: number, b: number, bStep: number, batches: number): void;
}

/** The vectors of each row of B. Lanes past the last column hold whatever follows, and are never stored. */
function loadRows(body: Body, lanes: Lanes, b: Code, depth: number, columns: number, transposed: boolean): Code[][] {
  const { count, size } = lanes;
  const vectors = Math.ceil(columns / count);
  const vectorAt = (element: number) => body.vector(load(b, element * size));
  if (!transposed) return times(depth, (k) => times(vectors, (vector) => vectorAt(k * columns + vector * count)));
  const bands = times(vectors, (vector) => {
    const starts = times(count, (lane) => Math.min(vector * count + lane, columns - 1) * depth);
    const squareAt = (square: number) => starts.map((start) => vectorAt(start + square * count));
    return times(Math.ceil(depth / count), (square) => transpose(body, lanes, squareAt(square))).flat();
  });
  return times(depth, (k) => bands.map((band) => band[k]));
}

export function renderSmallMatmul(
  lanes: Lanes,
  rows: number,
  depth: number,
  columns: number,
  transposeA: boolean,
  transposeB: boolean,
): Uint8Array {
  const { size } = lanes;
  const width = columns * size;
  const [aRow, aDepth] = transposeA ? [size, rows * size] : [depth * size, size];
  return renderModule({
    multiply(body) {
      const { c, a, aStep, b, bStep, batches } = body.parameters('c', 'a', 'aStep', 'b', 'bStep', 'batches');
      body.for(0, batches, 1, () => {
        const bRows = loadRows(body, lanes, b, depth, columns, transposeB);
        for (let row = 0; row < rows; row++) {
          const splats = times(depth, (k) => body.vector(loadSplat(size, a, row * aRow + k * aDepth)));
          bRows[0].forEach((_, vector) => {
            const sum = splats.reduce(
              (total, splat, k) => lanes.mulAdd(splat, bRows[k][vector], total),
              lanes.constant(0),
            );
            const offset = vector * VECTOR_BYTES;
            if (offset + VECTOR_BYTES <= width) body.emit(store(c, sum, row * width + offset));
            else storePart(body, size, add(c, row * width + offset), sum, int(width - offset));
          });
        }
        body.advance(a, aStep);
        body.advance(b, bStep);
        body.advance(c, rows * width);
      });
    },
  });
}
