// Archives, shards, files of several arrays, and nested structures.
import { mkdirSync, renameSync, symlinkSync, writeFileSync } from 'node:fs';
import { join } from 'node:path';
import { pathToFileURL } from 'node:url';
import { adam, API_VERSION, definePlugin, StatusError, type Context, type Tensor } from 'tensoryard';
import {
  createFile,
  describeCheckpoint,
  loadNpy,
  loadTensors,
  openFile,
  restore,
  saveTensors,
} from 'tensoryard/plugins/checkpoint';
import { describe, expect, test } from 'vitest';
import {
  expectFailure,
  npyBytes,
  openContext,
  openMesh,
  partsOf,
  safetensorsBytes,
  seeded,
  temporaryFolder,
  writeBytes,
} from './support.js';
import { floatsNpy, zipBytes } from './zip.js';

const FILE = 'mem://file';
const valuesOf = (tensors: Record<string, Tensor>) =>
  Object.fromEntries(Object.entries(tensors).map(([name, x]) => [name, Array.from(x.dataSync() as Float32Array)]));

/** Adds vault://, which reads mem:// and keeps account. It calls `onRead` before each read. */
async function useVault(ctx: Context) {
  const vault = { opened: [] as string[], open: 0, bytes: 0, lateReads: 0, onRead: (): unknown => undefined };
  const open = async (url: string) => {
    const file = await openFile(
      ctx,
      url.replace(/^\w+|\?.*/g, (part) => (part[0] === '?' ? '' : 'mem')),
    );
    let isClosed = false;
    vault.opened.push(url);
    vault.open++;
    const read = async (offset: number, length: number) => {
      await vault.onRead();
      vault.bytes += length;
      if (isClosed) vault.lateReads++;
      return file.read(offset, length);
    };
    return { size: file.size, read, close: async () => void ((isClosed = true), vault.open--) };
  };
  const system = { open, create: (url: string) => createFile(ctx, url) };
  await ctx.use(
    definePlugin({ name: 'vault', apiVersion: API_VERSION, setup: (host) => host.registerFileSystem('vault', system) }),
  );
  return vault;
}

