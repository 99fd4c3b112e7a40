// Recognises attention, norms and activations that an exporter has spelled out, so that a device gets each as one op, and
// folds batch norms into convolutions.
import { holdsBits, isFloat, sameShape, sizeOf, type Shape, type Tensor } from '../../../sdk/index.js';
import {
  add,
  attention,
  biasAdd,
  gelu,
  hardSwish,
  logicalNot,
  mul,
  rsqrt,
  silu,
  sub,
  where,
  zeros,
} from '../../../sdk/ops/index.js';
import { Call, type Result, type Rule } from './call.js';
import type { Edge, Node } from './graph.js';
import { either, firstMatch, fixed, named, op, type Match, type Pattern, type Term } from './patterns.js';
import { convolve } from './rules/convolution.js';
import { groupNorm, normalizeRows } from './rules/normalization.js';
import { integerProduct } from './rules/quantization.js';
import { alongAxis, widened } from './rules/shared.js';
import { dtypeOf } from './stored-tensor.js';
import { channelsLast, count, reshapeTo, Value } from './value.js';

/** It stands for the nodes between its inputs and its output, which run in its place if its rule declines. */
export interface Fused extends Node {
  readonly inputs: readonly Edge[];
  readonly rule: Rule;
}

/** A fused node's inputs, by the names in its pattern. */
interface Parts {
  /** -1 if the pattern matched without it. */
  readonly at: (name: string) => number;
  readonly value: (name: string) => Value | undefined;
  /** The nodes of this op that it stands for. */
  readonly nodes: (op: string) => Node[];
  /** The one axis that all those Softmax or ReduceMean nodes work along and keep, if there is one. */
  readonly axisOf: (op: string, rank: number) => number | undefined;
}

interface Fusion {
  readonly name: string;
  /** The ops that it may end in. */
  readonly roots: readonly string[];
  readonly pattern: Pattern;
  /** Its rule sees to its Casts. Otherwise each must be to the dtype that the input `x` has already. */
  readonly casts?: boolean;
  /** The op whose attributes it has. That must not be computed twice, so no value inside may have another use. */
  readonly core?: string;
  readonly rule: (node: Call, parts: Parts) => ReturnType<Rule>;
}

const targetOf = ({ attributes }: Node): string => dtypeOf(attributes.get('to') as number);

const product = (a: Term, b: Term, c: Term): Pattern =>
  either(
    ...[
      [a, b, c],
      [a, c, b],
      [b, c, a],
    ].map(([p, q, r]) => op('Mul', op('Mul', p, q), r)),
  );

/** @param suits Whether the attributes of the nodes, which a pattern does not see, are the right ones. */
function activation(
  name: string,
  pattern: Pattern,
  apply: (x: Tensor) => Tensor,
  suits?: (parts: Parts) => boolean,
): Fusion {
  const rule = (node: Call, parts: Parts): Result | undefined => {
    const { x, wrap } = node.asStored(0);
    return x.shape.length > 0 && isFloat(x.dtype) && (suits?.(parts) ?? true) ? wrap(apply(x)) : undefined;
  };
  return { name, roots: ['Mul', 'Div'], pattern, rule };
}

const ERF = op('Erf', either(op('Div', 'x', Math.SQRT2), op('Mul', 'x', Math.SQRT1_2)));
const CUBE = either(op('Pow', 'x', 3), op('Mul', op('Mul', 'x', 'x'), 'x'));
const TANH = op('Tanh', op('Mul', Math.sqrt(2 / Math.PI), op('Add', 'x', op('Mul', 0.044715, CUBE))));

const RAMP = either(op('Clip', op('Add', 'x', 3), 0, 6), op('Clip', op('Add', 'x', 3)));
const HARD_SWISH = either(
  op('Div', op('Mul', 'x', RAMP), 6),
  op('Mul', 'x', either(op('Div', RAMP, 6), op('HardSigmoid', 'x'))),
  product('x', RAMP, 1 / 6),
);

function isHardSwish({ nodes }: Parts): boolean {
  // Before opset 11, a clip's bounds are attributes.
  const isRamp = ({ inputs, opset, attributes }: Node): boolean =>
    opset < 11 ? attributes.get('min') === 0 && attributes.get('max') === 6 : inputs[1] !== undefined;
  const isGate = ({ attributes }: Node): boolean =>
    Math.abs((attributes.get('alpha') as number) * 6 - 1) < 1e-6 && (attributes.get('beta') ?? 0.5) === 0.5;
  return nodes('Clip').every(isRamp) && nodes('HardSigmoid').every(isGate);
}

