// Attention and its gradient, a block of queries at a time. Only that block's scores exist, in the scratch space.
import { byteStrides, sizeOf, wholeBlock, type OpSpec } from '../../../sdk/index.js';
import { renderAttention, type AttentionCode, type MaskKind } from '../codegen/attention.js';
import { F32 } from '../codegen/lanes.js';
import { SMALL_SIDE } from '../codegen/small-matmul.js';
import type { CpuKernel, KernelCall, KernelStep, Located } from '../kernel.js';
import { SCRATCH_BYTES, type Machine } from '../machine.js';
import { copyStep } from './blocks.js';
import { bytesOfAxis, foldSteps, type FoldedAxis } from './fold.js';
import { PRODUCT_SCRATCH, stridedMultiplier } from './product.js';
import { aligned, bitsOf, ceilDiv, template, type KernelTable } from './steps.js';

/** Taller blocks pack the keys less often, and shorter ones skip more of what causality hides. */
const QUERY_BLOCK = 48;
/** With fewer key heads than this in all, the gradient cuts each one's queries into slices, for threads to share. */
const MIN_UNITS = 16;
/** Of each of the three blocks in the scratch space: weights, their gradient, and upstream rows. Flags come first. */
const BLOCK_BYTES = Math.floor((SCRATCH_BYTES - PRODUCT_SCRATCH - 4 * QUERY_BLOCK) / 3 / 64) * 64;

const attentionCode = template<AttentionCode, [MaskKind]>(renderAttention);

/** Rows of adjacent elements. */
type Rows = readonly [address: number, pitch: number];

interface Sizes {
  readonly batch: number;
  readonly keyHeads: number;
  /** Query heads for each key head. */
  readonly group: number;
  readonly queries: number;
  readonly keys: number;
  readonly depth: number;
  readonly valueDepth: number;
  /** There is one query in each head, so the heads that share a key head are taken as the queries of one. */
  readonly isStacked: boolean;
  readonly causal: boolean;
  /** Bytes from one row of scores to the next. */
  readonly pitch: number;
  /** Queries in a block, and blocks in a head. */
  readonly block: number;
  readonly blocks: number;
}

function sizesOf({ inputs: [query, , value], attrs }: OpSpec): Sizes {
  const [[batch, heads, length, depth], [, keyHeads, keys, valueDepth]] = [query.shape, value.shape];
  const isStacked = length === 1;
  const [group, queries] = isStacked ? [1, heads / keyHeads] : [heads / keyHeads, length];
  // An odd number of cache lines keeps the rows out of each other's cache sets.
  const pitch = aligned(keys * 4) | 64;
  const block = Math.min(QUERY_BLOCK, Math.floor(BLOCK_BYTES / Math.max(pitch, valueDepth * 4)));
  const [causal, blocks] = [attrs.causal === true && !isStacked, ceilDiv(queries, block)];
  return { batch, keyHeads, group, queries, keys, depth, valueDepth, isStacked, causal, pitch, block, blocks };
}

function costOf(
  { batch, keyHeads, group, queries, keys, depth, valueDepth, causal, blocks }: Sizes,
  isBackward: boolean,
): number {
  const [seen, depths] = [causal ? Math.max(keys / 2, keys - queries / 2) : keys, depth + valueDepth];
  const head = seen * (queries * (1 + depths / 16) + (blocks * depths) / 4) + blocks * 500;
  return batch * keyHeads * group * head * (isBackward ? 2.5 : 1);
}

