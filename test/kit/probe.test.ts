import { probeInProcess } from 'tensoryard/kit';
import { expect, test } from 'vitest';
import { expectThrow } from '../support/core.js';

const module = new URL('probes.mjs', import.meta.url);

test('a probe gives its result, whatever else it prints', async () => {
  expect(await probeInProcess({ module })).toMatchObject({ result: { cards: ['one\ntwo'] }, stderr: 'a warning\n' });
});

test.each([
  ['silent', 'ended with 0', ''],
  ['exits', 'ended with 0', ''],
  ['crashes', 'ended with SIGKILL', ''],
  ['throws', 'ended with 1', 'no driver'],
])('a probe with no result tells how it ended: %s', async (name, ending, said) => {
  const outcome = await probeInProcess({ module, export: name });
  expect(outcome).toEqual({ result: undefined, ending, stderr: expect.stringContaining(said) });
});

test('a probe that hangs is killed', async () => {
  const outcome = await probeInProcess({ module: module.href, export: 'hangs', timeoutMs: 200 });
  expect(outcome).toMatchObject({ result: undefined, ending: 'took over 200 ms' });
});

test('bad options are refused', () => {
  expectThrow(() => probeInProcess(undefined as any), 'INVALID_ARGUMENT', 'module is missing');
  expectThrow(() => probeInProcess({ module: './probes.mjs' }), 'INVALID_ARGUMENT', 'a file: URL');
  expectThrow(() => probeInProcess({ module, timeoutMs: 0 }), 'INVALID_ARGUMENT', 'timeoutMs');
});
