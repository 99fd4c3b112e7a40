// The kit's cache, its walks over expressions, and its description of ops that move elements.
import fc from 'fast-check';
import { blocksOf, foldExpr, inputsOf, LruCache, substitute, termsOf } from 'tensoryard/kit';
import { BLOCK_MOVES, expr, type Expr } from 'tensoryard/sdk';
import { expect, test } from 'vitest';
import { expectThrow } from '../support/core.js';
import { runs } from '../support/soak.js';

test('a cache behaves as a list in order of use, and frees each value that it drops once', () => {
  const action = fc.tuple(fc.constantFrom('set', 'set', 'set', 'get', 'find', 'has', 'delete', 'clear'), fc.nat(6));
  const holds = fc.property(fc.integer({ min: 1, max: 4 }), fc.array(action, { size: 'medium' }), (capacity, list) => {
    type Item = { key: number; id: number };
    const [freed, dropped]: number[][] = [[], []];
    const cache = new LruCache<number, Item>(capacity, ({ id }) => freed.push(id));
    let model: Item[] = [];
    for (const [id, [kind, key]] of list.entries()) {
      const [known, others] = [model.find((item) => item.key === key), model.filter((item) => item.key !== key)];
      if (kind === 'set') {
        model = [...others, cache.set(key, { key, id })];
        if (known) dropped.push(known.id);
        if (model.length > capacity) dropped.push(model.shift()!.id);
      } else if (kind === 'get' || kind === 'find') {
        expect(kind === 'get' ? cache.get(key) : cache.find((item) => item.key === key)).toBe(known);
        if (known) model = [...others, known];
      } else if (kind === 'has') expect(cache.has(key)).toBe(known !== undefined);
      else if (kind === 'delete') {
        expect(cache.delete(key)).toBe(known !== undefined);
        model = others;
      } else {
        cache.clear();
        dropped.push(...model.splice(0).map((item) => item.id));
      }
      expect([cache.size, new Set(cache.values())]).toEqual([model.length, new Set(model)]);
      expect(freed.toSorted()).toEqual(dropped.toSorted());
    }
  });
  fc.assert(holds, runs(100));
});

test('a cache does not free a value that is set again, and refuses a capacity that is no count', () => {
  const freed: string[] = [];
  const cache = new LruCache<number, string>(1, (value) => freed.push(value));
  for (const key of [1, 1, 2]) cache.set(key, `value ${key}`);
  expect(freed).toEqual(['value 1']);
  for (const capacity of [0, 1.5, NaN]) expectThrow(() => new LruCache(capacity), 'INVALID_ARGUMENT', 'the capacity');
});

test('the walks visit a shared term once, and keep it shared', () => {
  let root = expr.add(expr.input(1, 'float32'), expr.input(1, 'float32'));
  for (let i = 0; i < 40; i++) root = expr.add(root, root);
  const total = (of: Expr) =>
    foldExpr<number>(of, (term, [a, b]) => (term.op === 'input' ? 1 : term.op === 'const' ? term.value : a + b));
  expect([termsOf(root).length, termsOf(root).at(-1) === root, total(root)]).toEqual([43, true, 2 ** 41]);
  expect(inputsOf(root).map(({ index }) => index)).toEqual([1]);
  const replaced = substitute(root, ({ op }) => (op === 'input' ? expr.constant(3, 'float32') : undefined));
  expect([termsOf(replaced).length, total(replaced), inputsOf(replaced)]).toEqual([43, 3 * 2 ** 41, []]);
});

test('a move is described in elements of its own tensors, or in bytes', () => {
  const matrix = (columns: number, address: number) => ({ dtype: 'float64', shape: [2, columns], address }) as const;
  const [a, b, joined] = [matrix(2, 100), matrix(3, 200), matrix(5, 300)];
  const axis = { dtype: 'int32', shape: [], address: 0, value: Int32Array.of(1) } as const;
  const call = { name: 'ConcatV2', attrs: {}, inputs: [a, b, axis], outputs: [joined] };
  expect(blocksOf<typeof a | typeof axis>(call)[1]).toEqual({
    shape: [2, 3],
    to: { tensor: joined, first: 2, strides: [5, 1] },
    from: { tensor: b, first: 0, strides: [3, 1] },
  });
  expect(BLOCK_MOVES.ConcatV2(call)[1]).toEqual({
    shape: [2, 3],
    to: { address: 316, strides: [40, 8] },
    from: { address: 200, strides: [24, 8] },
  });
  expectThrow(() => blocksOf({ ...call, name: 'AddV2' }), 'INVALID_ARGUMENT', 'MOVE_OPS');
});
