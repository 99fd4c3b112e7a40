// `tensoryard check` on devices that crash or hang, and the projects that `tensoryard new` writes.
import { readFileSync, symlinkSync } from 'node:fs';
import { join } from 'node:path';
import { expect, test } from 'vitest';
import { CLI, node, outputOf, project } from '../support/processes.js';

const deviceThat = (misbehaviour: string) => `
import { defineDevice } from 'tensoryard/plugin';
export default () => defineDevice({
  name: 'ACME:0',
  dtypes: ['float32'],
  copyIn: ({ data }) => data,
  copyOut: (data) => data,
  kernels: {
    Neg: {
      async run({ inputs: [x] }) {
        await null;
        if (x.payload.length === 67) { ${misbehaviour} }
        return [x.payload.map((value) => (x.payload.length === 1 ? 7 : -value))];
      },
    },
  },
});`;

test.each([
  ["process.kill(process.pid, 'SIGKILL')", 'ended with SIGKILL'],
  ['process.exit(0)', 'ended with status 0'],
  ['for (;;);', 'hung'],
])('it names the check in which the device did %s', async (misbehaviour, ending) => {
  const folder = project({ 'acme.mjs': deviceThat(misbehaviour) });
  const { status, stdout } = await node(
    folder,
    CLI,
    'check',
    'acme.mjs',
    '--json',
    '--only',
    'op/Neg',
    '--timeout',
    '600',
  );
  const { passed, failures } = JSON.parse(stdout);
  expect(status).toBe(1);
  expect(passed).toBeGreaterThan(0);
  expect(failures[0]).toEqual({ id: 'op/Neg/float32/shape-67', message: expect.stringContaining(ending) });
  expect(failures).toContainEqual(expect.objectContaining({ id: 'op/Neg/float32/shape-1' }));
});

test('a crash while the module loads is a mistake in the module', async () => {
  const { status, stderr } = await node(
    project({ 'acme.mjs': "process.kill(process.pid, 'SIGKILL');" }),
    CLI,
    'check',
    'acme.mjs',
  );
  expect([status, stderr]).toEqual([2, expect.stringContaining('SIGKILL while it was loading acme.mjs')]);
});

test('it takes a generated project by its name, from inside and from beside it, without a build', async () => {
  const folder = project({}, ['tsx']);
  await outputOf(node(folder, CLI, 'new', 'acme-npu', '--kind', 'compiler', '--sdk', '*'));
  const generated = join(folder, 'acme-npu');
  symlinkSync(join(folder, 'node_modules'), join(generated, 'node_modules'), 'junction');
  expect(readFileSync(join(generated, 'src/device.ts'), 'utf8').split('\n').length).toBeLessThan(80);
  const check = (cwd: string, ...flags: string[]) =>
    outputOf(node(cwd, CLI, 'check', 'acme-npu', '--only', 'op/Erf', ...flags));
  expect(await check(folder)).toContain('Native: 1 op: Erf (float32)');
  expect(await check(generated, '--process')).toContain('Native: 1 op: Erf (float32)');
});
