// The inner loops of a depthwise convolution: a few pixels by a few vectors of channels, summed in registers.
import { times } from '../codegen/wat.js';
import type { DepthwiseCode } from '../kernels/tiles.js';
import { Assembler, at } from './assembler.js';
import { idOf, type Linker } from './linker.js';
import { LANES, linesFrom } from './routines.js';

/** With two vectors of channels, their sums and weights take 14 of the 16 registers. */
const PIXELS = 6;
const BYTES = 4 * LANES;

/** `groups` groups of `pixels` pixels, and of each `bands` bands of `vectors` vectors from byte `channel` on. */
export function depthwiseRoutine(pixels: number, vectors: number): Uint8Array {
  const sum = (pixel: number, vector: number) => vectors + pixel * vectors + vector;
  return Assembler.routine(false, (x) => {
    const { to, from, weights, pixelBytes, pixelStep } = x.parameters(
      'to',
      'from',
      'weights',
      'pixelBytes',
      'pixelStep',
    );
    const { lines, lineStep, taps, tapStep, weightGap } = x.parameters(
      'lines',
      'lineStep',
      'taps',
      'tapStep',
      'weightGap',
    );
    const { groups, channel, bands } = x.parameters('groups', 'channel', 'bands');
    const [target, source, step] = [x.pointer(to), x.pointer(from), x.copy(pixelStep)];
    x.repeat(groups, () => {
      const offset = x.copy(channel);
      x.repeat(bands, () => {
        const [line, weight] = [x.copy(source), x.pointer(weights)];
        for (const pointer of [line, weight]) x.add(pointer, offset);
        times(pixels * vectors, (i) => x.clear(vectors + i));
        x.repeat(lines, () => {
          const inputs = linesFrom(x, line, step, pixels);
          x.repeat(taps, () => {
            times(vectors, (v) => x.load(v, at(weight, v * BYTES)));
            times(pixels, (p) => times(vectors, (v) => x.vector('mulAdd', sum(p, v), v, inputs.at(p, v * BYTES))));
            inputs.advance(tapStep);
            x.add(weight, pixelBytes);
          });
          x.add(line, lineStep);
          x.add(weight, weightGap);
        });
        const place = x.copy(target);
        x.add(place, offset);
        times(pixels, (p) => {
          times(vectors, (v) => x.store(at(place, v * BYTES), sum(p, v)));
          x.add(place, pixelBytes);
        });
        x.advance(offset, vectors * BYTES);
      });
      times(pixels, () => {
        x.add(target, pixelBytes);
        x.add(source, step);
      });
    });
  });
}

export function depthwiseOf(link: Linker): DepthwiseCode {
  return {
    lanes: LANES,
    run(to, from, weights, width, { pixelBytes, pixelStep, lineStep, tapStep, size }, lines, taps) {
      const pairs = Math.floor(pixelBytes / (2 * BYTES));
      for (let done = 0; done < width;) {
        const pixels = Math.min(PIXELS, width - done);
        const groups = Math.floor((width - done) / pixels);
        const call = (vectors: number, channel: number, bands: number): void =>
          link(idOf(6, 0, pixels, vectors), () => depthwiseRoutine(pixels, vectors))(
            to + done * pixelBytes,
            from + done * pixelStep,
            weights,
            pixelBytes,
            pixelStep,
            lines,
            lineStep,
            taps,
            tapStep,
            (size - taps) * pixelBytes,
            groups,
            channel,
            bands,
          );
        if (pairs > 0) call(2, 0, pairs);
        if (pixelBytes > pairs * 2 * BYTES) call(1, pairs * 2 * BYTES, 1);
        done += groups * pixels;
      }
    },
  };
}
