// The file systems, and what a save leaves when it fails or is killed.
import { fork } from 'node:child_process';
import { once } from 'node:events';
import { chmodSync, lstatSync, readdirSync, statSync, symlinkSync } from 'node:fs';
import { join } from 'node:path';
import { setTimeout as sleep } from 'node:timers/promises';
import { pathToFileURL } from 'node:url';
import * as ops from 'tensoryard/ops';
import { createFile, loadNpy, loadTensors, openFile, saveTensors } from 'tensoryard/plugins/checkpoint';
import { describe, expect, onTestFinished, test, vi } from 'vitest';
import arrayDevice from '../parallel/array-device.mjs';
import { expectFailure, openContext, readBytes, temporaryFolder, writeBytes } from './support.js';

describe.each(['local', 'file://', 'mem://'])('%s', (kind) => {
  const newRoot = () =>
    kind === 'mem://' ? 'mem://run' : kind === 'local' ? temporaryFolder() : pathToFileURL(temporaryFolder()).href;

  test('a file appears at its commit, and reads by range', async () => {
    const ctx = await openContext();
    const path = `${newRoot()}/a b`;
    const writer = await createFile(ctx, path);
    const chunk = Buffer.from('abc');
    await writer.write(chunk);
    await writer.write(chunk.fill('d'));
    await expectFailure(() => openFile(ctx, path), 'NOT_FOUND', 'a b');
    await writer.commit();
    const file = await openFile(ctx, path);
    await writeBytes(ctx, path, Buffer.from('new'));
    expect([file.size, String(Buffer.from(await file.read(2, 3))), await file.read(6, 0)]).toEqual([
      6,
      'cdd',
      new Uint8Array(),
    ]);
    await expectFailure(() => file.read(4, 3), 'OUT_OF_RANGE', 'has 6 bytes');
    await expectFailure(() => file.read(-1, 3), 'INVALID_ARGUMENT', 'offset');
    await file.close();
    const dropped = await createFile(ctx, path);
    await dropped.write(chunk);
    await dropped.abort();
    expect(String(await readBytes(ctx, path))).toBe('new');
  });

  test('writes take only bytes, land in order without being awaited, and end at the commit', async () => {
    const ctx = await openContext();
    const path = `${newRoot()}/a`;
    const writer = await createFile(ctx, path);
    for (const other of ['text', Float32Array.of(1.5), 3])
      await expectFailure(() => writer.write(other as never), 'INVALID_ARGUMENT', 'Uint8Array');
    const chunks = Array.from({ length: 200 }, (_, i) => Buffer.alloc(i % 2 ? 1 : 10_000, i));
    await Promise.all([...chunks.map((chunk) => writer.write(chunk)), writer.commit()]);
    expect((await readBytes(ctx, path)).equals(Buffer.concat(chunks))).toBe(true);
    await expectFailure(() => writer.write(chunks[0]), 'FAILED_PRECONDITION', '/a');
    await expectFailure(() => writer.commit(), 'FAILED_PRECONDITION', '/a');
  });

  test('a directory is FAILED_PRECONDITION, and a missing file NOT_FOUND', async () => {
    const ctx = await openContext();
    const root = newRoot();
    await saveTensors(ctx, `${root}/a`, {});
    for (const path of [root, `${root}/`]) {
      await expectFailure(() => loadTensors(ctx, path), 'FAILED_PRECONDITION', 'is a directory');
      await expectFailure(() => saveTensors(ctx, path, {}), 'FAILED_PRECONDITION', 'is a directory');
    }
    await expectFailure(() => saveTensors(ctx, `${root}/new/`, {}), 'FAILED_PRECONDITION', 'is a directory');
    await expectFailure(() => saveTensors(ctx, `${root}/a/b`, {}), 'FAILED_PRECONDITION', `${root}/a/b`);
    await expectFailure(() => loadNpy(ctx, `${root}/b`), 'NOT_FOUND', `${root}/b`);
  });

  test('saves to one path land in the order of the calls', async () => {
    const ctx = await openContext();
    const path = `${newRoot()}/a`;
    const slow = Object.fromEntries(Array.from({ length: 50 }, (_, i) => [i, ctx.tensor(i)]));
    await Promise.all([saveTensors(ctx, path, slow), saveTensors(ctx, path, { last: ctx.tensor(1) })]);
    expect(Object.keys(await loadTensors(ctx, path))).toEqual(['last']);
  });
});

