import { DeviceName, printable, StatusError } from 'tensoryard';
import { describe, expect, test } from 'vitest';
import { expectThrow, full, open, recordedCases, seededRandom } from '../support/core.js';
import { addAcme } from '../support/core-devices.js';
import { SEED, SOAK } from '../support/soak.js';

const { parse } = DeviceName;
const canonical = (text: string): string => parse(text).toString();
const cases = recordedCases('device-names.jsonl');

describe('names recorded from TensorFlow', () => {
  test.each(cases.filter(({ kind, error }) => kind === 'parse' && !error))('$input parses', (expected) => {
    const name = parse(expected.input);
    for (const field of ['job', 'replica', 'task', 'type', 'index'] as const) {
      expect(name[field], field).toBe(expected[field] ?? undefined);
    }
    expect(name.toString()).toBe(expected.canonical);
  });

  test.each(cases.filter(({ error }) => error))('$input is refused', ({ input }) => {
    expectThrow(() => parse(input), 'INVALID_ARGUMENT');
  });

  test.each(cases.filter(({ kind }) => kind === 'merge'))('$inner merges onto $outer', (expected) => {
    expect(parse(expected.outer).merge(parse(expected.inner)).toString()).toBe(expected.canonical);
  });
});

describe('rules', () => {
  test('N1: a name has five optional fields, and is full with all of them', () => {
    expect(parse(full('CPU:1'))).toEqual({ job: 'localhost', replica: 0, task: 0, type: 'CPU', index: 1 });
    expect([full('CPU:1'), full('CPU:*'), 'CPU:1'].map((text) => parse(text).isFull)).toEqual([true, false, false]);
    expect([parse(''), parse('/')]).toEqual([{}, {}]);
  });

  test('N2: segments hold identifiers and decimal numbers, and * is unset', () => {
    expect(parse('/job:a_1/task:007/device:X9:*')).toEqual({ job: 'a_1', task: 7, type: 'X9' });
    expectThrow(() => parse('/job:9a'), 'INVALID_ARGUMENT', '9a');
  });

  test('N3: segments come in any order, and the last of a kind counts', () => {
    expect(canonical('/task:1/job:a/device:GPU:0/job:b/task:2')).toBe('/job:b/task:2/device:GPU:0');
  });

  test('N4: /cpu:n and /gpu:n stand for device segments, and other types keep their case', () => {
    expect(canonical('/gpu:1/job:a')).toBe('/job:a/device:GPU:1');
    expect(canonical('/job:a/CPU:*')).toBe('/job:a/device:CPU:*');
    expect(canonical('/device:wasm:0')).toBe('/device:wasm:0');
  });

  test('N5: four types have a short form, and more can be given', () => {
    expect(['tpu', '/Custom:2'].map(canonical)).toEqual(['/device:TPU:*', '/device:CUSTOM:2']);
    expectThrow(() => parse('FOO:0'), 'INVALID_ARGUMENT', 'FOO');
    expect(parse('foo:0', ['FOO']).toString()).toBe('/device:FOO:0');
  });

  test('N5: every registered type has a short form, in its own context only', async () => {
    const [ctx, other] = [await open(), await open()];
    await addAcme(ctx);
    for (const device of ['ACME:0', 'acme', '/ACME:0']) expect(ctx.tensor(1, { device }).device).toBe(full('ACME:0'));
    expectThrow(() => other.device('ACME:0', () => 1), 'INVALID_ARGUMENT', 'ACME');
  });

  test('N6: canonical text orders the fields, and marks a missing index', () => {
    expect(canonical('/gpu:*/task:1/replica:2/job:j')).toBe('/job:j/replica:2/task:1/device:GPU:*');
    expect(canonical('/')).toBe('');
  });

  test.each(['/rack:1', '/task:', '/task:x', '/device:CPU:0:1'])('N7: %s fails on entering a scope', async (name) => {
    const ctx = await open();
    expectThrow(() => ctx.device(name, () => expect.unreachable()), 'INVALID_ARGUMENT', name, 'Write TYPE:index');
  });

  test('N8: a merge takes each field from the inner name, and * does not clear', () => {
    expect(parse('CPU:1').merge('GPU').toString()).toBe('/device:GPU:1');
    expect(parse('CPU:2').merge('CPU:*').toString()).toBe('/device:CPU:2');
  });

  test('N9: a pattern matches on the fields that it sets, and an address space needs job, replica and task', () => {
    const patterns = ['', 'CPU', '/job:localhost', 'CPU:0', '/task:1'];
    expect(patterns.map((text) => parse(text).matches(full('CPU:1')))).toEqual([true, true, true, false, false]);
    expect(parse(full('CPU:0')).sharesAddressSpace(full('GPU:1'))).toBe(true);
    expect(parse(full('CPU:0')).sharesAddressSpace('/job:localhost/replica:0/task:1')).toBe(false);
    expect(parse('/job:a').sharesAddressSpace('/job:a')).toBe(false);
  });

  test('N10: constraints join symmetrically, and softly drop a clashing type or index', () => {
    expect(parse('/job:a').intersect('CPU:1')).toEqual(parse('CPU:1').intersect('/job:a'));
    expectThrow(() => parse('CPU:0').intersect('CPU:1'), 'INVALID_ARGUMENT', 'index');
    expect(parse('CPU:0').intersect('CPU:1', { soft: true }).toString()).toBe('/device:CPU:*');
    expect(parse('/job:a/cpu:0').intersect('GPU:0', { soft: true }).toString()).toBe('/job:a');
    expectThrow(() => parse('/job:a').intersect('/job:b', { soft: true }), 'INVALID_ARGUMENT', 'job');
  });
});

test('random text is a name that survives printing, or gets INVALID_ARGUMENT in one printable line', async () => {
  const ctx = await open();
  const next = seededRandom(SEED);
  const pick = <T>(items: readonly T[]): T => items[Math.floor(next() * items.length)];
  const words = ['job', 'replica', 'task', 'device', 'CPU', 'gpu', 'a_1', '__proto__', 'constructor', '0', '007', '*'];
  const odd = ['', '/', ':', '-1', '1e3', '2147483648', '٣', ' ', '\n', '\0', '\x1b[2J', '\ud800', 'A'.repeat(1000)];
  const outcomes = new Set<string>();
  for (let round = 0; round < 3000 * SOAK; round++) {
    const tokens = pick(cases.filter(({ kind }) => kind === 'parse')).input.split(/\b/);
    for (let edits = pick([1, 2, 3]); edits > 0; edits--)
      tokens.splice(Math.floor(next() * tokens.length), pick([0, 1]), pick(pick([words, odd])));
    const text = tokens.join('');
    const reparse = () => expect(parse(canonical(text))).toEqual(parse(text));
    try {
      pick([reparse, () => ctx.tensor(1, { device: text }).dispose()])();
      outcomes.add('accepted');
    } catch (error) {
      const isClear = error instanceof StatusError && error.message === printable(error.message);
      outcomes.add(isClear ? error.code : `${JSON.stringify(text)}: ${String(error)}`);
    }
  }
  expect(outcomes).toEqual(new Set(['accepted', 'INVALID_ARGUMENT']));
});
