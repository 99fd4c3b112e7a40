// Values whose classes are another realm's. test/package/runners.slow.test.ts runs the whole package in such realms.
import { runInNewContext } from 'node:vm';
import { statusOf } from 'tensoryard';
import { decode, encode } from 'tensoryard/devices/worker';
import { expect, test } from 'vitest';

test.each(['Int32Array', 'Float32Array', 'Float64Array', 'Uint8Array', 'BigInt64Array'])(
  'a command keeps a %s of another realm, and of a subclass',
  (name) => {
    const values = name === 'BigInt64Array' ? [1n, 2n, 3n] : [1, 2, 3];
    const Own = globalThis[name];
    for (const Class of [Own, runInNewContext(name), class Special extends Own {}]) {
      const bytes = encode(['run', { deep: [new Class(values).subarray(1)] }, -1]);
      const decoded = decode(bytes);
      bytes.fill(0);
      expect(decoded).toEqual(['run', { deep: [new Own(values.slice(1))] }, -1]);
    }
    expect(decode(encode(-1))).toBe(-1);
  },
);

test('an error of another realm has its message and code', () => {
  const thrown = runInNewContext('try { new Uint8Array(2 ** 60) } catch (error) { error }');
  expect(statusOf(thrown)).toEqual({ code: 'RESOURCE_EXHAUSTED', message: thrown.message });
});
