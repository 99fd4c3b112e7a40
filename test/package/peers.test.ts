// Optional packages are installed here, and still load only when their own feature is used.
import { readFileSync } from 'node:fs';
import { join } from 'node:path';
import { expect, test } from 'vitest';
import { node, outputOf, ROOT } from '../support/processes.js';

test('importing every subpath and running an op loads no optional package', async () => {
  const manifest = JSON.parse(readFileSync(join(ROOT, 'package.json'), 'utf8'));
  const optional = Object.keys({ ...manifest.optionalDependencies, ...manifest.peerDependencies });
  const subpaths = Object.keys(manifest.exports)
    .filter((subpath) => !['./package.json', './testing/vitest'].includes(subpath))
    .map((subpath) => `tensoryard${subpath.slice(1)}`);
  // The debugger is told of every script, whether it was imported or required.
  const program = `
    import { Session } from 'node:inspector/promises';
    const session = new Session();
    session.connect();
    session.on('Debugger.scriptParsed', ({ params }) => console.log(params.url));
    await session.post('Debugger.enable');
    for (const name of ${JSON.stringify(subpaths)}) await import(name);
    const ctx = await (await import('tensoryard')).createContext();
    await (await import('tensoryard/ops')).neg(ctx.tensor([1])).data();
    await ctx.close();`;
  const loaded = await outputOf(node(ROOT, '--input-type=module', '--eval', program));
  expect(loaded).toContain('/dist/index.js');
  expect(optional.filter((name) => loaded.includes(`/node_modules/${name}/`))).toEqual([]);
});