/** One thread's work on a call. A `head` counts key heads through the batch, and a `part` the blocks of its query heads. */
function blockRunner(call: KernelCall, machine: Machine, sizes: Sizes) {
  const { keyHeads, group, queries, keys, depth, valueDepth, isStacked, causal, pitch, block, blocks } = sizes;
  const [query, key, value, upstream] = call.inputs;
  const mask = call.attrs.N ? call.inputs.at(-1) : undefined;
  const code = attentionCode(machine, mask?.dtype as MaskKind);
  const product = stridedMultiplier(machine, costOf(sizes, call.outputs.length > 1));
  /** C = A B, where A is [m, k] and B is [k, n] once they are flipped. */
  const multiply = (
    c: Rows,
    a: Rows,
    flipA: boolean,
    b: Rows,
    flipB: boolean,
    m: number,
    k: number,
    n: number,
    adds = false,
  ) => product(m, k, n, a[0], a[1] / 4, flipA, b[0], b[1] / 4, flipB, c[0], c[1] / 4, adds);
  const scale = bitsOf(call.attrs.scale as number);
  const flags = machine.scratch + PRODUCT_SCRATCH;
  const [weights, slopes, spare] = [0, 1, 2].map((i) => flags + 4 * QUERY_BLOCK + i * BLOCK_BYTES);
  const strides = new Map([...call.inputs, ...call.outputs].map((x) => [x, x.strides ?? byteStrides(x, 4)]));

  /** @param into Where the gradients of the head's keys and values go. @param adds Whether they hold a sum already. */
  return (head: number, part: number, into?: readonly Rows[], adds = true): void => {
    const [example, keyHead] = [Math.floor(head / keyHeads), head % keyHeads];
    const first = (part % blocks) * block;
    const rows = Math.min(block, queries - first);
    const ofKeys = (x: Located): Rows => headOf(x, strides.get(x)!, example, keyHead);
    const ofQueries = (x: Located): Rows => {
      const [byExample, byHead, byRow] = strides.get(x)!;
      const [own, step] = isStacked
        ? [keyHead * queries, byHead]
        : [keyHead * group + Math.floor(part / blocks), byRow];
      return [x.address + example * byExample + own * byHead + first * step, step];
    };
    const seenBy = (row: number) => (causal ? Math.max(0, first + row + 1 + keys - queries) : keys);
    // A head's first block writes every key's gradient.
    const count = adds ? Math.max(1, seenBy(rows - 1)) : keys;
    const [scores, result, [masks, maskPitch]] = [
      [weights, pitch] as const,
      ofQueries(call.outputs[0]),
      mask ? ofQueries(mask) : [0, 0],
    ];
    multiply(scores, ofQueries(query), false, ofKeys(key), true, rows, depth, count);
    for (let row = 0; row < rows; row++)
      code.weigh(weights + row * pitch, seenBy(row) * 4, count * 4, scale, masks + row * maskPitch, flags + row * 4);
    // A query that sees no key has a result of zero, even beside values that are not finite.
    const sees = mask || seenBy(0) === 0 ? machine.view('int32', flags, rows) : undefined;
    const blank = ([address, step]: Rows, length: number) =>
      sees?.forEach((flag, row) => flag || machine.zero(address + row * step, length * 4));
    if (!into) {
      multiply(result, scores, false, ofKeys(value), false, rows, count, valueDepth);
      return blank(result, valueDepth);
    }

    let dy = ofQueries(upstream);
    if ((sees as Int32Array | undefined)?.includes(0)) {
      for (let row = 0; row < rows; row++)
        machine.copy(spare + row * valueDepth * 4, dy[0] + row * dy[1], valueDepth * 4);
      blank((dy = [spare, valueDepth * 4]), valueDepth);
    }
    const dScores: Rows = [slopes, pitch];
    multiply(dScores, dy, false, ofKeys(value), true, rows, valueDepth, count);
    for (let row = 0; row < rows; row++) code.unweigh(slopes + row * pitch, weights + row * pitch, count * 4, scale);
    multiply(result, dScores, false, ofKeys(key), false, rows, count, depth);
    multiply(into[0], dScores, true, ofQueries(query), false, count, rows, depth, adds);
    multiply(into[1], scores, true, dy, false, count, rows, valueDepth, adds);
  };
}

function headOf({ address }: Located, strides: readonly number[], example: number, head: number): Rows {
  return [address + example * strides[0] + head * strides[1], strides[2]];
}

