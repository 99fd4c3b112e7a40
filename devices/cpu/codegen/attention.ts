// The work between attention's products, on a block of scores in the scratch space. Its rows are whole vectors.
import { loadValue } from './expression.js';
import { bitAnd, bitOr, F32, I32, Lanes, load, select, store, VECTOR_BYTES } from './lanes.js';
import { finishQuickExp, startQuickExp } from './math.js';
import { sumRow } from './softmax.js';
import { add, and, div, lt, op, renderModule, sub, type Code } from './wat.js';

export type MaskKind = 'bool' | 'float32' | undefined;

/** Widths are in bytes, and `scale` is a float's bits. */
export interface AttentionCode {
  /**
   * Turns a row of products into weights, of which only the first `seen` bytes can be other than zero. Writes to
   * `flag` whether the row sees any key; if not, all its weights are zero.
   */
  weigh(row: number, seen: number, width: number, scale: number, mask: number, flag: number): void;
  /** Turns the gradient of a row of weights into that of the products. */
  unweigh(row: number, weights: number, width: number, scale: number): void;
}

export function renderAttention(kind: MaskKind): Uint8Array {
  return renderModule({
    weigh(body) {
      const { row, seen, width, scale, mask, flag } = body.parameters('row', 'seen', 'width', 'scale', 'mask', 'flag');
      const [factor, peak] = [body.vector(I32.op('splat', scale)), body.vector(F32.constant(-Infinity))];
      const seesAny = body.vector(I32.constant(0));
      const score = (at: Code, visible?: Code) => {
        let value = F32.mul(load(add(row, at)), factor);
        if (kind) {
          const given = body.vector(loadValue(kind, add(mask, kind === 'bool' ? div(at, 4) : at), false));
          if (kind !== 'bool') value = F32.add(value, given);
          const allowed = kind === 'bool' ? given : F32.op('ne', given, -Infinity);
          visible = visible ? bitAnd(visible, allowed) : allowed;
        }
        visible &&= body.vector(visible);
        const kept = body.vector(visible ? select(visible, value, F32.constant(-Infinity)) : value);
        body.set(seesAny, visible ? bitOr(seesAny, visible) : I32.constant(-1));
        // A NaN that the maximum passes over still reaches the sum.
        body.set(peak, F32.op('pmax', peak, kept));
        body.emit(store(add(row, at), kept));
      };
      const end = body.int(and(seen, -VECTOR_BYTES));
      body.for(0, end, VECTOR_BYTES, (at) => score(at));
      body.if(lt(end, seen), () => {
        score(end, Lanes.below(sub(seen, end)));
        body.advance(end, VECTOR_BYTES);
      });
      body.set(end, op('select', end, 0, op('v128.any_true', seesAny)));
      body.emit(op('i32.store', flag, end));

      const largest = F32.fold(body, peak, (a, b) => F32.op('pmax', a, b));
      const exponential = (at: Code) => {
        const value = body.vector(finishQuickExp(body, startQuickExp(body, F32.sub(load(add(row, at)), largest))));
        body.emit(store(add(row, at), value));
        return value;
      };
      const share = body.vector(F32.op('div', 1, sumRow(body, end, exponential, 2)));
      body.for(0, end, VECTOR_BYTES, (at) => body.emit(store(add(row, at), F32.mul(load(add(row, at)), share))));
      body.for(end, width, VECTOR_BYTES, (at) => body.emit(store(add(row, at), F32.constant(0))));
    },

    unweigh(body) {
      const { row, weights, width, scale } = body.parameters('row', 'weights', 'width', 'scale');
      const [gradient, weight] = [row, weights].map((start) => (at: Code) => load(add(start, at)));
      const mean = sumRow(body, width, (at) => F32.mul(gradient(at), weight(at)), 4);
      const factor = body.vector(I32.op('splat', scale));
      body.for(0, width, VECTOR_BYTES, (at) =>
        body.emit(store(add(row, at), F32.mul(F32.mul(F32.sub(gradient(at), mean), weight(at)), factor))),
      );
    },
  });
}
