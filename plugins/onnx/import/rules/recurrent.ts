// RNN, GRU and LSTM. The inputs of all steps are multiplied at once, which leaves one product for each step.
import { formatSpec, invalid, sameShape, show, StatusError, type Tensor } from '../../../../sdk/index.js';
import * as ops from '../../../../sdk/ops/index.js';
import { type Call, type Rule, type Rules } from '../call.js';
import { count, reshapeTo, Value } from '../value.js';
import { dequantize, quantizeDynamically } from './quantization.js';
import { alongAxis, castTo, padOrCrop, sliceAxis, widened } from './shared.js';
import { asTensors, rowAt, runLoop } from '../loops.js';
import { ACTIVATIONS } from './elementwise.js';
import { reverseSequences } from './slicing.js';

type Activation = (x: Tensor) => Tensor;

/** One direction of a layer. */
interface Direction {
  readonly hidden: number;
  readonly activations: readonly Activation[];
  /** This direction's slice of an input, if there is one. */
  readonly weights: (input: number, compute?: (slice: Tensor) => Tensor, key?: string) => Tensor | undefined;
  /** The product with this direction's matrix in an input. */
  readonly times: (input: number) => (x: Tensor) => Tensor;
}

interface Cell {
  readonly gates: number;
  readonly activations: readonly string[];
  /** The inputs that give its first state. */
  readonly initial: readonly number[];
  /** The part of the recurrent bias that cannot join the input's. */
  readonly lateBias?: (node: Call) => boolean;
  /** Gives the function from a step's projected input and the state to the next state, whose first member is the output. */
  prepare(node: Call, direction: Direction): (x: Tensor, state: Tensor[]) => Tensor[];
}

const [WEIGHTS, RECURRENT, BIAS, LENGTHS] = [1, 2, 3, 4];
/** About as many as a step has. */
const STEP_NODES = 16;

const RNN: Cell = {
  gates: 1,
  activations: ['Tanh'],
  initial: [5],
  prepare(_, { times, activations: [f] }) {
    const recur = times(RECURRENT);
    return (x, [h]) => [f(ops.add(recur(h), x))];
  },
};

const GRU: Cell = {
  gates: 3,
  activations: ['Sigmoid', 'Tanh'],
  initial: [5],
  lateBias: (node) => node.flag('linear_before_reset'),
  prepare(node, { weights, hidden, activations: [f, g] }) {
    const [forGates, forCandidate] = [
      [0, 2],
      [2, 1],
    ].map(([first, gates]) =>
      weights(RECURRENT, (all) => ops.transpose(sliceAxis(all, 0, first * hidden, gates * hidden)), `${first}`)!,
    );
    const isLate = GRU.lateBias!(node);
    const bias = isLate ? weights(BIAS, (all) => sliceAxis(all, 0, 5 * hidden, hidden), 'late') : undefined;
    return (x, [h]) => {
      const [gates, candidate] = ops.split(x, [2 * hidden, hidden], 1);
      const [update, reset] = ops.split(f(ops.add(ops.matMul(h, forGates), gates)), 2, 1);
      const product = ops.matMul(isLate ? h : ops.mul(reset, h), forCandidate);
      const proposed = g(
        ops.add(isLate ? ops.mul(bias ? ops.add(product, bias) : product, reset) : product, candidate),
      );
      return [ops.add(ops.mul(ops.sub(1, update), proposed), ops.mul(update, h))];
    };
  },
};

const LSTM: Cell = {
  gates: 4,
  activations: ['Sigmoid', 'Tanh', 'Tanh'],
  initial: [5, 6],
  prepare(node, { weights, times, activations: [f, g, last] }) {
    const recur = times(RECURRENT);
    const given = weights(7);
    const peepholes = given && ops.split(given, 3);
    const gate = (sum: Tensor, i: number, cell: Tensor): Tensor =>
      f(peepholes ? ops.add(sum, ops.mul(peepholes[i], cell)) : sum);
    return (x, [h, c]) => {
      const [input, output, forget, candidate] = ops.split(ops.add(recur(h), x), 4, 1);
      const admitted = gate(input, 0, c);
      const cell = ops.add(
        ops.mul(node.flag('input_forget') ? ops.sub(1, admitted) : gate(forget, 2, c), c),
        ops.mul(admitted, g(candidate)),
      );
      return [ops.mul(gate(output, 1, cell), last(cell)), cell];
    };
  },
};

/** Those that only recurrent layers have. */
const OWN_ACTIVATIONS: typeof ACTIVATIONS = {
  Affine: [(x, alpha, beta) => ops.add(ops.mul(x, alpha), beta), { alpha: 1, beta: 0 }],
  ScaledTanh: [(x, alpha, beta) => ops.mul(ops.tanh(ops.mul(x, beta)), alpha), { alpha: 1, beta: 1 }],
};

/** Those of all the directions. Each that has parameters takes the next of the node's lists. */
function activationsOf(node: Call, cell: Cell, directions: number): Activation[] {
  const names = node.texts('activations') ?? count(directions).flatMap(() => cell.activations);
  if (names.length < directions * cell.activations.length)
    throw invalid(`it names ${names.length} activations, which is too few.`);
  const lists = Object.fromEntries(
    ['alpha', 'beta'].map((name) => [name, (node.ints(`activation_${name}`) ?? []).values()]),
  );
  const clip = node.attr('clip', Infinity);
  return names.map((name, i) => {
    const found = Object.entries({ ...ACTIVATIONS, ...OWN_ACTIVATIONS }).find(
      ([key]) => key.toLowerCase() === name.toLowerCase(),
    );
    if (!found) throw new StatusError('UNIMPLEMENTED', `the activation ${show(name)} is not supported.`);
    const [compute, defaults = {}] = found[1];
    const parameters = Object.entries(defaults).map(([key, absent]) => lists[key]?.next().value ?? absent);
    // An LSTM's third is applied to the cell, which is not clipped.
    const clips = clip < Infinity && i % cell.activations.length < 2;
    return (x) => compute(clips ? ops.clipByValue(x, -clip, clip) : x, ...parameters);
  });
}

