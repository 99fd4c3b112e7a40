// File systems that plugins add by URL scheme.
import { API_VERSION, definePlugin, type Context, type FileSystem } from 'tensoryard';
import { createFile, loadTensors, openFile, saveTensors } from 'tensoryard/plugins/checkpoint';
import { expect, test } from 'vitest';
import { expectFailure, openContext } from './support.js';

/** Adds vault://, which keeps its files in mem:// and lists the calls that it gets. `changes` replace members of its files. */
async function useVault(ctx: Context, changes: Record<string, () => unknown> = {}): Promise<string[]> {
  const calls: string[] = [];
  const watched = (file: any) =>
    new Proxy(file, {
      get: (_, key: string) =>
        typeof file[key] !== 'function'
          ? file[key]
          : (...args: unknown[]) => (calls.push(key), (changes[key] ?? file[key])(...args)),
    });
  const vault: FileSystem = {
    open: async (url) => watched(await openFile(ctx, url.replace(/^\w+/, 'mem'))),
    create: async (url) => watched(await createFile(ctx, url.replace(/^\w+/, 'mem'))),
  };
  await ctx.use(
    definePlugin({
      name: 'vault',
      apiVersion: API_VERSION,
      setup: (host) => void host.registerFileSystem('vault', vault),
    }),
  );
  return calls;
}

test('a scheme works once a plugin adds it, and only what is asked for is read', async () => {
  const ctx = await openContext();
  const tensors = { a: ctx.tensor(1), b: ctx.tensor(2) };
  await expectFailure(() => saveTensors(ctx, 'vault://a', tensors), 'UNIMPLEMENTED', 'registerFileSystem');
  const calls = await useVault(ctx);
  await saveTensors(ctx, 'vault://a', tensors);
  expect(calls.splice(0)).toEqual(['write', 'write', 'write', 'commit']);
  expect(await (await loadTensors(ctx, 'VAULT://a', { names: ['b'] })).b.array()).toBe(2);
  expect(calls).toEqual(['read', 'read', 'read', 'close']);
});

test.each([
  ['throws', () => Promise.reject(new Error('no signal')), 'UNKNOWN', 'vault://a: no signal'],
  ['never answers', () => new Promise(() => {}), 'DEADLINE_EXCEEDED', 'signal'],
])('when a file system %s, the file is aborted or closed and nothing leaks', async (_, broken, code, message) => {
  const ctx = await openContext();
  const tensors = { a: ctx.tensor(1) };
  await saveTensors(ctx, 'mem://a', tensors);
  const calls = await useVault(ctx, { write: broken, read: broken });
  const before = ctx.memory();
  await expectFailure(() => saveTensors(ctx, 'vault://a', tensors, { signal: AbortSignal.timeout(20) }), code, message);
  await expectFailure(() => loadTensors(ctx, 'vault://a', { signal: AbortSignal.timeout(20) }), code, message);
  expect([calls, ctx.memory()]).toEqual([['write', 'abort', 'read', 'close'], before]);
});

test('a short read is DATA_LOSS', async () => {
  const ctx = await openContext();
  await saveTensors(ctx, 'mem://a', {});
  await useVault(ctx, { read: async () => new Uint8Array(3) });
  await expectFailure(() => loadTensors(ctx, 'vault://a'), 'DATA_LOSS', 'gave 3 bytes for a read of 8');
});
