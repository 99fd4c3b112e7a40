// The tutorial, the reference and the testing page work as written: their files are saved and their commands run.
import { readFileSync } from 'node:fs';
import { join } from 'node:path';
import { expect, test } from 'vitest';
import { CLI, node, project, ROOT, writeFiles } from '../support/processes.js';

const PROGRAMS = { node: [], 'npx tensoryard': [CLI], 'npx vitest': ['node_modules/vitest/vitest.mjs'] };

/** `...` in a transcript stands for any text. */
function patternOf(transcript: string): RegExp {
  const parts = transcript.trim().split('...');
  return new RegExp(`^${parts.map((part) => part.replace(/[\\^$.*+?()[\]{}|]/g, '\\$&')).join('[^]*')}$`);
}

test.each(['writing-a-device.md', 'plugin-api.md', 'testing.md'])('docs/%s', { timeout: 180_000 }, async (page) => {
  const folder = project({}, ['vitest']);
  const blocks = [...readFileSync(join(ROOT, 'docs', page), 'utf8').matchAll(/```(js|console)\n(.*)\n([^]*?)```/g)];
  expect(blocks.length).toBeGreaterThan(4);
  for (const [, language, first, rest] of blocks) {
    if (language === 'js') {
      writeFiles(folder, { [/^\/\/ (\S+\.mjs)$/.exec(first)![1]]: rest });
      continue;
    }
    const [program, start] = Object.entries(PROGRAMS).find(([name]) => first.startsWith(`$ ${name} `))!;
    const { status, stdout, stderr } = await node(folder, ...start, ...first.slice(program.length + 3).split(' '));
    expect(stdout.trim(), `${first}\n${stderr}`).toMatch(patternOf(rest));
    expect(status, first).toBe(rest.includes('FAIL') ? 1 : 0);
  }
});
