// Convolutions, as products with a matrix of patches that is never stored; and depthwise ones, as folds.
import { resolveWindow, sizeOf, type WindowGeometry } from '../../../sdk/index.js';
import type { Plan } from '../plan.js';
import type { Shader } from '../shader.js';
import { fold, type Fold } from './fold.js';
import { defineAt, matrix, type ProductKernel } from './matmul.js';
import { sumOf } from './monoids.js';
import { finishInto, multiplyInto, type Destination, type Operand } from './product.js';
import { backwards, forwards, type WindowReader } from './window.js';

const tapsOf = ({ rows, columns }: WindowGeometry): number => rows.size * columns.size;
const outputPixels = ({ batch, rows, columns }: WindowGeometry): number => batch * rows.output * columns.output;

/** The matrix `[pixels, taps * channels]`, or with `linesAreTaps` its transpose. */
function patches(readerIn: (shader: Shader) => WindowReader, channels: number, linesAreTaps = false): Operand {
  return {
    alongSteps: !linesAreTaps,
    reader(shader) {
      const { pixel, tap, at } = readerIn(shader);
      const count = shader.u32(channels);
      const forms = [`${pixel}(index)`, `${tap}(index / ${count}, index % ${count})`];
      const [line, step] = linesAreTaps ? forms.reverse() : forms;
      return {
        line: shader.define(`(batch: u32, index: u32) -> vec4<i32> { return ${line}; }`),
        step: shader.define(`(index: u32) -> vec4<i32> { return ${step}; }`),
        at,
      };
    },
  };
}

function sumInto(plan: Plan, to: Destination, length: number, element: Fold['element']): void {
  const { dtype, shape } = to.output;
  fold(plan, {
    monoid: sumOf(plan, dtype),
    results: sizeOf(shape),
    length,
    alongRows: false,
    element,
    finish: finishInto(to),
  });
}

export const CONVOLUTION_KERNELS: Readonly<Record<string, ProductKernel>> = {
  Conv2D(plan, { inputs: [x, filter], attrs }, to) {
    const window = resolveWindow(x.shape, filter.shape, attrs);
    const [depth, columns] = [tapsOf(window) * window.channels, filter.shape[3]];
    const a = patches((shader) => forwards(shader, window, x), window.channels);
    const b = matrix(filter, columns, depth, false);
    multiplyInto(plan, { batches: 1, rows: outputPixels(window), columns, depth, a, b }, to);
  },

  Conv2DBackpropInput(plan, { inputs: [, filter, dy], attrs }, to) {
    const window = resolveWindow(to.output.shape, filter.shape, attrs);
    const [, , channels, filters] = filter.shape;
    const b: Operand = {
      alongSteps: true,
      reader(shader) {
        const count = shader.u32(filters);
        return {
          line: shader.define(`(batch: u32, channel: u32) -> u32 { return channel * ${count}; }`),
          step: shader.define(
            `(k: u32) -> u32 { return k / ${count} * ${shader.u32(channels * filters)} + k % ${count}; }`,
          ),
          at: defineAt(shader, filter),
        };
      },
    };
    const a = patches((shader) => backwards(shader, window, dy), filters);
    const rows = sizeOf(to.output.shape.slice(0, 3));
    multiplyInto(plan, { batches: 1, rows, columns: channels, depth: tapsOf(window) * filters, a, b }, to);
  },

  Conv2DBackpropFilter(plan, { inputs: [x, , dy], attrs }, to) {
    const window = resolveWindow(x.shape, to.output.shape, attrs);
    const [depth, columns] = [outputPixels(window), dy.shape[3]];
    const a = patches((shader) => forwards(shader, window, x), window.channels, true);
    const b = matrix(dy, columns, depth, false);
    multiplyInto(plan, { batches: 1, rows: tapsOf(window) * window.channels, columns, depth, a, b }, to);
  },

  DepthwiseConv2dNative(plan, { inputs: [x, filter], attrs }, to) {
    const window = resolveWindow(x.shape, filter.shape, attrs);
    sumInto(plan, to, tapsOf(window), (shader) => {
      const { pixel, tap, at } = forwards(shader, window, x);
      const outputs = shader.u32(to.output.shape[3]);
      return {
        prepare: `let p = ${pixel}(r / ${outputs}); let own = r % ${outputs}; let channel = own / ${shader.u32(filter.shape[3])};`,
        value: `${at}(p + ${tap}(j, channel)) * ${shader.read(filter)}[j * ${outputs} + own]`,
      };
    });
  },

  DepthwiseConv2dNativeBackpropInput(plan, { inputs: [, filter, dy], attrs }, to) {
    const window = resolveWindow(to.output.shape, filter.shape, attrs);
    sumInto(plan, to, tapsOf(window) * filter.shape[3], (shader) => {
      const { pixel, tap, at } = backwards(shader, window, dy);
      const [channels, multiplier] = filter.shape.slice(2).map((size) => shader.u32(size));
      return {
        prepare: `let p = ${pixel}(r / ${channels}); let first = r % ${channels} * ${multiplier};`,
        locate: `let t = j / ${multiplier}; let own = first + j % ${multiplier};`,
        value: `${at}(p + ${tap}(t, own)) * ${shader.read(filter)}[t * ${channels} * ${multiplier} + own]`,
      };
    });
  },

  DepthwiseConv2dNativeBackpropFilter(plan, { inputs: [x, , dy], attrs }, to) {
    const window = resolveWindow(x.shape, to.output.shape, attrs);
    sumInto(plan, to, outputPixels(window), (shader) => {
      const { pixel, tap, at } = forwards(shader, window, x);
      const outputs = shader.u32(dy.shape[3]);
      return {
        prepare: `let own = r % ${outputs}; let t = ${tap}(r / ${outputs}, own / ${shader.u32(to.output.shape[3])});`,
        value: `${at}(${pixel}(j) + t) * ${shader.read(dy)}[j * ${outputs} + own]`,
      };
    });
  },
};
