// `tensoryard run` on files of named tensors.
import { writeFileSync } from 'node:fs';
import { join } from 'node:path';
import { saveTensors } from 'tensoryard/plugins/checkpoint';
import { expect, test } from 'vitest';
import { openContext } from '../checkpoint/support.js';
import { floatsNpy, zipBytes } from '../checkpoint/zip.js';
import { CLI, node as runNode, outputOf, project } from '../support/processes.js';
import { encode, node, placeholder } from './graphs.js';

test('inputs come from archives, safetensors and shards, by name or by key', async () => {
  const ctx = await openContext();
  const folder = project({ 'index.json': JSON.stringify({ weight_map: { only: 'a.safetensors' } }) });
  writeFileSync(join(folder, 'g.pb'), encode([placeholder('x'), placeholder('y'), node('z', 'Sub', ['x', 'y'])]));
  const arrays = Object.entries({ 'y:0': 1, x: 5, labels: 9 });
  writeFileSync(
    join(folder, 'in.npz'),
    zipBytes(
      arrays.map(([name, value]) => [`${name}.npy`, floatsNpy([value])]),
      8,
    ),
  );
  await saveTensors(ctx, join(folder, 'a.safetensors'), { only: ctx.tensor([2]), other: ctx.tensor([3]) });
  const run = (...inputs: string[]) => runNode(folder, CLI, 'run', 'g.pb', ...inputs.flatMap((x) => ['--input', x]));
  expect(await outputOf(run('in.npz'))).toMatch(/float32\[1\] +4$/m);
  expect(await outputOf(run('x=in.npz#labels', 'y=index.json'))).toMatch(/float32\[1\] +7$/m);
  expect((await run('x=in.npz', 'y=a.safetensors')).stderr).toMatch(/'only', 'other'.*a\.safetensors#key/);
});
