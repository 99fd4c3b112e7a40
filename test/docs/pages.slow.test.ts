// Every page of the manual works as written, in a folder of its own.
// - A `js` block that opens with `// name.mjs` is saved as that file, as is a `ts` block with `// name.mts`.
// - A `console` block is a command and what it prints.
// - Another `js` block starts a program if it imports `createContext`, and else continues the last. The program prints
//   what the comments after its `console.log` calls say.
// - A `python` block is run, and so are the `tensoryard run` commands that use its files.
// In what is printed, `...` stands for any text.
import { describe, expect, test } from 'vitest';
import { HAS_CUDA } from '../cuda/support.js';
import { HAS_GPU } from '../support/gpu.js';
import { CLI, node, outputOf, project, run, writeFiles } from '../support/processes.js';
import { HAS_TENSORFLOW, PYTHON } from '../support/tensorflow.js';
import { blocksOf, FILE_NAME, PAGES, programsOf } from './pages.js';

const CAN_RUN = { 'docs/cuda.md': HAS_CUDA, 'docs/gpu.md': HAS_GPU, 'docs/cluster.md': HAS_TENSORFLOW };
const PROGRAMS = {
  node: [],
  'npx tensoryard': [CLI],
  'npx tsx': ['node_modules/tsx/dist/cli.mjs'],
  'npx vitest': ['node_modules/vitest/vitest.mjs'],
};

function patternOf(printed: string): RegExp {
  const parts = printed.trim().split('...');
  return new RegExp(`^${parts.map((part) => part.replace(/[\\^$.*+?()[\]{}|]/g, '\\$&')).join('[^]*')}$`);
}

function runCommand(folder: string, command: string) {
  const [program, start] = Object.entries(PROGRAMS).find(([name]) => command.startsWith(`${name} `))!;
  return node(folder, ...start, ...command.slice(program.length + 1).split(' '));
}

describe.each(PAGES)('%s', (page) => {
  const blocks = blocksOf(page);
  const codeIn = (wanted: string) => blocks.filter(({ language }) => language === wanted).map(({ code }) => code);

  test('its blocks are of a kind that is tested', () => {
    for (const { language } of blocks) expect(['js', 'ts', 'console', 'python', 'sh', 'text']).toContain(language);
    for (const code of codeIn('ts')) expect(code).toMatch(FILE_NAME);
  });

  const programs = programsOf(page);
  test.skipIf(CAN_RUN[page] === false).each(programs)('program %$ prints what its comments say', async (code) => {
    const promised = code.match(/(?<=^ *(?:console\.log|ctx\.device\(log).*; \/\/ ).*/gm)!;
    const printed = await outputOf(
      node(project({ 'page.mjs': code }, ['@tensorflow', 'onnxruntime-node']), 'page.mjs'),
    );
    expect(printed.trim().split('\n')).toEqual(promised.map((line) => expect.stringMatching(patternOf(line))));
  });

  if (blocks.some(({ code }) => FILE_NAME.test(code))) {
    test('its files and commands give what it shows', { timeout: 180_000 }, async () => {
      const folder = project({}, ['tsx', 'vitest']);
      expect(codeIn('console')).not.toEqual([]);
      for (const { language, code } of blocks) {
        const [, name] = FILE_NAME.exec(code) ?? [];
        if (name) writeFiles(folder, { [name]: code.replace(FILE_NAME, '') });
        if (language !== 'console') continue;
        const [, command, printed] = /^\$ (.*)\n([^]*)/.exec(code)!;
        const { status, stdout, stderr } = await runCommand(folder, command);
        expect(stdout.trim(), `${command}\n${stderr}`).toMatch(patternOf(printed));
        expect(status, command).toBe(printed.includes('FAIL') ? 1 : 0);
      }
    });
  }

  test.runIf(HAS_TENSORFLOW).each(codeIn('python'))(
    'Python block %$ makes files that the command runs',
    async (code) => {
      const folder = project({ 'page.py': code });
      await outputOf(run(folder, PYTHON!, 'page.py'));
      const commands = codeIn('sh').filter((command) => command.startsWith('npx tensoryard run'));
      expect(commands).not.toEqual([]);
      for (const command of commands) await outputOf(runCommand(folder, command.trim()));
    },
  );
});
