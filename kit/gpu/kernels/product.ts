// The template for matrix products. Convolutions use it too, since an operand is anything that can be read by line and step.
import { widen, type DType } from '../../../sdk/index.js';
import { arithmetic } from '../expression.js';
import { encoded } from '../narrow.js';
import type { Plan, Value } from '../plan.js';
import { ceilDiv, lines, type Shader } from '../shader.js';
import { fold, foldPartials, type Fold } from './fold.js';
import { defineFormula, type Formula } from './formula.js';
import { sumOf } from './monoids.js';
import { eachResult, multiplyAll, slabProduct, type Side, type TileShape } from './slabs.js';

/** Names of functions. The element is `at(line(batch, index) + step(k))`, so that neither part is found twice. */
export interface Reader {
  readonly line: string;
  readonly step: string;
  readonly at: string;
}

export interface Operand {
  /** Whether steps are neighbours in memory, rather than lines. */
  readonly alongSteps: boolean;
  /** @param dtype That of the sums. After a fused cast, the operand has another. */
  reader(shader: Shader, dtype: DType): Reader;
}

/** The lines of `a` are the result's rows, and those of `b` its columns. */
export interface Product {
  readonly batches: number;
  readonly rows: number;
  readonly columns: number;
  readonly depth: number;
  readonly a: Operand;
  readonly b: Operand;
}

/** The output, and an expression that each result goes through on its way there. */
export interface Destination {
  readonly output: Value;
  readonly tail?: Formula;
}

interface Tiles extends TileShape {
  /** Enough workgroups to fill the adapter. */
  readonly enough: number;
  /** Statements that declare the sums `s0_0`, `s0_1` and so on, over the steps from `begin` up to `end`. */
  accumulate(shader: Shader, product: Product, dtype: DType): string;
}

/** One float32 sum loses digits beyond this many terms. */
const MAX_SPAN = 4096;
const MIN_SPAN = 256;
const MAX_PARTIALS = 1 << 24;
/** With fewer of the largest tiles than this, a large GPU has too few threads to hide its waits for memory. */
const MIN_LARGE_TILES = 512;

/** For GPUs. */
function workgroupTiles({ batches, rows, columns }: Product): Tiles {
  const isLarge = batches * ceilDiv(rows, 64) * ceilDiv(columns, 64) >= MIN_LARGE_TILES;
  const shape: TileShape =
    columns > 16 ? { threads: [8, 16], each: [isLarge ? 8 : 4, 4] } : { threads: [32, 4], each: [4, 4] };
  const accumulate: Tiles['accumulate'] = (shader, product, dtype) => {
    const sideOf = (operand: Operand, origin: string, limit: string): Side => {
      const { line, step, at } = operand.reader(shader, dtype);
      return {
        alongSteps: operand.alongSteps,
        line: (index) => `${line}(batch, min(${origin} + ${index}, ${limit} - 1u))`,
        at: (start, k) => `${at}(${start} + ${step}(${k}))`,
      };
    };
    const [a, b] = [sideOf(product.a, 'top', 'rows'), sideOf(product.b, 'left', 'columns')];
    return slabProduct(shader, dtype, shape)('s', a, b, 'begin', 'end');
  };
  return { ...shape, enough: 256, accumulate };
}

/**
 * For software adapters, where a barrier switches coroutines and a load that differs between lanes is a gather. The
 * lanes share their rows, so each element of `a` is one scalar load.
 */
function registerTiles({ rows, columns }: Product): Tiles {
  const threads = [1, 8] as const;
  const each = [rows > 8 ? 16 : 8, columns > 16 ? 4 : ceilDiv(columns, 8)] as const;
  const accumulate: Tiles['accumulate'] = (shader, product, dtype) => {
    const [a, b] = [product.a, product.b].map((operand) => operand.reader(shader, dtype));
    return `${eachResult(each, (y, x) => `var s${y}_${x} = ${shader.typeOf(dtype)}();`)}
    ${lines(each[0], (y) => `let line_a${y} = ${a.line}(batch, min(top + ${y}u, rows - 1u));`)}
    ${lines(each[1], (x) => `let line_b${x} = ${b.line}(batch, min(left + across + ${x * threads[1]}u, columns - 1u));`)}
    for (var k = begin; k < end; k++) {
      let step_a = ${a.step}(k);
      let step_b = ${b.step}(k);
      ${lines(each[1], (x) => `let b${x} = ${b.at}(line_b${x} + step_b);`)}
      ${lines(each[0], (y) => `let a${y} = ${a.at}(line_a${y} + step_a);`)}
      ${multiplyAll(each, dtype, 's')}
    }`;
  };
  return { threads, each, enough: 8, accumulate };
}

