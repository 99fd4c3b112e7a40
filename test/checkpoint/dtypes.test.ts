// float16, bfloat16 and int8 in files, and restoring into a variable of another dtype.
import type { Literal, ValueType } from 'tensoryard';
import { describeCheckpoint, loadNpy, loadTensors, restore, saveNpy, saveTensors } from 'tensoryard/plugins/checkpoint';
import { expect, test } from 'vitest';
import { expectFailure, npyBytes, openContext, openMesh, partsOf, writeBytes } from './support.js';

const [FILE, NPY] = ['mem://model.safetensors', 'mem://a.npy'];
const EVERY = Uint16Array.from({ length: 2 ** 16 }, (_, i) => i);
const bytesOf = (data: unknown) => Buffer.from((data as Uint8Array).buffer).toString('hex');

test.each([
  ['float16', 'F16', 'float32'],
  ['bfloat16', 'BF16', 'float32'],
  ['int8', 'I8', 'int32'],
] as const)('every %s is saved as itself, and loads widened unless it is kept', async (dtype, storedAs, wide) => {
  const ctx = await openContext();
  const shape = [128, 512];
  const x = ctx.tensor(dtype === 'int8' ? new Int8Array(EVERY) : EVERY, { dtype, shape, bits: dtype !== 'int8' });
  await saveTensors(ctx, FILE, { x });
  await saveNpy(ctx, NPY, x, { fortranOrder: true });
  for (const keepDtypes of [undefined, true]) {
    const loadsAs = keepDtypes ? dtype : wide;
    const { tensors } = await describeCheckpoint(ctx, FILE, { keepDtypes });
    expect(tensors.x).toEqual({ dtype: loadsAs, storedAs, shapes: [shape] });
    const values = await x.data({ bits: keepDtypes });
    const wanted = bytesOf(loadsAs === 'int32' ? Int32Array.from(values as Int8Array) : values);
    for (const y of [(await loadTensors(ctx, FILE, { keepDtypes })).x, await loadNpy(ctx, NPY, { keepDtypes })])
      expect([y.dtype, y.shape, bytesOf(await y.data({ bits: true })) === wanted]).toEqual([loadsAs, shape, true]);
  }
});

test('parts of narrow dtypes go back to their replicas', async () => {
  const { ctx, mesh } = await openMesh();
  for (const dtype of ['float16', 'bfloat16', 'int8'] as const) {
    const parts = [[-1, 2], [3]];
    const v = ctx.variable(mesh.pack(parts.map((values) => ctx.tensor(values, { dtype }))));
    await saveTensors(ctx, FILE, { v });
    v.assignAdd(v.read());
    await restore(ctx, FILE, { v });
    const { v: loaded } = await loadTensors(ctx, FILE, { device: mesh, keepDtypes: true });
    expect([loaded.dtype, await partsOf(mesh, loaded), await partsOf(mesh, v.read())]).toEqual([dtype, parts, parts]);
  }
});

test.each<[ValueType, ValueType, Literal[], Literal[] | [code: string, message: string]]>([
  ['float32', 'bfloat16', [1 + 2 ** -8, 1 + 3 * 2 ** -8, -Infinity, NaN], [1, 1 + 2 ** -6, -Infinity, NaN]],
  ['float64', 'float16', [1 + 2 ** -11 + 2 ** -40, 65519], [1 + 2 ** -10, 65504]],
  ['float16', 'bfloat16', [1 + 2 ** -10, 2 ** -24], [1, 2 ** -24]],
  ['float16', 'float32', [2 ** -24, -0], [2 ** -24, -0]],
  ['bfloat16', 'float64', [2 ** 100], [2 ** 100]],
  ['int64', 'int8', [-128n, 127n], [-128, 127]],
  ['int8', 'int64', [-128], [-128n]],
  ['int8', 'int32', [-128], [-128]],
  ['int32', 'int8', [1, 128], ['OUT_OF_RANGE', "tensor 'v' holds 128, which int8 cannot"]],
  ['int8', 'uint8', [-1], ['OUT_OF_RANGE', 'holds -1']],
  ['int64', 'int32', [2n ** 31n], ['OUT_OF_RANGE', 'holds 2147483648']],
  ['bfloat16', 'float16', [65536], ['OUT_OF_RANGE', 'holds 65536, which float16 cannot']],
  ['float64', 'float32', [1e39], ['OUT_OF_RANGE', 'float32 cannot']],
  ['int8', 'float32', [1], ['INVALID_ARGUMENT', 'int8[1] in the file']],
  ['float16', 'int8', [1], ['INVALID_ARGUMENT', 'float16[1] in the file']],
])('restoring %s into %s, case %#', async (from, to, saved, wanted) => {
  const ctx = await openContext();
  await saveTensors(ctx, FILE, { other: ctx.tensor(5), v: ctx.tensor(saved, { dtype: from }) });
  const [other, v] = [ctx.variable(0), ctx.variable(Array(saved.length).fill(0), { dtype: to })];
  const { tensors } = ctx.memory();
  if (typeof wanted[0] === 'string') {
    await expectFailure(() => restore(ctx, FILE, { other, v }), wanted[0] as never, wanted[1] as string);
    expect([ctx.memory().tensors, await other.read().array()]).toEqual([tensors, 0]);
  } else {
    await restore(ctx, FILE, { other, v });
    expect([v.dtype, await v.read().array()]).toEqual([to, wanted]);
  }
});

test('a .npy file has no big-endian bfloat16, and plain pairs of bytes are not taken for one', async () => {
  const ctx = await openContext();
  const x = ctx.tensor([1], { dtype: 'bfloat16' });
  await expectFailure(() => saveNpy(ctx, NPY, x, { byteOrder: 'big' }), 'INVALID_ARGUMENT', 'Leave out byteOrder');
  await writeBytes(ctx, NPY, npyBytes("{'descr': '|V2', 'fortran_order': False, 'shape': (1,), }", 2));
  await expectFailure(() => loadNpy(ctx, NPY), 'UNIMPLEMENTED', '|V2');
});
