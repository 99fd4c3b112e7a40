// Very long graphs, and damaged ones.
import { readFileSync } from 'node:fs';
import { createContext, StatusError, type Context } from 'tensoryard';
import { loadGraph } from 'tensoryard/plugins/graphdef';
import { afterAll, afterEach, beforeAll, expect, test } from 'vitest';
import { expectNoLeaks, seededRandom } from '../support/core.js';
import { constant, encode, floats, graphDef, node, placeholder, recordedGraph } from './graphs.js';

let ctx: Context;
beforeAll(async () => void (ctx = await createContext({ threads: 1 })));
afterEach(() => expectNoLeaks(ctx));
afterAll(() => ctx.close());

test('a chain of 100,000 nodes runs, in whatever order they are listed', async () => {
  const chain = Array.from({ length: 100_000 }, (_, i) =>
    i % 10 === 0 ? node(`n${i + 1}`, 'AddV2', [`n${i}`, 'one']) : node(`n${i + 1}`, 'Identity', [`n${i}`]),
  );
  using graph = await loadGraph(ctx, encode([...chain.reverse(), constant('one', floats(1)), placeholder('n0')]));
  using result = graph.run({ n0: [5] })[0];
  expect(await result.array()).toEqual([10_005]);
});

test('damaged graphs either run or give a StatusError, and leak nothing', async () => {
  const random = seededRandom(1);
  const below = (limit: number) => Math.floor(random() * limit);
  const any = <T>(items: readonly T[]) => items[below(items.length)];
  const outcomes = new Set<string>();
  for (const name of ['functions', 'session', 'shape_arithmetic', 'rewrites']) {
    const { path, x, outputs } = recordedGraph(name);
    const original = readFileSync(path);
    const whole = graphDef.decode(original);
    using input = ctx.tensor(x.data, { shape: x.shape });
    for (let round = 0; round < 80; round++) {
      const [victim, other] = [any(whole.node), any(whole.node)];
      const change = any([
        { op: other.op },
        { input: other.input },
        { attr: other.attr },
        { input: victim.input.slice(1) },
      ]);
      const changed = whole.node.map((each) => (each === victim ? { ...each, ...change } : each));
      const bytes = round % 2 ? graphDef.encode({ ...whole, node: changed }) : Buffer.from(original);
      if (round % 2 === 0) bytes[below(bytes.length)] = below(256);
      try {
        using graph = await loadGraph(ctx, bytes, { compile: round % 8 === 0 });
        ctx.tidy(() => void graph.run({ x: input }, [round % 2 ? victim.name : any(Object.keys(outputs))]));
        await ctx.sync();
        outcomes.add('ran');
      } catch (error) {
        expect(error).toBeInstanceOf(StatusError);
        expect((error as StatusError).code, (error as Error).stack).not.toMatch(/UNKNOWN|INTERNAL/);
        outcomes.add((error as StatusError).code);
        await ctx.sync().catch(() => {});
      }
    }
  }
  expect([...outcomes]).toEqual(expect.arrayContaining(['ran', 'INVALID_ARGUMENT', 'DATA_LOSS']));
});