/** A fold's `finish` that keeps `total` as result `r`. A narrow product is rounded before its tail, as it is without one. */
export function finishInto({ output, tail }: Destination): Fold['finish'] {
  return (shader) => {
    const total = encoded(output.dtype, 'total');
    const finish = tail && defineFormula(shader, tail, output.shape, shader.typeOf(output.dtype));
    return shader.store(output, 'r', finish ? `${finish}(r, ${total})` : total);
  };
}

/** With a vector on one side, or tiny matrices, tiles would be mostly empty. */
function foldProduct(plan: Plan, product: Product, to: Destination): void {
  const { batches, rows, columns, depth } = product;
  const dtype = widen(to.output.dtype);
  fold(plan, {
    monoid: sumOf(plan, dtype),
    results: batches * rows * columns,
    length: depth,
    alongRows: (rows > columns ? product.a : product.b).alongSteps,
    element(shader) {
      const [a, b] = [product.a, product.b].map((operand) => operand.reader(shader, dtype));
      const [height, width] = [shader.u32(rows), shader.u32(columns)];
      return {
        prepare: `let batch = r / (${height} * ${width});
        let line_a = ${a.line}(batch, r / ${width} % ${height});
        let line_b = ${b.line}(batch, r % ${width});`,
        value: arithmetic('mul', dtype, `${a.at}(line_a + ${a.step}(j))`, `${b.at}(line_b + ${b.step}(j))`),
      };
    },
    finish: finishInto(to),
  });
}

export function multiplyInto(plan: Plan, product: Product, to: Destination): void {
  const { batches, rows, columns, depth } = product;
  if (Math.min(rows, columns) < 3 || rows * columns <= 32 || depth === 0) return foldProduct(plan, product, to);
  const tiles = (plan.target.tiling === 'workgroup' ? workgroupTiles : registerTiles)(product);
  const { threads, each } = tiles;
  const [height, width] = [0, 1].map((side) => threads[side] * each[side]);
  const [tilesDown, tilesAcross] = [ceilDiv(rows, height), ceilDiv(columns, width)];
  const [groups, results] = [batches * tilesDown * tilesAcross, batches * rows * columns];
  // A deep product, such as a filter's gradient, is split along its depth too, and the parts are then summed.
  const wanted = Math.max(
    ceilDiv(depth, MAX_SPAN),
    Math.min(ceilDiv(tiles.enough, groups), Math.floor(depth / MIN_SPAN)),
  );
  const span = ceilDiv(depth, Math.min(wanted, ceilDiv(MAX_PARTIALS, results)));
  const parts = ceilDiv(depth, span);
  const dtype = widen(to.output.dtype);
  const partials = parts > 1 ? plan.temporary(dtype, [parts, results]) : undefined;

  const shader = plan.shader();
  const type = shader.typeOf(dtype);
  const body = `let rows = ${shader.u32(rows)};
  let columns = ${shader.u32(columns)};
  let left = group % ${shader.u32(tilesAcross)} * ${width}u;
  let top = group / ${shader.u32(tilesAcross)} % ${shader.u32(tilesDown)} * ${height}u;
  let sheet = group / ${shader.u32(tilesAcross * tilesDown)};
  let batch = sheet % ${shader.u32(batches)};
  let begin = sheet / ${shader.u32(batches)} * ${shader.u32(span)};
  let end = min(begin + ${shader.u32(span)}, ${shader.u32(depth)});
  let down = ${threads[0] > 1 ? `lane / ${threads[1]}u` : '0u'};
  let across = lane % ${threads[1]}u;
  ${tiles.accumulate(shader, product, dtype)}
  var totals = array<${type}, ${each[0] * each[1]}>(${eachResult(each, (y, x) => `s${y}_${x}`).replaceAll('\n', ', ')});
  for (var n = 0u; n < ${each[0] * each[1]}u; n++) {
    let row = top + down + n / ${each[1]}u * ${threads[0]}u;
    let column = left + across + n % ${each[1]}u * ${threads[1]}u;
    let r = (sheet * rows + row) * columns + column;
    let total = totals[n];
    if (row < rows && column < columns) { ${finishInto(partials ? { output: partials } : to)(shader)} }
  }`;
  shader.forGroups(groups * parts, threads[0] * threads[1], body, results * depth);
  if (!partials) return;
  const monoid = sumOf(plan, to.output.dtype);
  foldPartials(plan, { monoid, results, length: parts, alongRows: false, finish: finishInto(to) }, partials);
}
