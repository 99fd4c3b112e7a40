// Every format against NumPy and the safetensors library, in both directions.
import { execFileSync, spawnSync } from 'node:child_process';
import { join } from 'node:path';
import { fileURLToPath } from 'node:url';
import type { NumericData, Tensor } from 'tensoryard';
import { describeCheckpoint, loadNpy, loadTensors, saveNpy, saveTensors } from 'tensoryard/plugins/checkpoint';
import { describe, expect, test } from 'vitest';
import { expectFailure, openContext, openMesh, sampleTensors, temporaryFolder } from './support.js';

// Naming an interpreter makes these tests required.
const named = process.env.TENSORYARD_NUMPY_PYTHON;
const python = named ?? 'python3';
const skipped = !named && spawnSync(python, ['-c', 'import numpy, safetensors, ml_dtypes']).status !== 0;
if (skipped) {
  process.stderr.write(
    'Skipping the checks against NumPy and safetensors: set TENSORYARD_NUMPY_PYTHON to a Python that has numpy, safetensors and ml_dtypes.\n',
  );
}

function reference(command: 'read' | 'write' | 'write_others' | 'narrow', folder: string): Record<string, any> {
  const script = fileURLToPath(new URL('./reference.py', import.meta.url));
  return JSON.parse(
    execFileSync(python, [script, command, folder], { encoding: 'utf8', maxBuffer: 2 ** 26, timeout: 50_000 }),
  );
}

const described = (tensor: Tensor) => ({
  dtype: tensor.dtype,
  shape: tensor.shape,
  hex: Buffer.from((tensor.dataSync({ bits: true }) as NumericData).buffer).toString('hex'),
});
const allDescribed = (tensors: Record<string, Tensor>) =>
  Object.fromEntries(Object.entries(tensors).map(([name, tensor]) => [name, described(tensor)]));

describe.skipIf(skipped)('NumPy and safetensors', () => {
  test('what they write loads bit for bit, including every float16 and bfloat16', async () => {
    const ctx = await openContext();
    const folder = temporaryFolder();
    const { 'all.safetensors': tensors, ...arrays } = reference('write', folder);
    expect(Object.keys(arrays)).toHaveLength(14 * 12);
    for (const [name, array] of Object.entries(arrays)) {
      expect(described(await loadNpy(ctx, join(folder, name))), name).toEqual(array);
    }
    expect(allDescribed(await loadTensors(ctx, join(folder, 'all.safetensors')))).toEqual(tensors);
    expect((await describeCheckpoint(ctx, join(folder, 'all.safetensors'))).metadata).toEqual({ from: 'python' });
  });

  test('their archives, shards and files of several arrays load', async () => {
    const ctx = await openContext();
    const folder = temporaryFolder();
    const expected = reference('write_others', folder);
    for (const name of ['stored.npz', 'compressed.npz', 'model.safetensors.index.json'])
      expect(allDescribed(await loadTensors(ctx, join(folder, name))), name).toEqual(expected);
    for (const [index, array] of Object.values(expected).entries())
      expect(described(await loadNpy(ctx, join(folder, 'several.npy'), { index }))).toEqual(array);
    expect(await loadTensors(ctx, join(folder, 'none.npz'))).toEqual({});

    const mixed = join(folder, 'mixed.npz');
    expect((await describeCheckpoint(ctx, mixed)).tensors).toEqual({
      arr_0: { dtype: 'float64', storedAs: '<f8', shapes: [[3]] },
      text: { dtype: undefined, storedAs: '<U1', shapes: [[1]] },
      objects: { dtype: undefined, storedAs: '|O', shapes: [[1]] },
      fields: { dtype: undefined, storedAs: 'structured', shapes: [[2]] },
    });
    await expectFailure(() => loadTensors(ctx, mixed), 'UNIMPLEMENTED', 'names option');
    expect(await (await loadTensors(ctx, mixed, { names: ['arr_0'] })).arr_0.array()).toEqual([0, 1, 2]);
  });

  test('every float16, bfloat16 and int8 goes both ways as itself', async () => {
    const ctx = await openContext();
    const folder = temporaryFolder();
    const [every, shape] = [Uint16Array.from({ length: 2 ** 16 }, (_, i) => i), [128, 512]];
    const tensors = {
      float16: ctx.tensor(every, { dtype: 'float16', shape, bits: true }),
      bfloat16: ctx.tensor(every, { dtype: 'bfloat16', shape, bits: true }),
      int8: ctx.tensor(new Int8Array(every), { dtype: 'int8', shape }),
    };
    await saveTensors(ctx, join(folder, 'ours.safetensors'), tensors);
    for (const [name, x] of Object.entries(tensors)) {
      await saveNpy(ctx, join(folder, `${name}-plain.npy`), x);
      const byteOrder = name === 'bfloat16' ? 'little' : 'big';
      await saveNpy(ctx, join(folder, `${name}-turned.npy`), x, { fortranOrder: true, byteOrder });
    }
    const intact = Object.keys(tensors).map((name) => [name, Array(3).fill([name, true])]);
    expect(reference('narrow', folder)).toEqual(Object.fromEntries(intact));
    const options = { keepDtypes: true };
    for (const name of ['theirs.safetensors', 'theirs.npz'])
      expect(allDescribed(await loadTensors(ctx, join(folder, name), options)), name).toEqual(allDescribed(tensors));
    for (const [name, x] of Object.entries(tensors))
      expect(described(await loadNpy(ctx, join(folder, `${name}.npy`), options)), name).toEqual(described(x));
  });

  test('they read what is saved, bit for bit', async () => {
    const { ctx, mesh } = await openMesh();
    const folder = temporaryFolder();
    const tensors = sampleTensors(ctx);
    const [first, second] = [ctx.tensor([1]), ctx.tensor([2, 3])];
    const parallel = { 重み: mesh.pack([first, second]), equal: mesh.replicate(first) };
    await saveTensors(ctx, join(folder, 'all.safetensors'), { ...tensors, ...parallel }, { metadata: { step: '3' } });
    const expected: Record<string, unknown> = {
      'all.safetensors': allDescribed({ ...tensors, 重み: first, '重み@1': second, equal: first }),
      metadata: { step: '3', 'tensoryard.parts': '{"重み":2}' },
    };
    for (const [name, tensor] of Object.entries(tensors)) {
      for (let form = 0; form < 12; form++) {
        const options = {
          byteOrder: form & 1 ? 'big' : 'little',
          fortranOrder: !!(form & 2),
          version: (form >> 2) + 1,
        };
        await saveNpy(ctx, join(folder, `${name}-${form}.npy`), tensor, options as never);
        const order = name === 'bool' || name === 'uint8' ? '|' : form & 1 ? '>' : '<';
        const fortran = options.fortranOrder && ['float32', 'float64', 'int32'].includes(name);
        expected[`${name}-${form}.npy`] = { ...described(tensor), version: options.version, order, fortran };
      }
    }
    expect(reference('read', folder)).toEqual(expected);
  });
});
