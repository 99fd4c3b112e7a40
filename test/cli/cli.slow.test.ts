// The `tensoryard` command, run as a process.
import { existsSync, readdirSync, readFileSync, symlinkSync } from 'node:fs';
import { join } from 'node:path';
import { describe, expect, test } from 'vitest';
import { CLI, node, outputOf, project, ROOT, type Ended } from '../support/processes.js';

const cli = (cwd: string, ...args: string[]) => node(cwd, CLI, ...args);

async function expectMistake(ending: Promise<Ended>, ...fragments: string[]): Promise<void> {
  const { status, stdout, stderr } = await ending;
  expect({ status, stdout }, stderr).toEqual({ status: 2, stdout: '' });
  for (const fragment of fragments) expect(stderr).toContain(fragment);
  expect(stderr).not.toMatch(/^\s+at /m);
}

const DEVICE = `
import { isMainThread } from 'node:worker_threads';
import { defineDevice } from 'tensoryard/sdk';
export default ({ scale = -1, name = isMainThread ? 'ACME:0' : 'THREAD:0' }) => {
  console.log('a line from the plugin');
  return defineDevice({
    name,
    copyIn: ({ data }) => data,
    copyOut: (data) => data,
    kernels: { Neg: { dtypes: ['float32'], run: ({ inputs }) => [inputs[0].payload.map((x) => scale * x)] } },
  });
};`;
const plugin = (type: string, apiVersion = 1) => `
import { fakeDevice } from 'tensoryard/testing';
export default { name: '${type}', apiVersion: ${apiVersion}, setup: (host) => host.registerDevice(fakeDevice({ name: '${type}:0' })) };`;

test('help, the version and usage errors', async () => {
  expect(await outputOf(cli(ROOT, '--help'))).toMatch(/new .*<dir>[^]*check .*<module>[^]*devices/);
  expect((await outputOf(cli(ROOT, '--version'))).trim()).toBe(
    JSON.parse(readFileSync('package.json', 'utf8')).version,
  );
  await expectMistake(cli(ROOT, 'chek'), 'Did you mean check?');
  await expectMistake(cli(ROOT, 'check', 'x.mjs', '--tolerance', 'loose'), 'Give a number');
  await expectMistake(cli(ROOT), 'Usage: tensoryard');
});

describe('check', () => {
  test('passes a sound device, and prints what it covers', async () => {
    const output = await outputOf(cli(project({ 'my device.mjs': DEVICE }), 'check', 'my device.mjs'));
    expect(output).toContain('Native: 1 op: Neg (float32)');
    expect(output).toMatch(/ACME:0: \d+ passed, 0 failed, 0 skipped\n$/);
  });

  test.each([
    [[], 'ACME:0'],
    [['--worker'], 'THREAD:0'],
  ])('fails a wrong one with clean JSON, given %j', async (flags, device) => {
    const args = ['check', './acme.mjs', '--json', '--options', '{"scale":1}', '--only', 'Neg', ...flags];
    const { status, stdout } = await cli(project({ 'acme.mjs': DEVICE }), ...args);
    expect(status).toBe(1);
    const report = JSON.parse(stdout);
    expect(report.device).toBe(device);
    expect(report.failures[0]).toMatchObject({ id: 'op/Neg/float32/sample-0', code: expect.stringContaining('Neg') });
  });

  test("loads TypeScript, and adds flags to the settings file's options", async () => {
    const config = `export default { plugins: ['./acme.ts'], check: { only: ['Neg'], skip: { gradient: 'later' }, tolerance: 0.1 } };`;
    const files = {
      'package.json': '{"type":"module"}',
      'acme.ts': `enum Unused { A }\n${DEVICE}`,
      'tensoryard.config.mjs': config,
    };
    const args = ['check', 'acme.ts', '--json', '--options', '{"scale":-1.01}', '--skip', 'shape-67'];
    const { device, skips } = JSON.parse(await outputOf(cli(project(files, ['tsx']), ...args)));
    expect(device).toBe('ACME:1');
    expect(new Set(skips.map(({ reason }: any) => reason))).toEqual(new Set(['later', '--skip shape-67']));
  });

  test('ends even if the device keeps the process alive', async () => {
    const folder = project({ 'acme.mjs': `${DEVICE}\nsetInterval(() => {}, 1000);` });
    expect(await outputOf(cli(folder, 'check', 'acme.mjs', '--only', 'storage'))).toContain('0 failed');
  });

  test('says what is wrong with a module', async () => {
    const folder = project({
      'plugin.mjs': `${plugin('GPU')}\nexport const make = () => {};`,
      'bad.mjs': 'export default (;',
      'model.onnx': '',
    });
    await expectMistake(cli(folder, 'check', 'absent.mjs'), 'absent.mjs does not exist');
    await expectMistake(cli(folder, 'check', 'bad.mjs'), 'bad.mjs cannot be loaded');
    await expectMistake(cli(folder, 'check', 'model.onnx'), '--model FILE');
    await expectMistake(cli(folder, 'check', 'plugin.mjs'), 'makes a new device', 'make with --export');
  });
});

