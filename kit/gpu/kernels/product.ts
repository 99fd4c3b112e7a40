// The template for matrix products. Convolutions use it too, since an operand is anything that can be read by line and step.
import { isFloat, widen, type DType } from '../../../sdk/index.js';
import { arithmetic } from '../expression.js';
import { encoded } from '../narrow.js';
import type { Plan, Value } from '../plan.js';
import { ceilDiv, GROUP_SIZE, lines, type Shader } from '../shader.js';
import { fold, foldPartials, type Fold } from './fold.js';
import { defineFormula, type Formula } from './formula.js';
import { sumOf } from './monoids.js';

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

interface Tiles {
  /** Threads in a workgroup, down and across. */
  readonly threads: readonly [number, number];
  /** Results for each thread. They lie a workgroup's height or width apart, so that neighbours read neighbours. */
  readonly each: readonly [number, number];
  /** Enough workgroups to fill the adapter. */
  readonly enough: number;
  /** Statements that add steps `begin` to `end` into the sums. */
  accumulate(shader: Shader, product: Product, dtype: DType): string;
}

/** One float32 sum loses digits beyond this many terms. */
const MAX_SPAN = 4096;
const MIN_SPAN = 256;
const MAX_PARTIALS = 1 << 24;
const TILE_DEPTH = 16;

const sums = ([height, width]: Tiles['each'], line: (y: number, x: number) => string): string =>
  lines(height, (y) => lines(width, (x) => line(y, x)));
const multiply = (each: Tiles['each'], dtype: DType): string =>
  sums(each, (y, x) => `s${y}_${x} = ${isFloat(dtype) ? 'f' : 'i'}_mad(a${y}, b${x}, s${y}_${x});`);

/** For GPUs: the workgroup loads a slab of each operand into its shared memory, where every thread reads it. */
function workgroupTiles({ columns }: Product): Tiles {
  const threads = columns > 16 ? ([8, 16] as const) : ([32, 4] as const);
  const each = columns > 16 ? ([8, 4] as const) : ([4, 4] as const);
  const slab = (shader: Shader, operand: Operand, side: number, dtype: DType) => {
    const type = shader.typeOf(dtype);
    const [name, origin, limit] = side === 0 ? ['a', 'top', 'rows'] : ['b', 'left', 'columns'];
    const size = threads[side] * each[side];
    const loads = (size * TILE_DEPTH) / GROUP_SIZE;
    const { line, step, at } = operand.reader(shader, dtype);
    // A thread keeps to one step or to one line, so that neighbouring threads read neighbouring elements.
    const place = (n: number) =>
      operand.alongSteps
        ? [`(lane / ${TILE_DEPTH}u + ${(n * GROUP_SIZE) / TILE_DEPTH}u)`, `(lane % ${TILE_DEPTH}u)`]
        : [`(lane % ${size}u)`, `(lane / ${size}u + ${(n * GROUP_SIZE) / size}u)`];
    const shared = shader.share(type, (size + 1) * TILE_DEPTH);
    return {
      prepare: lines(
        loads,
        (n) => `let line_${name}${n} = ${line}(batch, min(${origin} + ${place(n)[0]}, ${limit} - 1u));`,
      ),
      load: lines(loads, (n) => {
        const [index, k] = place(n);
        const element = `${at}(line_${name}${n} + ${step}(min(base + ${k}, end - 1u)))`;
        return `${shared}[${k} * ${size + 1}u + ${index}] = select(${type}(), ${element}, base + ${k} < end);`;
      }),
      read: lines(
        each[side],
        (n) =>
          `let ${name}${n} = ${shared}[k * ${size + 1}u + ${side === 0 ? 'down' : 'across'} + ${n * threads[side]}u];`,
      ),
    };
  };
  const accumulate: Tiles['accumulate'] = (shader, product, dtype) => {
    const [a, b] = [product.a, product.b].map((operand, side) => slab(shader, operand, side, dtype));
    return `${a.prepare}\n${b.prepare}
    for (var base = begin; base < end; base += ${TILE_DEPTH}u) {
      ${a.load}\n${b.load}
      workgroupBarrier();
      for (var k = 0u; k < ${TILE_DEPTH}u; k++) {\n${a.read}\n${b.read}\n${multiply(each, dtype)}\n}
      workgroupBarrier();
    }`;
  };
  return { threads, each, enough: 256, accumulate };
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
    return `${lines(each[0], (y) => `let line_a${y} = ${a.line}(batch, min(top + ${y}u, rows - 1u));`)}
    ${lines(each[1], (x) => `let line_b${x} = ${b.line}(batch, min(left + across + ${x * threads[1]}u, columns - 1u));`)}
    for (var k = begin; k < end; k++) {
      let step_a = ${a.step}(k);
      let step_b = ${b.step}(k);
      ${lines(each[1], (x) => `let b${x} = ${b.at}(line_b${x} + step_b);`)}
      ${lines(each[0], (y) => `let a${y} = ${a.at}(line_a${y} + step_a);`)}
      ${multiply(each, dtype)}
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
  ${sums(each, (y, x) => `var s${y}_${x} = ${type}();`)}
  ${tiles.accumulate(shader, product, dtype)}
  var totals = array<${type}, ${each[0] * each[1]}>(${sums(each, (y, x) => `s${y}_${x}`).replaceAll('\n', ', ')});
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
