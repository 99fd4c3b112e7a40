// The loop nest that maps and copies share: a range of an index space, one row of the last axis at a time.
import { add, div, eq, min, mul, rem, sub, times, type Body, type Code, type Int } from './wat.js';

/**
 * Takes `begin` and `end`, which count elements in row-major order, and the address of each operand. Then, for each
 * axis from the last to the first, its length and each operand's stride in bytes. A walk of one axis with fixed
 * strides needs none of those.
 */
export type WalkFunction = (begin: number, end: number, ...rest: number[]) => void;

/**
 * @param fixedStrides The strides along the last axis, if they are known already.
 * @param writeRow Gets locals of its own, which it may change, and the strides along the row and between rows.
 */
export function writeWalk(
  body: Body,
  rank: number,
  operands: number,
  fixedStrides: readonly number[] | undefined,
  writeRow: (addresses: Code[], count: Code, strides: readonly Int[], rowStrides: readonly Int[]) => void,
): void {
  const { begin, end } = body.parameters('begin', 'end');
  const addresses = times(operands, () => body.parameter());
  const [last, ...outer] = times(rank === 1 && fixedStrides ? 0 : rank, () => ({
    length: body.parameter(),
    strides: times(operands, () => body.parameter()),
  }));
  const strides = fixedStrides ?? last.strides;
  const row = (column: Code, count: Code) => {
    const starts = addresses.map((address, operand) => body.int(add(address, mul(column, strides[operand]))));
    writeRow(starts, body.int(count), strides, outer[0]?.strides ?? []);
  };
  if (rank === 1) return row(begin, sub(end, begin));

  const move = (axis: number, by: Int) =>
    addresses.forEach((address, operand) => body.advance(address, mul(by, outer[axis].strides[operand])));
  const left = body.int(sub(end, begin));
  const [column, ...coordinates] = [last, ...outer].map(({ length }) => {
    const coordinate = body.int(rem(begin, length));
    body.set(begin, div(begin, length));
    return coordinate;
  });
  coordinates.forEach((coordinate, axis) => move(axis, coordinate));

  const increment = (axis: number) => {
    move(axis, 1);
    if (axis === outer.length - 1) return;
    body.advance(coordinates[axis], 1);
    body.if(eq(coordinates[axis], outer[axis].length), () => {
      move(axis, sub(0, coordinates[axis]));
      body.set(coordinates[axis], 0);
      increment(axis + 1);
    });
  };
  body.doWhile(() => {
    const count = body.int(min(sub(last.length, column), left));
    row(column, count);
    body.set(left, sub(left, count));
    body.set(column, 0);
    increment(0);
  }, left);
}
