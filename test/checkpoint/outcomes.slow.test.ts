// What a save says of itself is what happened to the file, on mounts that are slow or refuse things.
import { spawnSync } from 'node:child_process';
import { chmodSync, promises as fs, readdirSync, readFileSync, statSync, writeFileSync } from 'node:fs';
import { syncBuiltinESMExports } from 'node:module';
import { join } from 'node:path';
import { setImmediate as turn } from 'node:timers/promises';
import { API_VERSION, definePlugin, type Context, type WritableFile } from 'tensoryard';
import { createFile, describeCheckpoint, openFile, saveTensors } from 'tensoryard/plugins/checkpoint';
import { profiler } from 'tensoryard/plugins/profiler';
import { describe, expect, onTestFinished, test, vi } from 'vitest';
import { expectFailure, openContext, temporaryFolder } from './support.js';

const save = (ctx: Context, path: string, name: string, signal?: AbortSignal) =>
  saveTensors(ctx, path, {}, { metadata: { name }, signal });
const nameAt = async (ctx: Context, path: string) => (await describeCheckpoint(ctx, path)).metadata.name;
const refusal = (code: string) => Promise.reject(Object.assign(new Error(`${code}: refused`), { code }));

/** Until the test ends, `change` stands in for a function of fs/promises or a method of its file handles. */
async function replace(name: string, change: (real: () => Promise<unknown>) => Promise<unknown>): Promise<void> {
  const handle = await fs.open(import.meta.filename);
  await handle.close();
  const owner = name === 'rename' ? fs : Object.getPrototypeOf(handle);
  const real = owner[name];
  owner[name] = function (...args: unknown[]) {
    return change(() => real.apply(this, args));
  };
  syncBuiltinESMExports();
  onTestFinished(() => ((owner[name] = real), syncBuiltinESMExports()));
}

describe('a local save', () => {
  async function withOldFile() {
    const [ctx, folder] = [await openContext(), temporaryFolder()];
    const path = join(folder, 'model');
    await save(ctx, path, 'old');
    const expectOnly = async (name: string) => {
      await vi.waitFor(() => expect(readdirSync(folder)).toEqual(['model']), 10_000);
      expect(await nameAt(ctx, path)).toBe(name);
    };
    return { ctx, path, expectOnly, abort: new AbortController() };
  }

  test('that is aborted while it flushes is CANCELLED, and never lands', async () => {
    const { ctx, path, expectOnly, abort } = await withOldFile();
    await replace('sync', (real) => (abort.abort(), real()));
    await expectFailure(() => save(ctx, path, 'new', abort.signal), 'CANCELLED', 'signal');
    await expectOnly('old');
  });

  test('that is aborted during its rename succeeds', async () => {
    const { ctx, path, expectOnly, abort } = await withOldFile();
    await replace('rename', (real) => (abort.abort(), real()));
    await save(ctx, path, 'new', abort.signal);
    await expectOnly('new');
  });

  test('that is aborted at any moment says which file is there', async () => {
    const { ctx, path, expectOnly } = await withOldFile();
    let expected = 'old';
    for (let calls = 0; calls < 20; calls++) {
      const abort = new AbortController();
      const saving = save(ctx, path, `${calls}`, abort.signal).then(
        () => (expected = `${calls}`),
        (error) => expect(error.code).toBe('CANCELLED'),
      );
      for (let k = 0; k < calls; k++) await fs.stat(path);
      abort.abort();
      await saving;
      await expectOnly(expected);
    }
  });

  test.each([
    ['chmod', 'EPERM'],
    ['chmod', 'ENOTSUP'],
    ['sync', 'EINVAL'],
  ])('works where %s is refused with %s, and stays private', async (call, code) => {
    const { ctx, path, expectOnly } = await withOldFile();
    chmodSync(path, 0o600);
    await replace(call, () => refusal(code));
    await save(ctx, path, 'new');
    await expectOnly('new');
    expect(statSync(path).mode & 0o777).toBe(0o600);
  });

  test('fails if its flush does', async () => {
    const { ctx, path, expectOnly } = await withOldFile();
    await replace('sync', () => refusal('ENOSPC'));
    await expectFailure(() => save(ctx, path, 'new'), 'RESOURCE_EXHAUSTED', 'ENOSPC');
    await expectOnly('old');
  });

  test('tries a rename again while the file is in use', async () => {
    const { ctx, path, expectOnly } = await withOldFile();
    const codes = ['EPERM', 'EBUSY', 'EACCES'];
    await replace('rename', (real) => (codes.length > 0 ? refusal(codes.pop()!) : real()));
    await save(ctx, path, 'new');
    await expectOnly('new');
  });

  test('gives up on a rename that stays refused, and sooner for its signal', async () => {
    const { ctx, path, expectOnly, abort } = await withOldFile();
    let tries = 0;
    await replace('rename', () => (++tries === 2 && abort.abort(), refusal('EPERM')));
    await expectFailure(() => save(ctx, path, 'new', abort.signal), 'CANCELLED', 'signal');
    expect(tries).toBe(2);
    await expectFailure(() => save(ctx, path, 'new'), 'PERMISSION_DENIED', 'EPERM');
    await expectOnly('old');
  });
});