describe.each([
  ['stored', 0],
  ['compressed', 8],
])('a %s .npz', (_, method) => {
  const large = Float32Array.from({ length: 250_000 }, seeded(1));
  const withLarge = zipBytes(
    [
      ['large.npy', floatsNpy(large)],
      ['small.npy', floatsNpy([1, 2])],
    ],
    method,
  );

  test('loads and restores, leaving out what is no array, and the later of two equal names counts', async () => {
    const { ctx, mesh } = await openMesh();
    const members: [string, Buffer][] = [
      ['layer/w.npy', floatsNpy([0, 0])],
      ['notes.txt', Buffer.from('hello')],
      ['__MACOSX/._b.npy', Buffer.alloc(4)],
      ['__proto__.npy', floatsNpy([])],
      ['layer/w.npy', floatsNpy([1, 2])],
    ];
    await writeBytes(ctx, FILE, zipBytes(members, method));
    expect(Object.entries(valuesOf(await loadTensors(ctx, FILE)))).toEqual([
      ['layer/w', [1, 2]],
      ['__proto__', []],
    ]);
    const w = ctx.variable(mesh.replicate([0, 0]));
    await restore(ctx, FILE, { layer: { w } });
    expect(await mesh.gather(ctx.device(mesh, () => w.read())).array()).toEqual([1, 2, 1, 2]);
    await expectFailure(() => loadTensors(ctx, FILE, { names: ['b'] }), 'NOT_FOUND', 'layer/w');
    await expectFailure(() => loadNpy(ctx, FILE), 'INVALID_ARGUMENT', /layer\/w.*loadTensors/);
  });

  test("is read through a plugin's file system, and only as far as is needed", async () => {
    const ctx = await openContext();
    const vault = await useVault(ctx);
    await writeBytes(ctx, FILE, withLarge);
    expect(valuesOf(await loadTensors(ctx, 'vault://file', { names: ['small'] }))).toEqual({ small: [1, 2] });
    expect((await describeCheckpoint(ctx, 'vault://file')).tensors.large.shapes).toEqual([[large.length]]);
    expect(vault.bytes).toBeLessThan(withLarge.length / 2);
    const loaded = (await loadTensors(ctx, 'vault://file')).large.dataSync() as Float32Array;
    expect(Buffer.from(loaded.buffer).equals(Buffer.from(large.buffer))).toBe(true);
    expect([vault.open, vault.lateReads]).toEqual([0, 0]);
  });

  test("gives its file system's failure or the signal's, whichever read that strikes", async () => {
    const ctx = await openContext();
    const vault = await useVault(ctx);
    await writeBytes(ctx, FILE, withLarge);
    for (const code of ['UNKNOWN', 'CANCELLED']) {
      let outcome = code;
      for (let last = 0; outcome === code; last++) {
        const abort = new AbortController();
        let reads = 0;
        vault.onRead = () =>
          reads++ >= last &&
          (code === 'UNKNOWN' ? Promise.reject(new Error('offline')) : (abort.abort(), new Promise(() => {})));
        outcome = await ctx
          .tidy(async () => (await loadTensors(ctx, 'vault://file', { signal: abort.signal }), 'loaded'))
          .catch((error) => error.code);
        expect(outcome).toBe(reads > last ? code : 'loaded');
      }
    }
    expect([vault.open, ctx.memory().tensors]).toEqual([0, 0]);
  });

  test('that has a changed value is DATA_LOSS, and restores nothing', async () => {
    const ctx = await openContext();
    const bytes = Buffer.from(withLarge);
    bytes[500_000] ^= 1;
    await writeBytes(ctx, FILE, bytes);
    const variables = { small: ctx.variable([0, 0]), large: ctx.variable(large) };
    await expectFailure(() => restore(ctx, FILE, variables), 'DATA_LOSS', "its array 'large'");
    expect(await variables.small.read().array()).toEqual([0, 0]);
  });

  test('that is cut or changed at any byte gives its right values or a clear error', async () => {
    const ctx = await openContext();
    const expected = { a: [1, 2, 3], b: [4] };
    const whole = zipBytes(
      Object.entries(expected).map(([name, values]) => [`${name}.npy`, floatsNpy(values)]),
      method,
    );
    for (let at = 0; at < whole.length; at++) {
      await writeBytes(ctx, FILE, whole.subarray(0, at));
      await expectFailure(() => loadTensors(ctx, FILE), 'DATA_LOSS', 'truncated');
      for (const mask of [2, 0x81]) {
        await writeBytes(ctx, FILE, Buffer.from(whole).fill(whole[at] ^ mask, at, at + 1));
        const outcome = await ctx.tidy(async () => valuesOf(await loadTensors(ctx, FILE))).catch((error) => error);
        if (outcome instanceof StatusError) expect(['DATA_LOSS', 'UNIMPLEMENTED']).toContain(outcome.code);
        else expect(outcome, `byte ${at}`).toEqual(expected);
      }
    }
    expect(ctx.memory().tensors).toBe(0);
  });
});

test.each<[string, string, Buffer]>([
  ['INVALID_ARGUMENT', 'PyTorch', zipBytes([['archive/data.pkl', Buffer.alloc(9)]])],
  ['UNIMPLEMENTED', 'method 12', zipBytes([['a.npy', floatsNpy([1])]], 12)],
  ['UNIMPLEMENTED', 'encrypted', zipBytes([['a.npy', floatsNpy([1])]], 8, 1)],
  ['DATA_LOSS', 'after its values', zipBytes([['a.npy', Buffer.concat([floatsNpy([1]), floatsNpy([2])])]])],
  ['DATA_LOSS', 'longer than', zipBytes([[`${'a'.repeat(1025)}.npy`, floatsNpy([1])]])],
  ['INVALID_ARGUMENT', 'git lfs pull', Buffer.from('version https://git-lfs.github.com/spec/v1\n')],
  ['INVALID_ARGUMENT', 'weight_map is undefined', Buffer.from('{"architectures": ["Bert"]}')],
  ['DATA_LOSS', 'not JSON', Buffer.from('{"weight_map": {"a": "b",}}')],
  ['DATA_LOSS', "'a' twice", Buffer.from('{"weight_map": {"a": "b", "a": "c"}}')],
])('another kind of file is %s, and the error says "%s"', async (code, cause, bytes) => {
  const ctx = await openContext();
  await writeBytes(ctx, FILE, bytes);
  await expectFailure(() => loadTensors(ctx, FILE), code, cause);
});