/** `_centred` names the value that is divided by its root mean square. */
function norm(name: string, centred: Term, centres: boolean): Fusion {
  const meanSquare = op(
    'Add',
    op('ReduceMean', either(op('Pow', '_centred', 2), op('Mul', '_centred', '_centred'))),
    fixed('epsilon'),
  );
  const root = op('Sqrt', meanSquare);
  const inverse = either(op('Reciprocal', root), op('Div', 1, root), op('Pow', meanSquare, -0.5));
  const unit = either(op('Div', named('_centred', centred), root), op('Mul', named('_centred', centred), inverse));
  const scaled = op('Mul', unit, fixed('scale'));
  return {
    name,
    roots: ['Add', 'Mul', 'Div'],
    pattern: either(...(centres ? [op('Add', scaled, fixed('bias'))] : []), scaled, unit),
    casts: true,
    rule(node, { at, value, nodes, axisOf }) {
      const [x, epsilon] = [value('x')!, value('epsilon')!];
      const axis = axisOf('ReduceMean', x.rank);
      // Exporters widen the middle of a 16-bit norm, as our op does. The scale shows that the result is narrow again.
      const keepsValues = nodes('Cast')
        .map(targetOf)
        .every(
          (to) => to === x.dtype || (value('scale') && (to === 'float64' || (to === 'float32' && holdsBits(x.dtype)))),
        );
      if (!isFloat(x.dtype) || !keepsValues || !(epsilon.scalar! >= 0) || epsilon.rank > x.rank) return undefined;
      // A norm over channels is one over rows too, where the channels are stored last.
      const isLast = axis === x.rank - 1;
      if (axis === undefined || !(isLast || axis === x.order?.at(-1))) return undefined;
      const order = isLast ? undefined : x.order;
      const row = x.shape.map((length, i) => (i === axis ? length : 1));
      const isRow = (each: Value | undefined): boolean =>
        !each || (each.dtype === x.dtype && fitsInto(each.shape, row) && sizeOf(each.shape) === x.shape[axis]);
      if (!isRow(value('scale')) || !isRow(value('bias'))) return undefined;
      const operands = ['x', 'scale', 'bias'].map((each) => value(each) && node.tensor(at(each), order));
      return new Value(normalizeRows(node.with(operands), x.rank - 1, epsilon.scalar!, centres), order);
    },
  };
}

const GROUPED = op('InstanceNormalization', op('Reshape', 'x', fixed('groups')), fixed('scale'), fixed('bias'));

/** PyTorch's form of a group norm, whose reshapes would otherwise turn the tensor there and back. */
function normalizeGroups(node: Call, { at, value }: Parts): ReturnType<Rule> {
  const { shape } = value('x')!;
  if (!value('groups')!.known || !value('shape')!.known || !sameShape(node.numbers(at('shape')), shape))
    return undefined;
  const [batch, groups, ...rest] = node.numbers(at('groups'));
  if (![0, shape[0]].includes(batch) || !(groups > 0) || shape[1] % groups !== 0 || rest.join() !== '-1')
    return undefined;
  const operands = node.with(['x', 'scale', 'bias'].map(value));
  return widened((wide) => groupNorm(wide, groups, false))(operands);
}

/** Below this, adding a mask's value to a score gives that value, as replacing the score would. */
const ABSORBING = -1e30;

const scaledBy = (term: Term, name: string): Pattern =>
  either(op('Mul', term, fixed(`times${name}`)), op('Div', term, fixed(`over${name}`)), term);
const SCORES = scaledBy(op('MatMul', scaledBy('x', 'Query'), scaledBy('keys', 'Key')), 'Scores');
const HIDDEN = either(op('Where', 'seen', SCORES, fixed('fill')), op('Where', 'hidden', fixed('fill'), SCORES), SCORES);
const SOFTMAX = op('Softmax', either(op('Add', HIDDEN, 'mask'), HIDDEN));
const WEIGHTS = either(op('Where', op('IsNaN', named('_weights', SOFTMAX)), 0, '_weights'), SOFTMAX);

function fitsInto(shape: Shape, whole: Shape): boolean {
  return (
    shape.length <= whole.length && shape.every((length, i) => length === 1 || length === whole.at(i - shape.length))
  );
}

