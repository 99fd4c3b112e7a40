// Max and average pooling, with their backward ops.
import { resolvePoolWindow, sizeOf, type WindowGeometry } from '../../../sdk/index.js';
import type { KernelTable, Plan, Value } from '../plan.js';
import type { Shader } from '../wgsl/shader.js';
import { BEST, fold, into, sumOf, type Fold, type Monoid } from './fold.js';
import { extremeOf, scoreOf } from './reduce.js';
import { forwards, pairOf } from './window.js';

/** Folds what `value` makes of each element `x` of each window, whose offset is `p.x`. */
function foldWindows(
  plan: Plan,
  window: WindowGeometry,
  image: Value,
  monoid: Monoid,
  value: string,
  finish: Fold['finish'],
): void {
  const { batch, rows, columns, channels } = window;
  const element: Fold['element'] = (shader) => {
    const { pixel, tap, inside, at } = forwards(shader, window, image);
    const count = shader.u32(channels);
    return {
      prepare: `let corner = ${pixel}(r / ${count}); let channel = r % ${count};`,
      locate: `let p = corner + ${tap}(j, channel); let x = ${at}(p);`,
      value: `select(${monoid.start}, ${value}, ${inside}(p))`,
    };
  };
  const results = batch * rows.output * columns.output * channels;
  fold(plan, { monoid, results, length: rows.size * columns.size, alongRows: false, element, finish });
}

/** Finishes with `total.y` as the offset of each window's first largest element. */
function findWinners(plan: Plan, window: WindowGeometry, x: Value, finish: Fold['finish']): void {
  // As in the reference kernel, the last NaN wins.
  const lastNaN = x.dtype === 'float32' ? '0x7f800001 + i32(j)' : undefined;
  foldWindows(plan, window, x, BEST, `vec2i(${scoreOf(x.dtype, 'x', lastNaN)}, p.x)`, finish);
}

/** A function from an output's (y, x) to the number of pixels in its window. */
function defineCount(shader: Shader, window: WindowGeometry): string {
  const [stride, before, size, input] = (['stride', 'before', 'size', 'input'] as const).map((member) =>
    pairOf(shader, window, member),
  );
  return shader.define(`(at: vec2i) -> f32 {
    let first = at * ${stride} - ${before};
    let covered = min(first + ${size}, ${input}) - max(first, vec2i());
    return f32(covered.x * covered.y);
  }`);
}

/** Sums, for each element `i` of the image, a `share` from each window that covers it: element `r`, at (`y`, `x`). */
function spreadBack(plan: Plan, window: WindowGeometry, output: Value, share: (shader: Shader) => string): void {
  const { rows, columns } = window;
  const shader = plan.shader();
  const [stride, before, size, pooled] = (['stride', 'before', 'size', 'output'] as const).map((member) =>
    pairOf(shader, window, member),
  );
  const [, height, width, channels] = output.shape.map((length) => shader.u32(length));
  const body = `let pixel = i / ${channels};
  let line = pixel / ${width};
  let image = line / ${height};
  let at = vec2i(vec2u(line - image * ${height}, pixel - line * ${width})) + ${before};
  let pooled = ${pooled};
  let first = max(at - ${size} + ${stride}, vec2i()) / ${stride};
  let last = min(at / ${stride}, pooled - 1);
  var total = ${sumOf(output.dtype).start};
  for (var y = first.x; y <= last.x; y++) {
    for (var x = first.y; x <= last.y; x++) {
      let r = (u32((i32(image) * pooled.x + y) * pooled.y + x) - pixel) * ${channels} + i;
      total += ${share(shader)};
    }
  }
  ${shader.write(output)}[i] = total;`;
  shader.forEach(sizeOf(output.shape), body, (8 * rows.size * columns.size) / (rows.stride * columns.stride));
}

export const POOLING_KERNELS: KernelTable = {
  MaxPool: (plan, { inputs: [x], attrs, outputs: [y] }) =>
    foldWindows(plan, resolvePoolWindow(x.shape, attrs), x, extremeOf('max', x.dtype), 'x', into(y)),

  MaxPoolGrad(plan, { inputs: [x, , dy], attrs, outputs: [dx] }) {
    const [window, winners] = [resolvePoolWindow(x.shape, attrs), plan.temporary('int32', dy.shape)];
    findWinners(plan, window, x, into(winners, 'total.y'));
    const zero = sumOf(x.dtype).start;
    spreadBack(
      plan,
      window,
      dx,
      (shader) => `select(${zero}, ${shader.read(dy)}[r], ${shader.read(winners)}[r] == i32(i))`,
    );
  },

  MaxPoolGradGrad: (plan, { inputs: [x, , dx], attrs, outputs: [dy] }) =>
    findWinners(plan, resolvePoolWindow(x.shape, attrs), x, (shader) =>
      into(dy, `${shader.read(dx)}[total.y]`)(shader),
    ),

  AvgPool(plan, { inputs: [x], attrs, outputs: [y] }) {
    const window = resolvePoolWindow(x.shape, attrs);
    foldWindows(plan, window, x, sumOf(x.dtype), 'x', (shader) => {
      const [, height, width, channels] = y.shape.map((length) => shader.u32(length));
      const at = `vec2i(vec2u(r / (${channels} * ${width}) % ${height}, r / ${channels} % ${width}))`;
      return into(y, `total / ${defineCount(shader, window)}(${at})`)(shader);
    });
  },

  AvgPoolGrad(plan, { inputs: [, dy], attrs, outputs: [dx] }) {
    const window = resolvePoolWindow(dx.shape, attrs);
    spreadBack(plan, window, dx, (shader) => `${shader.read(dy)}[r] / ${defineCount(shader, window)}(vec2i(y, x))`);
  },
};