test('mem:// belongs to one context', async () => {
  const [first, second] = [await openContext(), await openContext()];
  await saveTensors(first, new URL('mem://a'), {});
  expect(await loadTensors(first, 'mem://a')).toEqual({});
  await expectFailure(() => loadTensors(second, 'mem://a'), 'NOT_FOUND', 'this context');
});

test('a local save needs its directory, keeps links and permissions, and leaves no other file', async () => {
  const ctx = await openContext();
  const folder = temporaryFolder();
  const [real, link] = [join(folder, 'real'), join(folder, 'link')];
  await expectFailure(() => saveTensors(ctx, join(folder, 'no', 'a'), {}), 'NOT_FOUND', 'its directory exists');
  await expectFailure(() => saveTensors(ctx, join(folder, 'a\0'), {}), 'INVALID_ARGUMENT', 'null bytes');
  await saveTensors(ctx, real, {});
  chmodSync(real, 0o600);
  symlinkSync(real, link);
  await saveTensors(ctx, link, { a: ctx.tensor(1) });
  expect([lstatSync(link).isSymbolicLink(), statSync(real).mode & 0o777]).toEqual([true, 0o600]);
  expect([Object.keys(await loadTensors(ctx, real)), readdirSync(folder).sort()]).toEqual([['a'], ['link', 'real']]);
});

test('a save through links makes the file that they lead to', async () => {
  const ctx = await openContext();
  const folder = temporaryFolder();
  symlinkSync('next', join(folder, 'link'));
  symlinkSync('real', join(folder, 'next'));
  await saveTensors(ctx, join(folder, 'link'), {});
  expect(['link', 'next', 'real'].map((name) => lstatSync(join(folder, name)).isFile())).toEqual([false, false, true]);
});

test('a save that fails or is aborted leaves the old file alone', async () => {
  const ctx = await openContext();
  const folder = temporaryFolder();
  const path = join(folder, 'model');
  await saveTensors(ctx, path, { old: ctx.tensor(1) });
  const device = await ctx.register(arrayDevice({ fault: 'stall', at: 'Neg' }));
  const [good, bad, stuck] = [ctx.tensor(1), ops.gather(ctx.tensor([1]), 5), ops.neg(ctx.tensor(1, { device }))];
  await expectFailure(() => saveTensors(ctx, path, { good, bad }), 'INVALID_ARGUMENT', 'GatherV2');
  await expectFailure(() => saveTensors(ctx, path, { good }, { signal: AbortSignal.abort() }), 'CANCELLED', 'signal');
  await expectFailure(
    () => saveTensors(ctx, path, { stuck }, { signal: AbortSignal.timeout(30) }),
    'DEADLINE_EXCEEDED',
    'signal',
  );
  await vi.waitFor(() => expect(readdirSync(folder)).toEqual(['model']), 10_000);
  expect(Object.keys(await loadTensors(ctx, path))).toEqual(['old']);
  await ctx.close({ timeoutMs: 1 });
});

test('a process killed during a save leaves the old file or the new one, whole', async () => {
  const ctx = await openContext();
  const folder = temporaryFolder();
  const path = join(folder, 'model');
  const interrupted = () => readdirSync(folder).length - 1;
  // Only a kill that leaves a temporary file behind is known to have struck during a save.
  for (let round = 0; interrupted() < 4; round++) {
    expect(round).toBeLessThan(40);
    const child = fork(new URL('./save-forever.mjs', import.meta.url), [path], { execArgv: [] });
    onTestFinished(() => void child.kill('SIGKILL'));
    let started = -1;
    child.on('message', (generation) => (started = generation as number));
    while (started < 1) await once(child, 'message');
    await sleep(2 + 3 * round);
    child.kill('SIGKILL');
    await once(child, 'close');
    const tensors = Object.values(await loadTensors(ctx, path));
    const values = new Set(tensors.flatMap((tensor) => [ops.min(tensor).dataSync()[0], ops.max(tensor).dataSync()[0]]));
    expect([tensors.length, values.size]).toEqual([8, 1]);
    expect([...values][0]).toBeGreaterThanOrEqual(started - 1);
  }
});