function fusedAttention(node: Call, { at, value, axisOf }: Parts): Result | undefined {
  const [query, keys, values] = ['x', 'keys', 'values'].map((name) => value(name)!);
  const { rank, dtype } = query;
  const batch = query.shape.slice(0, -2);
  const agrees = (other: Value): boolean =>
    other.dtype === dtype && other.rank === rank && sameShape(other.shape.slice(0, -2), batch);
  if (
    rank < 2 ||
    rank > 4 ||
    !isFloat(dtype) ||
    !agrees(keys) ||
    !agrees(values) ||
    axisOf('Softmax', rank) !== rank - 1
  )
    return undefined;
  const scores = [...query.shape.slice(0, -1), keys.shape.at(-1)!];
  const factors = ['Query', 'Key', 'Scores'].flatMap((name) => [`times${name}`, `over${name}`]).filter(value);
  if (![...factors, 'mask', 'seen', 'hidden', 'fill'].every((name) => fitsInto(value(name)?.shape ?? [], scores)))
    return undefined;
  const scale = factors.reduce(
    (all, name) => all * (value(name)!.scalar ?? NaN) ** (name.startsWith('over') ? -1 : 1),
    1,
  );
  if (
    !(scale > 0 && scale < Infinity) ||
    (value('fill') && !(value('fill')!.scalar! < ABSORBING)) ||
    sizeOf(scores) === 0
  )
    return undefined;

  const tensor = (name: string): Tensor | undefined => node.optional(at(name));
  const hidden = tensor('hidden');
  const seen = hidden ? logicalNot(hidden) : tensor('seen');
  const masks = [seen && where(seen, 0, tensor('fill')!), tensor('mask')].filter((each) => each !== undefined);
  const withHeads = (x: Tensor): Tensor => reshapeTo(x, [...count(4 - rank).fill(1), ...x.shape]);
  const swapped = [...count(rank - 2), rank - 1, rank - 2];
  const [q, k, v] = [tensor('x')!, node.tensor(at('keys'), swapped), tensor('values')!].map(withHeads);
  const y = attention(q, k, v, { scale, mask: masks.length > 1 ? add(masks[0], masks[1]) : masks[0] });
  return reshapeTo(y, y.shape.slice(4 - rank));
}

const CONV = either(op('Conv', 'x', fixed('filter'), fixed('bias')), op('Conv', 'x', fixed('filter')));
const BIASED = either(op('Add', CONV, fixed('added')), CONV);
const NORMED = op('BatchNormalization', BIASED, ...['scale', 'shift', 'mean', 'variance'].map(fixed));
const SCALED = op('Mul', BIASED, fixed('scale'));

/** A factor and a shift for each channel of a convolution's result go into its weights, once. */
function scaledConvolution(node: Call, { at, value, nodes }: Parts): Result | undefined {
  const [[batchNorm], filter] = [nodes('BatchNormalization'), value('filter')!];
  const names = ['filter', 'scale', 'bias', 'added', 'shift', 'mean', 'variance'].filter(value);
  const perChannel = filter.shape.map((_, axis) => (axis === 1 ? filter.shape[0] : 1));
  const suits = (name: string): boolean => {
    const { known, dtype, shape } = value(name)!;
    const isVector = name === 'bias' || (batchNorm && name !== 'added');
    return (
      known !== undefined &&
      dtype === 'float32' &&
      (name === 'filter' || (isVector ? sameShape(shape, [filter.shape[0]]) : fitsInto(shape, perChannel)))
    );
  };
  const settings = batchNorm && new Call(node.ctx, node.runner, batchNorm, []);
  if (!names.every(suits) || settings?.flag('training_mode')) return undefined;
  const epsilon = settings?.attr('epsilon', 1e-5);
  const partsOf = (tensors: Tensor[]): Record<string, Tensor | undefined> & Record<'filter' | 'factor', Tensor> => {
    const parts = Object.fromEntries(
      names.map((name, i) => [name, i === 0 ? tensors[0] : reshapeTo(tensors[i], [sizeOf(tensors[i].shape)])]),
    );
    return {
      ...parts,
      filter: tensors[0],
      factor: batchNorm ? mul(parts.scale, rsqrt(add(parts.variance, epsilon))) : parts.scale,
    };
  };
  const y = convolve(node, names.map(at), (...tensors) => {
    const { filter, factor } = partsOf(tensors);
    return mul(filter, alongAxis(factor, 0, filter.shape.length));
  });
  const bias = node.derive(
    names.map(at),
    (...tensors) => {
      const { bias = 0, added = 0, mean = 0, shift = 0, factor } = partsOf(tensors);
      return add(mul(sub(add(add(zeros(factor.context, [filter.shape[0]]), bias), added), mean), factor), shift);
    },
    'bias',
  );
  return new Value(biasAdd(y, bias), channelsLast(filter.rank));
}