describe('shards', () => {
  const MAP = { a: 'one', b: 'two', c: 'one' };
  const indexOf = (weight_map: object) => Buffer.from(JSON.stringify({ metadata: { total_size: 12 }, weight_map }));

  async function saveShards(ctx: Context, folder: string, map: object = MAP): Promise<string> {
    const [a, b, c] = [1, 2, 3].map((value) => ctx.tensor([value]));
    await saveTensors(ctx, `${folder}/one`, { a, c, unlisted: a }, { metadata: { format: 'pt', shard: '1' } });
    await saveTensors(ctx, `${folder}/two`, { b, c: b }, { metadata: { format: 'pt', shard: '2' } });
    for (const tensor of [a, b, c]) tensor.dispose();
    return writeBytes(ctx, `${folder}/index.json`, indexOf(map));
  }

  test('load, restore and are described as one checkpoint', async () => {
    const ctx = await openContext();
    const path = await saveShards(ctx, 'mem://model');
    expect(valuesOf(await loadTensors(ctx, path))).toEqual({ a: [1], b: [2], c: [3] });
    const { metadata, tensors } = await describeCheckpoint(ctx, path);
    expect([metadata, Object.keys(tensors)]).toEqual([{ format: 'pt', total_size: '12' }, ['a', 'b', 'c']]);
    const [b, c] = [ctx.variable([0]), ctx.variable([0])];
    await restore(ctx, path, { b, c });
    expect(valuesOf({ b: b.read(), c: c.read() })).toEqual({ b: [2], c: [3] });
  });

  test("open once each and only if needed, through a plugin's file system", async () => {
    const ctx = await openContext();
    const vault = await useVault(ctx);
    await saveShards(ctx, 'mem://model');
    await loadTensors(ctx, 'vault://model/index.json?at=v/2', { names: ['a', 'c'] });
    expect([vault.opened.slice(1), vault.open]).toEqual([['vault://model/one?at=v/2'], 0]);
  });

  test('are found beside a link to their index, and beside a file URL', async () => {
    const ctx = await openContext();
    const [root, name] = [temporaryFolder(), 'two #1 100%'];
    const folder = join(root, 'a b');
    mkdirSync(join(folder, 'more'), { recursive: true });
    await saveShards(ctx, folder);
    renameSync(join(folder, 'two'), join(folder, 'more', name));
    writeFileSync(join(root, 'blob'), `\ufeff${indexOf({ a: './one', b: `more\\${name}` })}\r\n`);
    const link = join(folder, 'linked');
    symlinkSync(join(root, 'blob'), link);
    for (const path of [link, pathToFileURL(link), pathToFileURL(link).href])
      expect(valuesOf(await loadTensors(ctx, path))).toEqual({ a: [1], b: [2] });
  });

  test.each([[['w']], [['w', 'w@1']]])('keep the parts of a parallel value when the index lists %j', async (names) => {
    const { ctx, mesh } = await openMesh();
    await saveTensors(ctx, 'mem://one', { w: mesh.pack([[1], [2, 3]]) });
    await writeBytes(ctx, FILE, indexOf(Object.fromEntries(names.map((name) => [name, 'one']))));
    const loaded = await loadTensors(ctx, FILE, { device: mesh });
    expect([Object.keys(loaded), await partsOf(mesh, loaded.w)]).toEqual([['w'], [[1], [2, 3]]]);
  });

  test.each<[unknown, string, string]>([
    ['three', 'NOT_FOUND', "its shard 'three'"],
    ['one', 'DATA_LOSS', "its shard 'one' has no tensor 'b'"],
    ['index.json', 'DATA_LOSS', 'not safetensors'],
    ...['../two', 'x/../../two', '..\\two', '%2e%2e/two', '/two', 'C:\\two', 'mem://model/two', '', 2].map(
      (path): [unknown, string, string] => [path, 'INVALID_ARGUMENT', "in the index's folder"],
    ),
  ])('named %j are %s, and nothing stays open', async (b, code, message) => {
    const ctx = await openContext();
    const vault = await useVault(ctx);
    await saveShards(ctx, 'mem://model', { ...MAP, b });
    await expectFailure(() => loadTensors(ctx, 'vault://model/index.json'), code, message);
    expect([vault.open, ctx.memory().tensors]).toEqual([0, 0]);
  });
});

