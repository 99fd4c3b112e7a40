// The map template: one expression at every element of an output, over broadcast inputs.
import { inputsOf, termsOf } from '../../../kit/index.js';
import { bytesPerElement, type Expr } from '../../../sdk/index.js';
import { loadValue, packValue, writeExpression } from './expression.js';
import { storeLow, storePart } from './lanes.js';
import { FLOAT32_FUNCTIONS } from './math.js';
import { writeWalk, type WalkFunction } from './walk.js';
import { add, lt, mul, renderModule, times } from './wat.js';

/** An elementary function is one long chain of instructions. Three side by side gain 15%, and four spill more. */
const UNROLLED = 3;

/** The operands of the walk are the output, then the inputs that the expression reads. */
export interface MapCode {
  readonly map: WalkFunction;
}

/** @param splats A bit for each of `inputsOf(root)`, set if that input stays the same along the last axis. */
export function renderMap(root: Expr, rank: number, splats: number): Uint8Array {
  const inputs = inputsOf(root);
  const lanes = termsOf(root).some(({ dtype }) => dtype === 'float64') ? 2 : 4;
  const size = bytesPerElement(root.dtype);
  const isUnrolled = termsOf(root).some(({ op, dtype }) => op in FLOAT32_FUNCTIONS && dtype === 'float32');
  const isSplat = (input: number) => ((splats >> input) & 1) === 1;
  const strides = [size, ...inputs.map(({ dtype }, input) => (isSplat(input) ? 0 : bytesPerElement(dtype)))];

  return renderModule({
    map: (body) =>
      writeWalk(body, rank, strides.length, strides, (addresses, count) => {
        const [to, ...from] = addresses;
        const splatted = inputs.map(
          ({ dtype }, input) => isSplat(input) && body.vector(loadValue(dtype, from[input], true)),
        );
        const compute = (vector: number) => {
          const valueOf = (index: number) => {
            const input = inputs.findIndex((each) => each.index === index);
            return (
              splatted[input] ||
              loadValue(inputs[input].dtype, add(from[input], vector * lanes * strides[input + 1]), false)
            );
          };
          return packValue(root.dtype, writeExpression(body, root, valueOf));
        };
        const writeVectors = (vectors: number) =>
          body.while(lt(vectors * lanes - 1, count), () => {
            const results = times(vectors, compute);
            results.forEach((result, vector) =>
              body.emit(storeLow(lanes * size, add(to, vector * lanes * size), result)),
            );
            addresses.forEach((address, operand) => body.advance(address, vectors * lanes * strides[operand]));
            body.advance(count, -vectors * lanes);
          });
        if (isUnrolled) writeVectors(UNROLLED);
        writeVectors(1);
        body.if(count, () => storePart(body, size, to, compute(0), mul(count, size)));
      }),
  });
}