const FUSIONS: readonly Fusion[] = [
  activation('Gelu', product('x', op('Add', ERF, 1), 0.5), (x) => gelu(x)),
  activation('Gelu', product('x', op('Add', TANH, 1), 0.5), (x) => gelu(x, { approximate: true })),
  activation('Silu', op('Mul', 'x', op('Sigmoid', either(op('Mul', 'x', 1), 'x'))), silu),
  activation('HardSwish', HARD_SWISH, hardSwish, isHardSwish),
  norm('LayerNorm', op('Sub', 'x', op('ReduceMean', 'x')), true),
  norm('RmsNorm', 'x', false),
  {
    name: 'GroupNorm',
    roots: ['Reshape'],
    pattern: op('Reshape', GROUPED, fixed('shape')),
    core: 'InstanceNormalization',
    rule: normalizeGroups,
  },
  {
    name: 'Conv',
    roots: ['Add', 'Mul', 'BatchNormalization'],
    pattern: either(NORMED, op('Add', SCALED, fixed('shift')), SCALED),
    core: 'Conv',
    rule: scaledConvolution,
  },
  { name: 'Attention', roots: ['MatMul'], pattern: op('MatMul', WEIGHTS, 'values'), rule: fusedAttention },
  {
    // Sums that only become floats need not be exact, so they can use the float32 kernels and narrow weights.
    name: 'MatMulInteger',
    roots: ['Cast'],
    casts: true,
    pattern: op(
      'Cast',
      either(op('MatMulInteger', 'x', 'b', 'xZero', 'bZero'), op('MatMulInteger', 'x', 'b', 'xZero')),
    ),
    rule(node, { at, nodes }) {
      const [cast, ...others] = nodes('Cast');
      if (others.length > 0 || targetOf(cast) !== 'float32') return undefined;
      return integerProduct(node.with(['x', 'b', 'xZero', 'bZero'].map((name) => node.inputs[at(name)])), 'float32');
    },
  },
];

function fuse({ name, rule, casts, core }: Fusion, output: Edge, { named, inside }: Match): Fused {
  const members = [...new Set(inside.flatMap(({ node }) => node ?? []))];
  const nodes = (op: string): Node[] => members.filter((node) => node.op === op);
  // Later operator sets give a mean's axes as an input.
  const axes = nodes('ReduceMean').flatMap(({ inputs }) => inputs[1] ?? []);
  const names = ['x', ...Object.keys(named).filter((each) => each !== 'x' && !each.startsWith('_'))];
  const inputs = [...names.map((each) => named[each]!), ...axes];
  const at = (each: string): number => names.indexOf(each);
  return {
    name: output.node!.name,
    op: `fused ${name}`,
    opset: output.node!.opset,
    inputs,
    outputs: [output],
    attributes: core ? nodes(core)[0].attributes : new Map(),
    rule(node) {
      const value = (each: string): Value | undefined => (at(each) < 0 ? undefined : node.value(at(each)));
      const axisOf = (op: string, rank: number): number | undefined => {
        const [first, ...others] = nodes(op).map(({ attributes, opset, inputs: [, given] }) => {
          const stated = given
            ? node.value(inputs.indexOf(given)).scalar
            : (attributes.get(op === 'Softmax' ? 'axis' : 'axes') ?? (op !== 'Softmax' ? NaN : opset < 13 ? 1 : -1));
          const [axis, ...more] = [stated].flat();
          if (typeof axis !== 'number' || more.length > 0 || attributes.get('keepdims') === 0) return NaN;
          return axis < 0 ? axis + rank : axis;
        });
        return first >= 0 && first < rank && others.every((axis) => axis === first) ? first : undefined;
      };
      const changes = !casts && nodes('Cast').some((cast) => targetOf(cast) !== node.value(0).dtype);
      return changes ? undefined : rule(node, { at, value, nodes, axisOf });
    },
  };
}

export class Fusions {
  readonly #found = new Map<Edge, Fused | undefined>();

  constructor(readonly fed: ReadonlySet<Edge>) {}

  /** The fused node that gives this value, if there is one. */
  of(edge: Edge): Fused | undefined {
    if (!this.#found.has(edge)) this.#found.set(edge, this.#find(edge));
    return this.#found.get(edge);
  }

  #find(edge: Edge): Fused | undefined {
    for (const fusion of FUSIONS) {
      const match = fusion.roots.includes(edge.node!.op) ? firstMatch(fusion.pattern, edge) : undefined;
      const isOwn = (each: Edge): boolean =>
        !this.fed.has(each) && (each.stored !== undefined || each.graph === edge.graph);
      const isPrivate = (each: Edge): boolean => !fusion.core || each === edge || each.uses === 1;
      if (match?.inside.every((each) => isOwn(each) && isPrivate(each))) return fuse(fusion, edge, match);
    }
    return undefined;
  }
}