const eachUnit = (units: number, run: (unit: number) => void): KernelStep => ({
  units,
  run(begin, end) {
    while (begin < end) run(begin++);
  },
});

/** A unit of work is one slice of one key head, whose sums it takes in a fixed order. The slices' sums are then added. */
function backwardSteps(call: KernelCall, machine: Machine, sizes: Sizes, sums: readonly FoldedAxis[]): KernelStep[] {
  const [heads, parts, slices] = [sizes.batch * sizes.keyHeads, sizes.group * sizes.blocks, sums[0].length];
  const [runBlock, gradients] = [blockRunner(call, machine, sizes), call.outputs.slice(1)];
  const later: KernelStep[] = [];
  let { workspace } = call;
  const targets = gradients.map((gradient, i): Located => {
    if (slices === 1) return gradient;
    const [from, to] = [workspace, (workspace += bytesOfAxis(sums[i], F32))];
    const { shape, dtype, address, strides = byteStrides(gradient) } = gradient;
    workspace += bytesOfAxis({ ...sums[i], length: 1 }, F32);
    later.push(
      ...foldSteps(machine, 'sum', F32, sums[i], { from, to, workspace: 0 }),
      copyStep(machine, 4, [{ shape, to: { address, strides }, from: wholeBlock({ dtype, shape, address: to }) }]),
    );
    return { dtype, shape, address: from };
  });
  const step = eachUnit(heads * slices, (unit) => {
    const [head, slice] = [unit % heads, Math.floor(unit / heads)];
    const into = targets.map((x, i): Rows => {
      const [address, pitch] = headOf(
        x,
        x.strides ?? byteStrides(x),
        Math.floor(head / sizes.keyHeads),
        head % sizes.keyHeads,
      );
      return [address + slice * sums[i].inner * 4, pitch];
    });
    // The last block sees the most keys, so it goes first.
    for (let part = parts - 1 - slice; part >= 0; part -= slices) runBlock(head, part, into, part < parts - slices);
  });
  return [step, ...later];
}

function attentionKernel(op: OpSpec): CpuKernel | undefined {
  const { inputs, outputs, attrs } = op;
  if (attrs.T !== 'float32' || inputs.some(({ shape }) => sizeOf(shape) === 0)) return undefined;
  const sizes = sizesOf(op);
  const { batch, keyHeads, group, queries, keys, depth, valueDepth, block, blocks } = sizes;
  const mask = attrs.N ? inputs.at(-1) : undefined;
  if (mask && ((mask.shape.at(-1) ?? 1) !== keys || (mask.dtype !== 'bool' && mask.dtype !== 'float32')))
    return undefined;
  const [heads, parts, isBackward] = [batch * keyHeads, group * blocks, outputs.length > 1];
  // Tiny matrices, and a single vector, have faster products of their own.
  if (block === 0 || Math.max(queries, keys, depth, valueDepth) <= SMALL_SIDE || heads * group * queries === 1)
    return undefined;
  const slices = Math.min(parts, ceilDiv(MIN_UNITS, heads));
  const sums = outputs.slice(1).map(({ shape }) => ({ outer: 1, length: slices, inner: sizeOf(shape) }));
  return {
    cost: () => costOf(sizes, isBackward),
    workspace: () =>
      slices > 1 ? sums.reduce((bytes, sum) => bytes + bytesOfAxis(sum, F32) + aligned(sum.inner * 4), 0) : 0,
    takesStrides: (_, strides) => strides.length === 4 && strides[3] === 4,
    plan(call, machine) {
      if (isBackward) return backwardSteps(call, machine, sizes, sums);
      const runBlock = blockRunner(call, machine, sizes);
      return [eachUnit(heads * parts, (unit) => runBlock(Math.floor(unit / parts), unit % parts))];
    },
  };
}

export const ATTENTION_KERNELS: KernelTable = { Attention: attentionKernel, AttentionGrad: attentionKernel };
