// Layer and RMS normalization of rows of float32, and their gradients. Each row is finished while it is in the cache.
import { F32, I32, load, storeRun } from './lanes.js';
import { sumRow } from './softmax.js';
import { add, call, div, mul, renderModule, type Body, type Code } from './wat.js';

export interface NormalizeCode {
  /**
   * `width` is in bytes, and `epsilon` is a float's bits. Forwards, `other` is the bias. Backwards, it is the upstream
   * gradient, and the rows' terms are added to `dScale` and `dBias`.
   */
  rows(
    rows: number,
    to: number,
    from: number,
    other: number,
    scale: number,
    width: number,
    epsilon: number,
    dScale: number,
    dBias: number,
  ): void;
}

const parametersOf = (body: Body) =>
  body.parameters('to', 'from', 'other', 'scale', 'width', 'epsilon', 'dScale', 'dBias');

/** @param centers Whether it subtracts each row's mean, and has a bias. */
export function renderNormalize(centers: boolean, isBackward: boolean): Uint8Array {
  return renderModule({
    row(body) {
      const { to, from, other, scale, width, epsilon, dScale, dBias } = parametersOf(body);
      type Row = (offset: Code) => Code;
      const [x, given, gain] = [from, other, scale].map((row) => (at: Code) => load(add(row, at)));
      const count = body.vector(F32.op('convert_i32x4_s', I32.op('splat', div(width, 4))));
      const meanOf = (row: Row) => body.vector(F32.op('div', sumRow(body, width, row, 4), count));
      const center = (row: Row): Row => {
        const mean = centers && meanOf(row);
        return (at) => body.vector(mean ? F32.sub(row(at), mean) : row(at));
      };
      const write = (address: Code, row: Row) => storeRun(body, 4, address, width, row);

      const centered = center(x);
      const square = (value: Code) => F32.mul(value, value);
      const variance = meanOf((at) => square(centered(at)));
      const factor = body.vector(F32.op('div', 1, F32.op('sqrt', F32.add(variance, I32.op('splat', epsilon)))));
      const normalized: Row = (at) => F32.mul(centered(at), factor);
      if (!isBackward)
        return write(to, (at) =>
          centers ? F32.mulAdd(normalized(at), gain(at), given(at)) : F32.mul(normalized(at), gain(at)),
        );

      const scaled: Row = (at) => F32.mul(given(at), gain(at));
      const [level, along] = [center(scaled), meanOf((at) => F32.mul(scaled(at), normalized(at)))];
      write(to, (at) => F32.mul(F32.sub(level(at), F32.mul(normalized(at), along)), factor));
      write(dScale, (at) => F32.mulAdd(given(at), normalized(at), load(add(dScale, at))));
      if (centers) write(dBias, (at) => F32.add(given(at), load(add(dBias, at))));
    },

    rows(body) {
      const [rows, named] = [body.parameter(), parametersOf(body)];
      const moving = Object.values(named).map((each, i) => [each, i < (isBackward ? 3 : 2)] as const);
      body.for(0, rows, 1, (row) =>
        body.emit(call('row', ...moving.map(([each, moves]) => (moves ? add(each, mul(row, named.width)) : each)))),
      );
    },
  });
}
