// The kit's failure tracker by itself.
import fc from 'fast-check';
import { FailureTracker, knownFailure, SUCCEEDED, type Tracked } from 'tensoryard/kit';
import { expect, test } from 'vitest';
import { expectReject, expectThrow } from '../support/core.js';
import { runs } from '../support/soak.js';

/** Its failures are the names of their ops. */
function newTracker() {
  const reported: string[] = [];
  return { reported, tracker: new FailureTracker({ fail: (op) => (reported.push(op), op) }) };
}

test('whatever the order of endings, work fails as its first failed input does, and each cause is reported once', () => {
  const work = fc.record({
    inputs: fc.array(fc.nat(), { maxLength: 3 }),
    ending: fc.constantFrom('succeed', 'succeed', 'fail', 'combine'),
    delay: fc.nat(12),
    device: fc.nat(1),
  });
  const holds = fc.property(fc.array(work, { maxLength: 30, size: 'max' }), (list) => {
    const devices = [newTracker(), newTracker()];
    const made: Tracked<string>[] = [];
    const expected: (string | undefined)[] = [];
    const causes: string[][] = [[], []];
    const told: (string | undefined)[][] = list.map(() => []);
    const endings: (() => void)[][] = Array.from({ length: list.length + 12 }, () => []);
    for (const [i, due] of endings.entries()) {
      if (i < list.length) {
        const { ending, delay, device } = list[i];
        const { tracker } = devices[device];
        const indices = i === 0 ? [] : list[i].inputs.map((input) => input % i);
        const inputs = [undefined, ...indices.map((index) => made[index])];
        const inherited = indices.map((index) => expected[index]).find(Boolean);
        expected.push(inherited ?? (ending === 'fail' ? `op ${i}` : undefined));
        if (!inherited && ending === 'fail') causes[device].push(`op ${i}`);
        const outcome = ending === 'combine' ? tracker.combine(inputs) : tracker.start(inputs);
        made.push({ outcome });
        outcome.whenSettled((failure) => told[i].push(failure));
        if (ending === 'succeed') endings[i + delay].push(() => (outcome.succeed(), outcome.fail('too late', 0)));
        if (ending === 'fail') endings[i + delay].push(() => (outcome.fail(`op ${i}`, 0), outcome.succeed()));
      }
      for (const end of due) end();
    }
    expect(told).toEqual(expected.map((failure) => [failure]));
    expect(knownFailure(made)).toBe(expected.find(Boolean));
    expect(devices.map(({ reported }) => reported.sort())).toEqual(causes.map((ops) => ops.sort()));
    expect(devices.map(({ tracker }) => tracker.sync())).toEqual([undefined, undefined]);
  });
  fc.assert(holds, runs(300));
});

test('a failure passes down a chain of any length, and sync waits for its end', async () => {
  const { tracker, reported } = newTracker();
  const first = tracker.start();
  let last = { outcome: first };
  for (let i = 0; i < 100_000; i++) (last = { outcome: tracker.start([last]) }).outcome.succeed();
  const synced = Promise.resolve(tracker.sync()).then(() => last.outcome.isPending);
  setImmediate(() => first.fail('First', 0));
  expect(await synced).toBe(false);
  await expect(tracker.ready(last)).rejects.toBe('First');
  expect(reported).toEqual(['First']);
});

test('a payload without an outcome is refused, and leaves nothing pending', async () => {
  const { tracker } = newTracker();
  const complete = { outcome: SUCCEEDED };
  for (const wrong of [{ payload: complete }, 0, null] as never[]) {
    expectThrow(() => tracker.start([complete, wrong]), 'INVALID_ARGUMENT', 'has no outcome', 'SUCCEEDED');
    expectThrow(() => knownFailure([wrong]), 'INVALID_ARGUMENT', 'has no outcome');
    await expectReject(tracker.ready(wrong), 'INVALID_ARGUMENT', 'has no outcome');
  }
  expect(tracker.sync()).toBeUndefined();
});

test('abandoned work fails at once, and is reported unless an input has failed already', () => {
  const { tracker, reported } = newTracker();
  const [pending, failed] = [{ outcome: tracker.start() }, { outcome: tracker.start() }];
  const [alone, explained] = [tracker.start([pending]), tracker.start([pending, failed])];
  failed.outcome.fail('Input', 0);
  alone.abandon('Alone', 0);
  explained.abandon('Explained', 0);
  expect([alone.failure, explained.failure, reported]).toEqual(['Alone', 'Input', ['Input', 'Alone']]);
});
