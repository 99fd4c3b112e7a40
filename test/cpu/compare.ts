// Compares a call on one thread, and on three, with the reference kernel.
import fc from 'fast-check';
import { createContext } from 'tensoryard';
import { afterAll, expect, test } from 'vitest';
import { CALLS, COMPOSITE_CALLS } from './kernels/calls.js';
import { Draw, type Call } from './kernels/draw.js';
import { difference, referenceOf, runOn } from './kernels/reference.js';

const SEED = 20_260;
const single = await createContext({ threads: 1, blas: false });
export const threaded = await createContext({ threads: 3, blas: false });
afterAll(() => Promise.all([single.close(), threaded.close()]));

/** The call matches the reference, and three threads give the very bits that one does. */
export async function check(call: Call): Promise<void> {
  const running = Promise.all([runOn(single, call), runOn(threaded, call)]);
  const wanted = referenceOf(call);
  const [one, three] = await running;
  const shapes = call.inputs.map(({ dtype, shape }) => `${dtype}[${shape}]`).join(' ');
  const label = `${call.name} ${shapes} ${JSON.stringify(call.attrs ?? {})}`;
  expect(
    one.map(({ dtype, shape }) => ({ dtype, shape })),
    label,
  ).toEqual(wanted.map(({ dtype, shape }) => ({ dtype, shape })));
  wanted.forEach((want, i) => {
    expect(difference(one[i].data, want, call.exact), label).toBeUndefined();
    expect(difference(three[i].data, one[i], true), `${label} on three threads`).toBeUndefined();
  });
}

export function testRandomCalls(names: string[], { large, numRuns }: { large: boolean; numRuns: number }): void {
  test.each(names.map((name, index) => ({ name, index })))('$name', ({ name, index }) => {
    const property = fc.asyncProperty(fc.noBias(fc.gen()), (generate) =>
      check({ name, ...(CALLS[name] ?? COMPOSITE_CALLS[name])(new Draw(generate, large), name) }),
    );
    return fc.assert(property, { seed: SEED + index, numRuns, endOnFailure: large });
  });
}
