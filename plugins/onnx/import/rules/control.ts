// Branches, loops, sequences and optionals.
import { invalid, normalizeAxis, show, StatusError, cond, type Tensor, type ValueType } from '../../../../sdk/index.js';
import * as ops from '../../../../sdk/ops/index.js';
import { type Call, type Result, type Rules } from '../call.js';
import { describe, type Graph } from '../graph.js';
import { count, knownBool, knownInts, Sequence, Value, type Item, type Order } from '../value.js';
import { asTensors, orUntraceable, rowAt, runLoop, truthOf } from '../loops.js';
import { isSupported } from '../stored-tensor.js';
import { reshaped } from './shapes.js';
import { concat, split } from './slicing.js';

function branch(node: Call): Result[] {
  const { runner } = node;
  const [flag, branches] = [node.value(0), ['then_branch', 'else_branch'].map((name) => node.graph(name))];
  if (!flag.known) runner.specialize(node.node.inputs[0]);
  if (flag.known || !runner.isTraced) return runner.run(branches[truthOf(node, flag) ? 0 : 1], []);
  const [ifTrue, ifFalse] = branches.map((graph) => () => asTensors(node, runner.run(graph, [])));
  return orUntraceable(() => cond(node.tensor(0), ifTrue, ifFalse));
}

const valuesOf = (node: Call, items: readonly Item[]): Value[] => items.map((_, i) => node.with(items).value(i));

/** A loop that took no step has outputs of the dtypes and shapes that its body declares. */
function noRows(node: Call, body: Graph, first: number): Tensor[] {
  return body.proto.output.slice(first).map((output) => {
    const { dtype, shape = [] } = describe(output);
    if (!isSupported(dtype))
      throw invalid(`it took no step, and its body does not declare the type of ${show(output.name)}.`);
    return ops.zeros(node.ctx, [0, ...shape.map((length) => Math.max(0, length))], dtype as ValueType);
  });
}

function loop(node: Call): Result[] {
  const [body, initial] = [node.graph('body'), node.inputs.slice(2) as Item[]];
  if (node.has(0) && !node.value(0).known && body.outputs.length > 1 + initial.length)
    node.runner.specialize(node.node.inputs[0]);
  const { state, stacked } = runLoop(node, {
    trips: node.has(0) ? node.value(0) : Infinity,
    goesOn: node.has(1) ? node.value(1) : undefined,
    state: initial,
    size: node.runner.sizeOf(body),
    step(index, goesOn, state) {
      const results = node.runner.run(body, [
        index.known ? index : new Value(ops.cast(index.tensor!, 'int64')),
        goesOn,
        ...state,
      ]);
      const [flag, ...outputs] = valuesOf(node, results.toSpliced(1, state.length));
      // Runtimes heed the body's condition even if the node has none, and exporters write `break` so.
      return { goesOn: flag, state: results.slice(1, 1 + state.length), outputs };
    },
  });
  return [...state, ...(stacked.length > 0 ? stacked : noRows(node, body, 1 + initial.length))];
}

function scan(node: Call): Result[] {
  if (node.opset < 9)
    throw new StatusError('UNIMPLEMENTED', 'Scan of opset 8 is not supported. Convert the model to opset 9 or later.');
  const [body, carried] = [node.graph('body'), node.inputs.length - node.attr('num_scan_inputs')];
  const stepsFirst = (rank: number, axis = 0): Order => [
    normalizeAxis(axis, rank),
    ...count(rank).toSpliced(normalizeAxis(axis, rank), 1),
  ];
  const inputs = count(node.inputs.length - carried).map((i) => {
    const x = node.tensor(carried + i, stepsFirst(node.value(carried + i).rank, node.ints('scan_input_axes')?.[i]));
    return node.ints('scan_input_directions')?.[i] ? ops.reverse(x, [0]) : x;
  });
  if (inputs.length === 0 || inputs.some(({ shape }) => shape[0] !== inputs[0].shape[0]))
    throw invalid('it needs inputs to scan, all of one length.');
  const { state, stacked } = runLoop(node, {
    trips: inputs[0].shape[0],
    state: node.inputs.slice(0, carried) as Item[],
    size: node.runner.sizeOf(body) + inputs.length,
    step(index, goesOn, state) {
      const results = node.runner.run(body, [...state, ...inputs.map((x) => new Value(rowAt(node, x, index)))]);
      return { goesOn, state: results.slice(0, carried), outputs: valuesOf(node, results.slice(carried)) };
    },
  });
  const outputs = (stacked.length > 0 ? stacked : noRows(node, body, carried)).map((y, i) => {
    const ordered = node.ints('scan_output_directions')?.[i] ? ops.reverse(y, [0]) : y;
    return new Value(ordered, stepsFirst(y.shape.length, node.ints('scan_output_axes')?.[i]));
  });
  return [...state, ...outputs];
}

/** @param places One more than the sequence has values, for an insertion. Default: the last place. */
function positionIn(node: Call, input: number, places: number): number {
  const [given, { length }] = [node.number(input, places - 1), node.sequence(0)];
  const position = given < 0 ? given + length : given;
  if (position >= 0 && position < places) return position;
  throw invalid(`position ${given} is out of range for a sequence of ${length}.`);
}

function splitToSequence(node: Call): Result {
  const sizes = !node.has(1) ? 1 : node.value(1).rank === 0 ? node.number(1) : node.numbers(1);
  if (typeof sizes === 'number' && sizes < 1) throw invalid(`split is ${sizes}, but must be positive.`);
  const parts = split(node, sizes);
  if (node.has(1) || node.flag('keepdims', true)) return new Sequence(parts);
  return new Sequence(parts.map((part) => reshaped(node, part, part.shape.toSpliced(node.axis(0), 1))));
}

function concatFromSequence(node: Call): Result {
  const [values, axis] = [node.sequence(0), node.attr('axis')];
  const lengthened = (value: Value): Value =>
    reshaped(node, value, value.shape.toSpliced(normalizeAxis(axis, value.rank + 1), 0, 1));
  return concat(node.with(node.flag('new_axis') ? values.map(lengthened) : values), axis);
}

export const CONTROL: Rules = {
  If: branch,
  Loop: loop,
  Scan: scan,
  SequenceEmpty: () => new Sequence([]),
  SequenceConstruct: (node) => new Sequence(node.inputs.map((_, i) => node.value(i))),
  SequenceLength: (node) => knownInts([node.sequence(0).length], []),
  SequenceAt: (node) => node.sequence(0)[positionIn(node, 1, node.sequence(0).length)],
  SequenceInsert: (node) =>
    new Sequence(node.sequence(0).toSpliced(positionIn(node, 2, node.sequence(0).length + 1), 0, node.value(1))),
  SequenceErase: (node) => new Sequence(node.sequence(0).toSpliced(positionIn(node, 1, node.sequence(0).length), 1)),
  SplitToSequence: splitToSequence,
  ConcatFromSequence: concatFromSequence,
  Optional: (node) => node.inputs[0] ?? null,
  OptionalHasElement: (node) => knownBool(Boolean(node.inputs[0])),
  OptionalGetElement: (node) => node.inputs[0] ?? node.value(0),
};
