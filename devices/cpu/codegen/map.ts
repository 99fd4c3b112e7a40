// The map template: one expression at every element of an output, over broadcast inputs.
import type { DType, Expr } from '../../../sdk/index.js';
import { loadValue, nodesOf, packValue, writeExpression } from './expression.js';
import { LANES, storeLow, storePart } from './lanes.js';
import { writeWalk, type WalkFunction } from './walk.js';
import { lt, mul, renderModule } from './wat.js';

/** The operands of the walk are the output, then the inputs that the expression reads. */
export interface MapCode {
  readonly map: WalkFunction;
}

export interface MapInput {
  readonly index: number;
  readonly dtype: DType;
}

/** The inputs that an expression reads, each once. */
export function inputsOf(root: Expr): MapInput[] {
  const inputs = nodesOf(root).filter((node) => node.op === 'input');
  return [...new Map(inputs.map((input) => [input.index, input])).values()];
}

/** @param splats A bit for each of `inputsOf(root)`, set if that input stays the same along the last axis. */
export function renderMap(root: Expr, rank: number, splats: number): string {
  const inputs = inputsOf(root);
  const lanes = nodesOf(root).some(({ dtype }) => dtype === 'float64') ? 2 : 4;
  const { size } = LANES[root.dtype];
  const isSplat = (input: number) => ((splats >> input) & 1) === 1;
  const strides = [size, ...inputs.map(({ dtype }, input) => (isSplat(input) ? 0 : LANES[dtype].size))];

  return renderModule({
    map: (body) =>
      writeWalk(body, rank, strides.length, strides, (addresses, count) => {
        const [to, ...from] = addresses;
        const values = new Map(
          inputs.map(({ index, dtype }, input) => {
            const value = loadValue(dtype, from[input], isSplat(input));
            return [index, isSplat(input) ? body.vector(value) : value];
          }),
        );
        const compute = () => writeExpression(body, root, (index) => values.get(index)!);
        body.while(lt(lanes - 1, count), () => {
          body.emit(storeLow(lanes * size, to, packValue(root.dtype, compute())));
          addresses.forEach((address, operand) => body.advance(address, lanes * strides[operand]));
          body.advance(count, -lanes);
        });
        body.if(count, () => storePart(body, size, to, packValue(root.dtype, compute()), mul(count, size)));
      }),
  });
}