/** Gives the outputs as `[steps, batch, hidden]`, and then the last state. */
function runDirection(
  node: Call,
  cell: Cell,
  direction: Direction,
  x: Tensor,
  initial: Tensor[],
  isBackward: boolean,
): Tensor[] {
  const { weights, hidden } = direction;
  const [steps, batch] = x.shape;
  const lengths =
    node.has(LENGTHS) && !(node.value(LENGTHS).known && node.numbers(LENGTHS).every((length) => length === steps))
      ? node.tensor(LENGTHS)
      : undefined;
  const ordered = (y: Tensor): Tensor =>
    !isBackward ? y : lengths ? reverseSequences(y, lengths, 0) : ops.reverse(y, [0]);
  const bias = weights(BIAS, (all) => {
    const [first, second] = ops.split(all, 2);
    return ops.add(
      first,
      cell.lateBias?.(node) ? padOrCrop(sliceAxis(second, 0, 0, 2 * hidden), [[0, hidden]]) : second,
    );
  });
  const product = direction.times(WEIGHTS)(ordered(x));
  const projected = bias ? ops.add(product, bias) : product;
  const isActive =
    lengths &&
    ops.less(alongAxis(ops.range(node.ctx, 0, steps, 1, 'int32'), 0, 3), ops.expandDims(castTo(lengths, 'int32'), 1));
  const advance = cell.prepare(node, direction);
  const { state, stacked } = runLoop(node, {
    trips: steps,
    state: initial.map((each) => new Value(each)),
    size: STEP_NODES,
    step(index, goesOn, items) {
      const before = asTensors(node, items);
      const after = advance(rowAt(node, projected, index), before);
      const active = isActive && rowAt(node, isActive, index);
      const state = after.map((each, i) => new Value(active ? ops.where(active, each, before[i]) : each));
      return {
        goesOn,
        state,
        outputs: node.wants(0) ? [active ? new Value(ops.where(active, after[0], 0)) : state[0]] : [],
      };
    },
  });
  return [
    stacked.length > 0 ? ordered(stacked[0]) : ops.zeros(node.ctx, [0, batch, hidden], x.dtype),
    ...asTensors(node, state),
  ];
}

/** Its 8-bit matrices lie transposed, with their scales and zero points after an LSTM's inputs. Each operand is rounded to 8 bits. */
function quantizedProduct(node: Call, input: number, weights: Direction['weights']): (x: Tensor) => Tensor {
  const [matrix, scale, zero] = [input, 6 + 2 * input, 7 + 2 * input].map((each) => weights(each));
  const factor = node.tensorOf(dequantize(node.with([matrix, scale, zero])));
  return (x) => ops.matMul(node.tensorOf(dequantize(node.with(quantizeDynamically(node.with([x]))))), factor);
}

function layer(cell: Cell, isQuantized = false): Rule {
  return widened((node) => {
    const way = node.choice('direction', 'forward', 'reverse', 'bidirectional');
    const given = node.value(RECURRENT).shape;
    const recurrent = isQuantized ? [given[0], ...given.slice(1).reverse()] : given;
    const [directions, hidden] = [way === 'bidirectional' ? 2 : 1, recurrent[2]];
    if (node.value(0).rank !== 3 || !sameShape(recurrent, [directions, cell.gates * hidden, hidden]))
      throw invalid(
        `the input ${formatSpec(node.value(0))} and the recurrent weights ${formatSpec(node.value(RECURRENT))} do not suit a ${way} layer.`,
      );
    const order = node.flag('layout') ? [1, 0, 2] : undefined;
    const x = node.tensor(0, order);
    const activations = activationsOf(node, cell, directions);
    const results = count(directions).map((d) => {
      const pick = (all: Tensor): Tensor => reshapeTo(sliceAxis(all, 0, d, 1), all.shape.slice(1));
      const weights: Direction['weights'] = (input, compute = (slice) => slice, key = '') =>
        node.has(input) ? node.derive([input], (all) => compute(pick(all)), `${d} ${key}`) : undefined;
      const initial = cell.initial.map((input) =>
        node.has(input) ? pick(node.tensor(input, order)) : ops.zeros(node.ctx, [x.shape[1], hidden], x.dtype),
      );
      const times: Direction['times'] = (input) => {
        if (isQuantized) return quantizedProduct(node, input, weights);
        const matrix = weights(input, (slice) => ops.transpose(slice))!;
        return (operand) => ops.matMul(operand, matrix);
      };
      const direction = { hidden, weights, times, activations: activations.slice(d * cell.activations.length) };
      return runDirection(node, cell, direction, x, initial, way === 'reverse' || d === 1);
    });
    return results[0].map((first, output) => {
      const axis = output === 0 ? 2 : 0;
      const joined =
        directions === 1
          ? ops.expandDims(first, axis)
          : ops.stack(
              results.map((each) => each[output]),
              axis,
            );
      // Exporters go on to put the directions beside the hidden axis, where they are here already.
      return new Value(joined, output > 0 ? order : order ? [1, 0, 2, 3] : [0, 2, 1, 3]);
    });
  });
}

export const quantizedLstm = layer(LSTM, true);

export const RECURRENT_LAYERS: Rules = { RNN: layer(RNN), GRU: layer(GRU), LSTM: layer(LSTM) };