describe("a save on a plugin's file system that is aborted during its commit", () => {
  /** The first commit under slow:// aborts the signal, and then waits for `before`. */
  async function withSlowCommit(before: (signal: AbortSignal) => Promise<unknown>) {
    const [ctx, abort] = [await openContext(), new AbortController()];
    const create = async (url: string): Promise<WritableFile> => {
      const file = await createFile(ctx, url.replace(/^\w+/, 'mem'));
      const commit: WritableFile['commit'] = async (options) => {
        if (!abort.signal.aborted) await (abort.abort(), before(options!.signal!));
        await file.commit();
      };
      return { ...file, commit };
    };
    const slow = { create, open: (url: string) => openFile(ctx, url.replace(/^\w+/, 'mem')) };
    await ctx.use(
      definePlugin({ name: 'slow', apiVersion: API_VERSION, setup: (host) => host.registerFileSystem('slow', slow) }),
    );
    await save(ctx, 'mem://a', 'old');
    return { ctx, saving: save(ctx, 'slow://a', 'new', abort.signal) };
  }

  test('succeeds if the commit does', async () => {
    const { ctx, saving } = await withSlowCommit(() => turn());
    await saving;
    expect(await nameAt(ctx, 'slow://a')).toBe('new');
  });

  test('is CANCELLED if the commit heeds the signal', async () => {
    const { ctx, saving } = await withSlowCommit(async (signal) => signal.throwIfAborted());
    await expectFailure(() => saving, 'CANCELLED', 'signal');
    expect(await nameAt(ctx, 'slow://a')).toBe('old');
  });

  test('is not UNKNOWN for time that the process spent standing still', async () => {
    let answer!: (value?: unknown) => void;
    const { saving } = await withSlowCommit(() => new Promise((resolve) => (answer = resolve)));
    await turn();
    Atomics.wait(new Int32Array(new SharedArrayBuffer(4)), 0, 0, 3100);
    setTimeout(answer, 10);
    await expect(saving).resolves.toBeUndefined();
  });

  test('is UNKNOWN if the commit does not answer, and still lands before a later save', async () => {
    let answer!: (value?: unknown) => void;
    const { ctx, saving } = await withSlowCommit(() => new Promise((resolve) => (answer = resolve)));
    await expectFailure(() => saving, 'UNKNOWN', 'may yet land');
    await expectFailure(() => save(ctx, 'slow://a', 'hasty', AbortSignal.timeout(10)), 'DEADLINE_EXCEEDED', 'signal');
    const later = save(ctx, 'SLOW://a', 'later');
    await turn();
    expect(await nameAt(ctx, 'slow://a')).toBe('old');
    answer();
    await later;
    expect(await nameAt(ctx, 'slow://a')).toBe('later');
  });
});

describe('writeTrace', () => {
  test('keeps the old file when the disk fills', async () => {
    const folder = temporaryFolder();
    const path = join(folder, 'trace.json');
    writeFileSync(path, 'old');
    await replace('write', (real) => real().then(() => refusal('ENOSPC')));
    await expectFailure(() => profiler().writeTrace(path), 'FAILED_PRECONDITION', 'ENOSPC');
    expect([readdirSync(folder), readFileSync(path, 'utf8')]).toEqual([['trace.json'], 'old']);
  });

  test('gives one remedy for a bad path', async () => {
    const folder = temporaryFolder();
    await expect(profiler().writeTrace(folder)).rejects.toThrow(/is a directory\. Give the path of a file\.$/);
    await expect(profiler().writeTrace(join(folder, 'no/t.json'))).rejects.toThrow(/its directory exists\.$/);
  });

  test.skipIf(process.platform === 'win32')('writes to a pipe, and after its context has closed', async () => {
    const [ctx, profile, pipe] = [await openContext(), profiler(), join(temporaryFolder(), 'pipe')];
    await ctx.use(profile);
    await ctx.close();
    spawnSync('mkfifo', [pipe]);
    const [text] = await Promise.all([fs.readFile(pipe, 'utf8'), profile.writeTrace(pipe)]);
    expect(JSON.parse(text)).toEqual(profile.trace());
  });
});
