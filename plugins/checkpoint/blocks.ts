// Moves a tensor between a file and the blocks that the devices of a mesh hold, so that no device ever has all of it.
import type { DeviceBlock, MeshHandle } from '../../devices/mesh/index.js';
import {
  allocate,
  bytesPerElement,
  checkLiteralSize,
  holdsBits,
  sameShape,
  show,
  sizeOf,
  type NumericData,
  type Tensor,
  type ValueType,
  type Variable,
} from '../../sdk/index.js';
import { copyOverlap, overlap, runsOf, type Box } from './boxes.js';
import type { Stored } from './contents.js';
import { convert } from './convert.js';

/** The most that is read or written at once. A save needs this much room on a device, at most. */
const RUN_BYTES = 2 ** 23;
/** A restore fills this many bytes of blocks, or one block, on each pass over a tensor in the file. */
const PASS_BYTES = 2 ** 28;

/** The mesh's code is loaded only by a program that has a mesh already. */
export async function meshUnder(value: Tensor | Variable): Promise<MeshHandle | undefined> {
  const { layout } = 'handle' in value ? value.handle : value;
  return layout === undefined ? undefined : (await import('../../devices/mesh/index.js')).meshOf(value);
}

/** The blocks that differ, each with the positions of the devices that hold it. */
function distinct(blocks: readonly DeviceBlock[]): (Box & { readonly holders: number[] })[] {
  const found = new Map<string, Box & { holders: number[] }>();
  blocks.forEach(({ begin, shape }, k) => {
    const key = `${begin.join()} ${shape.join()}`;
    if (!found.has(key)) found.set(key, { begin, shape, holders: [] });
    found.get(key)!.holders.push(k);
  });
  return [...found.values()];
}

/** Gives `use` the tensor's values, or a narrow float's bits, in row-major order: from a mesh, a run at a time. */
export async function eachRun(
  tensor: Tensor,
  signal: AbortSignal | undefined,
  use: (data: NumericData) => Promise<void>,
): Promise<void> {
  const read = (from: Tensor): Promise<NumericData> => from.data({ signal, bits: true }) as Promise<NumericData>;
  // What is under an asynchronous wrapper has no layout until then.
  if (tensor.backingDevice !== tensor.device) await tensor.ready({ signal });
  const mesh = await meshUnder(tensor);
  if (!mesh) return use(await read(tensor));

  const { context: ctx, dtype, shape } = tensor;
  const on = <T>(device: string, fn: () => T): T =>
    ctx.detached(() => ctx.tidy(() => ctx.device(device, fn), { spareDevices: true }));
  const blocks = distinct(mesh.blocksOf(tensor));
  const parts = on(mesh.name, () => {
    const attrs = { layouts: tensor.layout, mode: 'complete', cause: 'a checkpoint' };
    const summed = ctx.execute('Relayout', [tensor.to(mesh.name)], attrs);
    return ctx.execute('UnpackParts', summed, { num: mesh.devices.length });
  });
  const readPiece = async (piece: Box, block: Box, part: Tensor): Promise<NumericData> => {
    if (sameShape(piece.shape, block.shape)) return read(part);
    const bounds = [piece.begin.map((start, axis) => start - block.begin[axis]), piece.shape];
    using cut = on(part.device, () => ctx.execute('Slice', [part, ...bounds], { Index: 'int32' })[0]);
    return await read(cut);
  };
  try {
    await tensor.ready({ signal });
    for (const run of runsOf(shape, RUN_BYTES / bytesPerElement(dtype))) {
      const data = allocate(dtype, sizeOf(run.shape)) as NumericData;
      const fill = async (block: (typeof blocks)[number]): Promise<void> => {
        const piece = overlap(run, block);
        if (piece) copyOverlap(piece, await readPiece(piece, block, parts[block.holders[0]]), run, data);
      };
      await Promise.all(blocks.map(fill));
      await use(data);
    }
  } finally {
    for (const part of parts) part.dispose();
  }
}

/** The saved value, in the variable's dtype and layout. It and the tensors that make it up go to the caller's `tidy`. */
export async function readBlocks(mesh: MeshHandle, saved: Stored, variable: Variable): Promise<Tensor> {
  const { context: ctx } = variable;
  const [dtype, element, what] = [variable.dtype as ValueType, saved.element!, `tensor ${show(saved.name)}`];
  const left = distinct(mesh.blocksOf(variable));
  for (const { shape } of saved.readRange ? left : [saved]) checkLiteralSize({ dtype, shape }, what);
  const largest = Math.max(1, ...left.map(({ shape }) => sizeOf(shape) * bytesPerElement(dtype)));
  const perPass = saved.readRange ? Math.max(1, Math.floor(PASS_BYTES / largest)) : Infinity;
  const parts: Tensor[] = [];
  while (left.length > 0) {
    const blocks = left.splice(0, perPass);
    const arrays = blocks.map(({ shape }) => allocate(dtype, sizeOf(shape)) as NumericData);
    let first = 0;
    for (const run of runsOf(saved.shape, saved.readRange ? RUN_BYTES / element.width : Infinity)) {
      if (blocks.some((block) => overlap(run, block))) {
        const stored = await (saved.readRange?.(first, sizeOf(run.shape)) ?? saved.read());
        const data = convert(stored, element.dtype, dtype, what);
        blocks.forEach((block, i) => copyOverlap(run, data, block, arrays[i]));
      }
      first += sizeOf(run.shape);
    }
    blocks.forEach(({ shape, holders }, i) => {
      for (const k of holders)
        parts[k] = ctx.tensor(arrays[i], { dtype, shape, device: mesh.devices[k], bits: holdsBits(dtype) });
    });
  }
  return ctx.device(null, () => mesh.fromBlocks(parts, variable));
}
