// Folders, raw files and sample tensors for the tests of checkpoints.
import { mkdtempSync, rmSync } from 'node:fs';
import { tmpdir } from 'node:os';
import { join } from 'node:path';
import type { Context, Tensor } from 'tensoryard';
import { createFile, openFile } from 'tensoryard/plugins/checkpoint';
import { onTestFinished } from 'vitest';

export { expectFailure, failure, openContext, openMesh, partsOf, replicasOf, seeded } from '../parallel/support.js';

export function temporaryFolder(): string {
  const folder = mkdtempSync(join(tmpdir(), 'tensoryard-'));
  onTestFinished(() => rmSync(folder, { recursive: true, force: true }));
  return folder;
}

export async function writeBytes(ctx: Context, path: string, bytes: Uint8Array): Promise<string> {
  const file = await createFile(ctx, path);
  await file.write(bytes);
  await file.commit();
  return path;
}

export async function readBytes(ctx: Context, path: string): Promise<Buffer> {
  const file = await openFile(ctx, path);
  return Buffer.from(await file.read(0, file.size).finally(() => file.close()));
}

export function safetensorsBytes(header: object | string, data: number | Uint8Array = 0): Buffer {
  const json = Buffer.from(typeof header === 'string' ? header : JSON.stringify(header));
  const length = Buffer.alloc(8);
  length.writeBigUInt64LE(BigInt(json.length));
  return Buffer.concat([length, json, typeof data === 'number' ? Buffer.alloc(data) : data]);
}

export function npyBytes(dict: string, data: number | Uint8Array = 0): Buffer {
  const prefix = Buffer.from('\x93NUMPY\x01\x00..', 'latin1');
  prefix.writeUInt16LE(dict.length, 8);
  return Buffer.concat([prefix, Buffer.from(dict), typeof data === 'number' ? Buffer.alloc(data) : data]);
}

/** Every dtype that files hold, with its extremes. */
export function sampleTensors(ctx: Context): Record<string, Tensor> {
  return {
    bool: ctx.tensor([true, false, true]),
    float32: ctx.tensor([
      [-0, NaN, Infinity],
      [2 ** -149, 1.5, -3e38],
    ]),
    uint8: ctx.tensor(Uint8Array.of(0, 255, 7)),
    float64: ctx.tensor(
      Float64Array.from({ length: 24 }, (_, i) => i / 3),
      { shape: [2, 3, 4] },
    ),
    int32: ctx.tensor(
      [
        [-(2 ** 31), 1],
        [2, 2 ** 31 - 1],
      ],
      { dtype: 'int32' },
    ),
    int64: ctx.tensor([[-(2n ** 63n), 2n ** 63n - 1n, 5n]]),
    scalar: ctx.tensor(7),
    empty: ctx.tensor([], { shape: [2, 0, 3] }),
  };
}

export function contentsOf(tensors: Record<string, Tensor>): Map<string, unknown> {
  return new Map(
    Object.entries(tensors).map(([name, tensor]) => [name, [tensor.dtype, tensor.shape, tensor.dataSync()]]),
  );
}
