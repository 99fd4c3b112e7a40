// Max and average pooling, with their backward ops.
import { resolvePoolWindow, sizeOf, type DType, type WindowGeometry } from '../../../sdk/index.js';
import type { KernelTable, Plan, Value } from '../plan.js';
import type { Shader } from '../shader.js';
import { fold, into, type Fold } from './fold.js';
import { monoidOf, scoresOf, sumOf, type Monoid } from './monoids.js';
import { axesOf, forwards } from './window.js';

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
  const scores = scoresOf(plan, x.dtype);
  const lastNaN = `rank_of(${plan.typeOf(x.dtype)}(infinity())) + 1 + i32(j)`;
  foldWindows(plan, window, x, scores.best, `${scores.best.type}(${scores.of('x', lastNaN)}, p.x)`, finish);
}

/** A function from an output's (y, x) to the number of pixels in its window. */
function defineCount(shader: Shader, window: WindowGeometry, dtype: DType): string {
  const covered = axesOf(shader, window).map(({ stride, before, size, input }, k) => {
    const first = `${'yx'[k]} * ${stride} - ${before}`;
    return `(min(${first} + ${size}, ${input}) - max(${first}, 0))`;
  });
  const type = shader.typeOf(dtype);
  return shader.define(`(y: i32, x: i32) -> ${type} { return ${type}(${covered.join(' * ')}); }`);
}

/** Sums, for each element `i` of the image, a `share` from each window that covers it: element `r`, at (`y`, `x`). */
function spreadBack(plan: Plan, window: WindowGeometry, output: Value, share: (shader: Shader) => string): void {
  const { rows, columns } = window;
  const shader = plan.shader();
  const [down, across] = axesOf(shader, window);
  const over = (name: string, at: string, { stride, before, size, output }: typeof down): string =>
    `for (var ${name} = max(${at} + ${before} - ${size} + ${stride}, 0) / ${stride}; ${name} <= min((${at} + ${before}) / ${stride}, ${output} - 1); ${name}++)`;
  const [, height, width, channels] = output.shape.map((length) => shader.u32(length));
  const body = `let pixel = i / ${channels};
  let line = pixel / ${width};
  let image = line / ${height};
  let row = i32(line - image * ${height});
  let column = i32(pixel - line * ${width});
  var total = ${sumOf(plan, output.dtype).start};
  ${over('y', 'row', down)} {
    ${over('x', 'column', across)} {
      let r = (u32((i32(image) * ${down.output} + y) * ${across.output} + x) - pixel) * ${channels} + i;
      total += ${share(shader)};
    }
  }
  ${shader.write(output)}[i] = total;`;
  shader.forEach(sizeOf(output.shape), body, (8 * rows.size * columns.size) / (rows.stride * columns.stride));
}

export const POOLING_KERNELS: KernelTable = {
  MaxPool: (plan, { inputs: [x], attrs, outputs: [y] }) =>
    foldWindows(plan, resolvePoolWindow(x.shape, attrs), x, monoidOf(plan, 'Max', x.dtype), 'x', into(y)),

  MaxPoolGrad(plan, { inputs: [x, , dy], attrs, outputs: [dx] }) {
    const [window, winners] = [resolvePoolWindow(x.shape, attrs), plan.temporary('int32', dy.shape)];
    findWinners(plan, window, x, into(winners, 'i32(total.y)'));
    const zero = sumOf(plan, x.dtype).start;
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
    foldWindows(plan, window, x, sumOf(plan, x.dtype), 'x', (shader) => {
      const [, height, width, channels] = y.shape.map((length) => shader.u32(length));
      const at = `i32(r / (${channels} * ${width}) % ${height}), i32(r / ${channels} % ${width})`;
      return into(y, `total / ${defineCount(shader, window, x.dtype)}(${at})`)(shader);
    });
  },

  AvgPoolGrad(plan, { inputs: [, dy], attrs, outputs: [dx] }) {
    const window = resolvePoolWindow(dx.shape, attrs);
    spreadBack(plan, window, dx, (shader) => `${shader.read(dy)}[r] / ${defineCount(shader, window, dx.dtype)}(y, x)`);
  },
};
