// Graphs that are large in one way each. They run or are refused, and never abort the process.
import { loadGraph, wire } from 'tensoryard/plugins/graphdef';
import { expect, test } from 'vitest';
import { expectFailure, openContext } from '../parallel/support.js';
import { node as runNode, outputOf, ROOT } from '../support/processes.js';
import { constant, encode, node } from './graphs.js';

test('with a small heap, numbers and unused parts load, and all else is RESOURCE_EXHAUSTED', async () => {
  const printed = await outputOf(runNode(ROOT, '--max-old-space-size=48', 'test/graphdef/large-graphs.mjs', '4000000'));
  const outcomes = Object.entries(JSON.parse(printed));
  const refused = outcomes.filter(([, outcome]) => outcome === 'RESOURCE_EXHAUSTED');
  expect(refused).toHaveLength(12);
  expect(outcomes.filter((outcome) => !refused.includes(outcome))).toEqual(
    ['bool_val', 'unpacked bool_val', 'bool content', 'int_val', 'int64_val', 'float_val']
      .concat('uncalled function', 'unused strings')
      .map((name) => [name, '1']),
  );
});

test('a list over the limit is refused however large the heap', async () => {
  const list = { b: Array<boolean>(2 ** 22).fill(true) };
  const [ctx, bytes] = [await openContext(), encode([node('z', 'NoOp', [], { a: { list } })])];
  await expectFailure(() => loadGraph(ctx, bytes), 'RESOURCE_EXHAUSTED', 'list items in one node');
});

test.each<[wire.TensorProto, unknown[]]>([
  [{ dtype: 1, float_val: [-0, NaN] }, [-0, NaN, NaN]],
  [{ dtype: 2, double_val: [0.1] }, [0.1, 0.1, 0.1]],
  [{ dtype: 3, int_val: [-1, 300, -(2 ** 31)] }, [-1, 300, -(2 ** 31)]],
  [{ dtype: 4, int_val: [255, 7], float_val: [1] }, [255, 7, 7]],
  [{ dtype: 7, string_val: [Buffer.from(''), Buffer.from('é')] }, ['', 'é', 'é']],
  [{ dtype: 9, int64_val: [-(2n ** 63n), 2n ** 53n + 1n, -1n].map(wire.toInt64) }, [-(2n ** 63n), 2n ** 53n + 1n, -1n]],
  [{ dtype: 10, bool_val: [false, true] }, [false, true, true]],
])('listed values are read straight from the file, case %#', async (values, expected) => {
  const ctx = await openContext();
  const listedIn = (length: number) => encode([constant('c', { ...values, tensor_shape: wire.encodeShape([length]) })]);
  using graph = await loadGraph(ctx, listedIn(3));
  expect(await graph.run({}, ['c'])[0].array()).toEqual(expected);
  await expectFailure(() => loadGraph(ctx, listedIn(0)), 'INVALID_ARGUMENT', 'but lists');
});