describe('devices', () => {
  const names = async (folder: string, ...args: string[]) =>
    JSON.parse(await outputOf(cli(folder, 'devices', '--json', ...args))).map(
      ({ name }: any) => name.split('device:')[1],
    );

  test('lists those of the settings file and of --plugin, each once, and finds none by scanning', async () => {
    const folder = project({
      'tensoryard.config.mjs': `\uFEFFexport default {\r\n  cpus: 2, plugins: ['./gpu.mjs'] };\r\n`,
      'gpu.mjs': plugin('GPU'),
      'acme.mjs': DEVICE,
      'node_modules/tensoryard-tpu/package.json': '{"type":"module","exports":{"import":"./index.js"}}',
      'node_modules/tensoryard-tpu/index.js': plugin('TPU'),
      'other/settings.mjs': `import tpu from 'tensoryard-tpu'; export default { plugins: [tpu, '../acme.mjs'] };`,
    });
    symlinkSync('gpu.mjs', join(folder, 'link.mjs'));
    expect(await names(folder, '--plugin', 'acme.mjs', '--plugin', 'link.mjs')).toEqual([
      'CPU:0',
      'CPU:1',
      'GPU:0',
      'ACME:0',
    ]);
    expect(await names(folder, '--config', 'other/settings.mjs')).toEqual(['CPU:0', 'TPU:0', 'ACME:0']);
    expect(await names(folder, '--no-config', '--plugin', 'tensoryard-tpu')).toEqual(['CPU:0', 'TPU:0']);
    expect(await outputOf(cli(folder, 'devices'))).toMatch(/^GPU:0 +physical +ready +\/job:localhost/m);
  });

  test("gives a named plugin its options, shows properties, and agrees with a program's loadConfig", async () => {
    const folder = project({
      'tensoryard.config.mjs': `export default { cpus: 2, check: {}, plugins: ['npu', { module: 'npu', options: { name: 'NPU:1' } }] };`,
      'node_modules/npu/package.json': '{"type":"module","exports":"./index.js"}',
      'node_modules/npu/index.js': `import { fakeDevice } from 'tensoryard/testing';
        export default ({ name = 'NPU:0' }) => fakeDevice({ name, properties: { model: 'X1', memoryBytes: 2 ** 30 } });`,
      'program.mjs': `import { createContext } from 'tensoryard'; import { loadConfig } from 'tensoryard/config';
        const ctx = await createContext(await loadConfig());
        console.log(ctx.listDevices().map(({ name }) => name.split('device:')[1]).join());
        console.log(await loadConfig('absent.mjs').catch(({ code }) => code), await loadConfig(7).catch(({ code }) => code));
        await ctx.close();`,
    });
    expect(await outputOf(node(folder, 'program.mjs'))).toBe('CPU:0,CPU:1,NPU:0,NPU:1\nNOT_FOUND INVALID_ARGUMENT\n');
    const listing = await outputOf(cli(folder, 'devices', '--plugin', 'npu={"name":"NPU:2"}'));
    for (const index of [0, 1, 2]) expect(listing).toContain(`NPU:${index} has model: X1, memory: 1024 MiB`);
  });

  test('says what is wrong with the settings or a plugin', async () => {
    const folder = project({
      'typo.mjs': 'export default { plugin: [] };',
      'none.mjs': '',
      'new.mjs': plugin('GPU', 99),
    });
    await expectMistake(cli(folder, 'devices', '--config', 'typo.mjs'), "unknown option 'plugin'", 'typo.mjs');
    await expectMistake(cli(folder, 'devices', '--config', 'none.mjs'), 'its default export is missing');
    await expectMistake(cli(folder, 'devices', '--plugin', 'new.mjs'), 'API version 99');
    await expectMistake(cli(folder, 'devices', '--plugin', 'new.mjs={"lanes":4}'), 'takes no options');
    await expectMistake(cli(folder, 'devices', '--plugin', 'new.mjs={lanes}'), 'Give the options as JSON');
  });
});

describe('new', () => {
  test("takes a folder's name as text", async () => {
    const [folder, dir] = [project(), "Zoë's $& `id` __TYPE__ chip"];
    const output = await outputOf(cli(folder, 'new', dir, '--sdk', '"^0.1.0"'));
    const read = (path: string) => readFileSync(join(folder, dir, path), 'utf8');
    expect(JSON.parse(read('package.json'))).toMatchObject({
      name: 'zoe-s-id-type-chip',
      devDependencies: { tensoryard: '"^0.1.0"' },
    });
    expect(read('src/device.ts')).toContain("name = 'ZOE:0'");
    expect(read('.gitignore')).toContain('node_modules');
    expect(output).toContain(`cd 'Zoë'\\''s $& \`id\` __TYPE__ chip'`);
  });

  test('writes nothing over existing files, or for a bad name', async () => {
    const folder = project({ 'used/notes.txt': 'mine' });
    await expectMistake(cli(folder, 'new', 'used'), 'not an empty folder');
    await expectMistake(cli(folder, 'new', 'fresh', '--type', "X'; evil()"), '--type is');
    await expectMistake(cli(folder, 'new', 'fresh', '--name', 'Bad Name'), '--name is');
    await expectMistake(cli(folder, 'new', 'used/notes.txt/below', '--sdk', '*'), 'cannot be written');
    expect(readdirSync(join(folder, 'used'))).toEqual(['notes.txt']);
    expect(existsSync(join(folder, 'fresh'))).toBe(false);
  });
});
