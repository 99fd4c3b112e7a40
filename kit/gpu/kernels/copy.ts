// Ops that only move elements. They move them as bits, so that NaN payloads and subnormals survive.
import { bytesOf, coalesce, sizeOf, type Shape } from '../../../sdk/index.js';
import { blocksOf, MOVE_OPS, type TensorBlock } from '../../../sdk/ops/geometry/moves.js';
import { broadcastStrides } from '../../../sdk/ops/geometry/strides.js';
import type { Kernel, KernelTable, Plan, Value } from '../plan.js';
import { renderOffsets } from '../expression.js';
import { ceilDiv, GROUP_SIZE, type Shader } from '../shader.js';
import { MIN_VECTOR_MAP } from './rows.js';

const TILE = 32;

interface Side extends TensorBlock<Value> {
  /** A tensor of coordinates by which the block is shifted, each kept between 0 and its `room`. */
  readonly starts?: { readonly tensor: Value; readonly room: readonly number[] };
}

/** The axes along which a block's place is known only on the GPU, with their strides. */
const looseAxes = ({ starts, strides }: Side) =>
  strides.flatMap((stride, axis) => (starts?.room[axis] ? { axis, stride, room: starts.room[axis] } : []));

function renderFirst(shader: Shader, side: Side): string {
  const shifts = looseAxes(side).map(({ axis, stride, room }) => {
    const start = `${shader.read(side.starts!.tensor)}[${shader.u32(axis)}]`;
    return `u32(min(max(${start}, 0), ${shader.i32(room)})) * ${shader.u32(stride)}`;
  });
  return [shader.u32(side.first), ...shifts].join(' + ');
}

function copy(plan: Plan, shape: Shape, to: Side, from: Side | undefined): void {
  const shader = plan.shader();
  const sides = from ? [to, from] : [to];
  const strides = sides.map((side) => side.strides);
  const [inner, ...outer] = coalesce(shape, strides);
  const firsts = sides.flatMap((side) => [side.first, ...looseAxes(side).map(({ stride }) => stride)]);
  const movesVectors =
    plan.target.tiling === 'workgroup' &&
    sizeOf(shape) >= MIN_VECTOR_MAP &&
    inner.strides.every((stride) => stride === 1) &&
    [inner.length, ...firsts, ...outer.flatMap((axis) => axis.strides)].every((n) => n % 4 === 0);
  const bits = plan.bitsOf(to.tensor.dtype);
  const width = movesVectors ? 4 : 1;
  const { statements, offsets } = renderOffsets(shader, 'at', shape, strides);
  const [written, read] = sides.map((side, k) => `(${renderFirst(shader, side)} + ${offsets[k]}) / ${width}u`);
  const statement = movesVectors
    ? shader.storeFour(to.tensor, written, from ? shader.loadFour(from.tensor, read, bits) : `vec4<${bits}>()`, bits)
    : shader.store(to.tensor, written, from ? shader.load(from.tensor, read, bits) : `${bits}()`, bits);
  const body = `let at = i * ${width}u;\n${statements}\n${statement}`;
  shader.forEach(sizeOf(shape) / width, body);
}

const whole = (tensor: Value): Side => ({ tensor, first: 0, strides: broadcastStrides(tensor.shape) });

export function fillWithZeros(plan: Plan, value: Value): void {
  copy(plan, value.shape, whole(value), undefined);
}

/** If the sides are contiguous along different axes, transposes tiles in workgroup memory, to keep both in order. */
function transposeTiles(plan: Plan, shape: Shape, to: Side, from: Side): boolean {
  const [written, ...others] = coalesce(shape, [to.strides, from.strides]);
  const read = others.find(({ strides }) => strides[1] === 1);
  if (!read || written.strides[0] !== 1 || Math.min(written.length, read.length) < TILE / 2) return false;
  const rest = others.filter((axis) => axis !== read).reverse();
  const lengths = rest.map(({ length }) => length);
  const [across, down] = [written, read].map(({ length }) => ceilDiv(length, TILE));
  const shader = plan.shader();
  const { statements, offsets } = renderOffsets(
    shader,
    'sheet',
    lengths,
    [0, 1].map((side) => rest.map(({ strides }) => strides[side])),
  );
  const [width, height] = [written, read].map(({ length }) => shader.u32(length));
  const eachElement = (column: string, row: string, statement: string) => `
  for (var slow = lane / ${TILE}u; slow < ${TILE}u; slow += ${GROUP_SIZE / TILE}u) {
    let fast = lane % ${TILE}u;
    let x = left + ${column};
    let y = top + ${row};
    let cell = ${column} * ${TILE + 1}u + ${row};
    if (x < ${width} && y < ${height}) { ${statement} }
  }`;
  const type = plan.bitsOf(to.tensor.dtype);
  const source = `${shader.u32(from.first)} + ${offsets[1]} + x * ${shader.u32(written.strides[1])} + y`;
  const target = `${shader.u32(to.first)} + ${offsets[0]} + y * ${shader.u32(read.strides[0])} + x`;
  // The odd pitch spreads a column over the banks.
  const tile = shader.share(type, TILE * (TILE + 1));
  const body = `let left = group % ${shader.u32(across)} * ${TILE}u;
  let top = group / ${shader.u32(across)} % ${shader.u32(down)} * ${TILE}u;
  let sheet = group / ${shader.u32(across * down)};
  ${statements}
  ${eachElement('slow', 'fast', `${tile}[cell] = ${shader.load(from.tensor, source, type)};`)}
  workgroupBarrier();
  ${eachElement('fast', 'slow', shader.store(to.tensor, target, `${tile}[cell]`, type))}`;
  shader.forGroups(across * down * sizeOf(lengths), GROUP_SIZE, body, sizeOf(shape));
  return true;
}

const move: Kernel = (plan, call) => {
  if (call.name === 'StridedSliceGrad') fillWithZeros(plan, call.outputs[0]);
  for (const { shape, to, from } of blocksOf<Value>(call)) {
    if (sizeOf(shape) === 0) continue;
    const isTiled = from && plan.target.tiling === 'workgroup' && transposeTiles(plan, shape, to, from);
    if (!isTiled) copy(plan, shape, to, from);
  }
};

function blockAt(tensor: Value, starts: Value, sizes: Shape): Side {
  return { ...whole(tensor), starts: { tensor: starts, room: sizes.map((size, axis) => tensor.shape[axis] - size) } };
}

export const COPY_KERNELS: KernelTable = {
  ...Object.fromEntries(MOVE_OPS.map((name) => [name, move])),

  DynamicSlice: (plan, { inputs: [x, starts], outputs: [y] }) =>
    copy(plan, y.shape, whole(y), blockAt(x, starts, y.shape)),

  DynamicUpdateSlice(plan, { inputs: [x, update, starts], outputs: [y] }) {
    if (y.slot !== x.slot) copy(plan, x.shape, whole(y), whole(x));
    if (sizeOf(update.shape) > 0) copy(plan, update.shape, blockAt(y, starts, update.shape), whole(update));
  },

  // Every buffer has room for whole words.
  Bitcast(plan, { inputs: [x], outputs: [y] }) {
    const shape = [ceilDiv(bytesOf(x), 4)];
    const [to, from] = [y, x].map(({ slot }) => whole({ slot, dtype: 'int32', shape }));
    copy(plan, shape, to, from);
  },
};