test('an array is reached past others that cannot be loaded, if their size is known', async () => {
  const ctx = await openContext();
  const pair = (descr: string, bytes: number) =>
    npyBytes(`{'descr': '${descr}', 'fortran_order': False, 'shape': (2,)}`, bytes);
  const others = [pair('<U3', 24), pair('|S5', 10), pair('<c8', 16), pair('<M8[D]', 16)];
  await writeBytes(ctx, FILE, Buffer.concat([...others, floatsNpy([3]), pair('|O', 9), floatsNpy([4])]));
  expect(await (await loadNpy(ctx, FILE, { index: 4 })).array()).toEqual([3]);
  await expectFailure(() => loadNpy(ctx, FILE, { index: 1 }), 'UNIMPLEMENTED', "array 1 has the dtype '|S5'");
  await expectFailure(() => loadNpy(ctx, FILE, { index: 6 }), 'UNIMPLEMENTED', 'cannot be skipped');
  await writeBytes(ctx, FILE, pair('<U3', 23));
  await expectFailure(() => loadNpy(ctx, FILE, { index: 1 }), 'DATA_LOSS', 'truncated');
});

test('a .npy file gives its first array, or the one asked for', async () => {
  const ctx = await openContext();
  await writeBytes(ctx, FILE, Buffer.concat([floatsNpy([1, 2]), floatsNpy([]), floatsNpy([3])]));
  expect(await (await loadNpy(ctx, FILE)).array()).toEqual([1, 2]);
  expect(await (await loadNpy(ctx, FILE, { index: 2 })).array()).toEqual([3]);
  await expectFailure(() => loadNpy(ctx, FILE, { index: 3 }), 'OUT_OF_RANGE', 'from 0 to 2');
});

test('any byte but 0 is true', async () => {
  const ctx = await openContext();
  const [data, expected] = [Buffer.of(0, 1, 2, 255), Uint8Array.of(0, 1, 1, 1)];
  await writeBytes(ctx, FILE, npyBytes("{'descr': '|b1', 'fortran_order': False, 'shape': (4,)}", data));
  expect(await (await loadNpy(ctx, FILE)).data()).toEqual(expected);
  await writeBytes(ctx, FILE, safetensorsBytes({ a: { dtype: 'BOOL', shape: [4], data_offsets: [0, 4] } }, data));
  expect(await (await loadTensors(ctx, FILE)).a.data()).toEqual(expected);
});

describe('a nested structure', () => {
  test("is saved and restored under its optimizer's names", async () => {
    const ctx = await openContext();
    const model = { layers: [{ w: ctx.variable([1]) }, { w: ctx.variable([2]) }], none: {} };
    const optimizer = adam(model);
    await saveTensors(ctx, FILE, { ...model, ...optimizer.state });
    const names = Object.keys(await loadTensors(ctx, FILE));
    expect(names).toEqual(['layers/0/w', 'layers/1/w', ...Object.keys(optimizer.state)]);
    expect(names.slice(2).every((name) => /^layers\/[01]\/w\//.test(name))).toBe(true);
    for (const { w } of model.layers) w.assign([0]);
    await restore(ctx, FILE, model);
    expect(model.layers.map(({ w }) => w.read().dataSync()[0])).toEqual([1, 2]);

    await saveTensors(ctx, FILE, model.layers);
    await restore(ctx, FILE, model.layers.toReversed());
    expect(model.layers.map(({ w }) => w.read().dataSync()[0])).toEqual([2, 1]);
  });

  test('is refused if a value would be lost', async () => {
    const ctx = await openContext();
    const x = ctx.variable(1);
    const cycle: any = { x };
    cycle.again = cycle;
    class Layer {
      #w = x;
      get w() {
        return this.#w;
      }
    }
    const mistakes: [any, string][] = [
      [{ 'a/b': x, a: { b: x } }, "both named 'a/b'"],
      [{ a: { b: new Map([['x', x]]) } }, "'a/b' is Map"],
      [{ a: [new Layer()] }, "'a/0' is Layer"],
      [{ a: [x, null] }, "'a/1' is null"],
      [cycle, 'inside itself'],
    ];
    for (const [values, message] of mistakes) {
      await expectFailure(() => saveTensors(ctx, FILE, values), 'INVALID_ARGUMENT', message);
      await expectFailure(() => restore(ctx, FILE, values), 'INVALID_ARGUMENT', message);
    }
  });
});
