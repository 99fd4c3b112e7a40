// The map template: expressions at every element of their outputs, over broadcast inputs.
import { inputsOf, termsOf } from '../../../kit/index.js';
import { bytesPerElement, type Expr } from '../../../sdk/index.js';
import { loadValue, packValue, writeExpressions } from './expression.js';
import { storeLow, storePart } from './lanes.js';
import { FLOAT32_FUNCTIONS } from './math.js';
import { writeWalk, type WalkFunction } from './walk.js';
import { add, lt, mul, renderModule, times } from './wat.js';

/** An elementary function is one long chain of instructions. Three side by side gain 15%, and four spill more. */
const UNROLLED = 3;

/** The operands of the walk are the outputs, then the inputs that the expressions read. An output may be an input. */
export interface MapCode {
  readonly map: WalkFunction;
}

/** @param splats A bit for each of `inputsOf(...roots)`, set if that input stays the same along the last axis. */
export function renderMap(roots: readonly Expr[], rank: number, splats: number): Uint8Array {
  const [inputs, terms] = [inputsOf(...roots), termsOf(...roots)];
  const lanes = terms.some(({ dtype }) => dtype === 'float64') ? 2 : 4;
  const sizes = roots.map(({ dtype }) => bytesPerElement(dtype));
  const isUnrolled = terms.some(({ op, dtype }) => op in FLOAT32_FUNCTIONS && dtype === 'float32');
  const isSplat = (input: number) => ((splats >> input) & 1) === 1;
  const steps = inputs.map(({ dtype }, input) => (isSplat(input) ? 0 : bytesPerElement(dtype)));
  const strides = [...sizes, ...steps];

  return renderModule({
    map: (body) =>
      writeWalk(body, rank, strides.length, strides, (addresses, count) => {
        const from = addresses.slice(roots.length);
        const splatted = inputs.map(
          ({ dtype }, input) => isSplat(input) && body.vector(loadValue(dtype, from[input], true)),
        );
        const compute = (vector: number) => {
          const valueOf = (index: number) => {
            const input = inputs.findIndex((each) => each.index === index);
            return (
              splatted[input] || loadValue(inputs[input].dtype, add(from[input], vector * lanes * steps[input]), false)
            );
          };
          return writeExpressions(body, roots, valueOf).map((value, i) => packValue(roots[i].dtype, value));
        };
        const writeVectors = (vectors: number) =>
          body.while(lt(vectors * lanes - 1, count), () => {
            times(vectors, compute).forEach((results, vector) =>
              sizes.forEach((size, i) =>
                body.emit(storeLow(lanes * size, add(addresses[i], vector * lanes * size), results[i])),
              ),
            );
            addresses.forEach((address, operand) => body.advance(address, vectors * lanes * strides[operand]));
            body.advance(count, -vectors * lanes);
          });
        if (isUnrolled) writeVectors(UNROLLED);
        writeVectors(1);
        body.if(count, () =>
          compute(0).forEach((result, i) => storePart(body, sizes[i], addresses[i], result, mul(count, sizes[i]))),
        );
      }),
  });
}
