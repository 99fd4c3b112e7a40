// Softmax and its relatives over rows of float32, each row finished while it is in the cache.
import { clearWhere, F32, load, loadSplat, store, storeLow, storePart, storeRun, VECTOR_BYTES } from './lanes.js';
import { finishQuickExp, FLOAT32_FUNCTIONS, startQuickExp } from './math.js';
import { foldRow, lenientMonoidOf, monoidOf } from './reduce.js';
import { add, call, loadInt, min, mul, renderModule, sub, type Body, type Code, type Int } from './wat.js';

/** The cross-entropies write their gradient to `to`. */
export type SoftmaxKind = 'softmax' | 'logSoftmax' | 'crossEntropy' | 'sparseCrossEntropy';

export interface SoftmaxCode {
  /** `width` and `labelPitch` are in bytes. Sparse labels must be in range. */
  rows(to: number, from: number, rows: number, width: number, losses: number, labels: number, labelPitch: number): void;
}

/** Sums go by blocks of this many bytes, so that a long tail of small terms is not lost against a large one. */
const SUM_BLOCK = 2048;

export function sumRow(body: Body, width: Code, termAt: (offset: Code, partial?: Code) => Code, chains = 1): Code {
  const total = body.vector(F32.constant(0));
  body.for(0, width, SUM_BLOCK, (block) => {
    const bytes = body.int(min(sub(width, block), SUM_BLOCK));
    const term = (offset: Code, extra: number, partial?: Code) => termAt(body.int(add(block, offset, extra)), partial);
    body.set(total, F32.add(total, foldRow(body, F32, monoidOf('sum', F32), bytes, term, chains)));
  });
  return total;
}

export function renderSoftmax(kind: SoftmaxKind): Uint8Array {
  return renderModule({
    row(body) {
      const { to, from, width, loss, labels, next } = body.parameters('to', 'from', 'width', 'loss', 'labels', 'next');
      // A NaN that the maximum passes over still reaches the sum.
      const peak = foldRow(body, F32, lenientMonoidOf('max', F32), width, (at, extra) => load(add(from, at), extra));
      const shifted = (offset: Int, extra = 0) => F32.sub(load(add(from, offset), extra), peak);
      // Each turn finishes one vector and starts the next: two short chains overlap better than one long one.
      const started = startQuickExp(body, shifted(0));
      const total = sumRow(body, width, (offset, partial) => {
        // There is no prefetch instruction, but V8 keeps a load whose value is unused.
        body.int(loadInt(add(next, offset)));
        const value = body.vector(finishQuickExp(body, started));
        startQuickExp(body, shifted(offset, VECTOR_BYTES)).forEach((term, part) => body.set(started[part], term));
        if (kind === 'logSoftmax') return value;
        if (partial) storePart(body, 4, add(to, offset), value, partial);
        else body.emit(store(add(to, offset), value));
        return value;
      });
      const scale = body.vector(F32.op('div', 1, total));
      const probability = (offset: Code) => F32.mul(load(add(to, offset)), scale);
      if (kind === 'softmax') return storeRun(body, 4, to, width, probability);

      const logTotal = body.vector(FLOAT32_FUNCTIONS.log(body, total));
      if (kind === 'logSoftmax') return storeRun(body, 4, to, width, (offset) => F32.sub(shifted(offset), logTotal));

      const surprise = (offset: Code) => F32.sub(logTotal, shifted(offset));
      if (kind === 'crossEntropy') {
        const label = (offset: Code) => load(add(labels, offset));
        // A masked class has a log-probability of -Infinity, which must add nothing if its label is 0.
        const expected = sumRow(body, width, (offset) =>
          clearWhere(F32.op('eq', label(offset), 0), F32.mul(label(offset), surprise(offset))),
        );
        body.emit(storeLow(4, loss, expected));
        return storeRun(body, 4, to, width, (offset) => F32.sub(probability(offset), label(offset)));
      }
      const chosen = body.int(mul(loadInt(labels), 4));
      body.emit(storeLow(4, loss, surprise(chosen)));
      storeRun(body, 4, to, width, probability);
      body.emit(storeLow(4, add(to, chosen), F32.sub(loadSplat(4, add(to, chosen)), 1)));
    },

    rows(body) {
      const { to, from, rows, width } = body.parameters('to', 'from', 'rows', 'width');
      const { losses, labels, labelPitch } = body.parameters('losses', 'labels', 'labelPitch');
      body.for(0, rows, 1, (row) => {
        const [target, source] = [to, from].map((start) => add(start, mul(row, width)));
        const next = add(from, mul(min(add(row, 1), sub(rows, 1)), width));
        body.emit(
          call('row', target, source, width, add(losses, mul(row, 4)), add(labels, mul(row, labelPitch)), next),
        );
      });
    },
  });
}
