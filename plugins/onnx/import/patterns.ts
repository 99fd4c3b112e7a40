// Finds a tree of nodes that ends in a given value.
import { sizeOf } from '../../../sdk/index.js';
import type { Edge } from './graph.js';
import { isSupported } from './stored-tensor.js';
import { Value } from './value.js';

export interface Match {
  /** Values by the names that the pattern gave them. */
  readonly named: Readonly<Record<string, Edge | undefined>>;
  /** The values inside the tree. None of them may be fed. */
  readonly inside: readonly Edge[];
}

/** Gives each way in which the edge fits. */
export type Pattern = (edge: Edge, match: Match) => Iterable<Match>;

/** A name stands for any value, the same one each time. A number stands for a constant that is close to it. */
export type Term = Pattern | string | number;

const COMMUTES = ['Add', 'Mul'];
/** Nodes in a row that a pattern looks through. */
const MAX_SKIPPED = 4;
/** Exporters write constants to the precision of their dtype, or to a few digits. */
const TOLERANCE = { float16: 1e-3, bfloat16: 8e-3 } as Readonly<Record<string, number | undefined>>;

const patternOf = (term: Term): Pattern =>
  typeof term === 'string' ? named(term) : typeof term === 'number' ? constant(term) : term;

export const firstMatch = (term: Term, edge: Edge): Match | undefined => {
  const [match] = patternOf(term)(edge, { named: {}, inside: [] });
  return match;
};

/** The edge, and those that it only repeats. Whoever uses the match must see that a Cast among them changes nothing. */
function* aliasesOf(edge: Edge, match: Match): Iterable<[Edge, Match]> {
  for (let skipped = 0; skipped <= MAX_SKIPPED; skipped++) {
    yield [edge, match];
    const source = edge.node?.inputs[0];
    if (!source || !['Identity', 'Cast'].includes(edge.node!.op)) return;
    match = { ...match, inside: [...match.inside, edge] };
    edge = source;
  }
}

/** @param term What the value must also be. */
export function named(name: string, term?: Term): Pattern {
  return function* (edge, match) {
    const earlier = match.named[name];
    if (earlier) {
      for (const [alias, found] of aliasesOf(edge, match)) if (alias === earlier) yield found;
      return;
    }
    const found = { ...match, named: { ...match.named, [name]: edge } };
    yield* term === undefined ? [found] : patternOf(term)(edge, found);
  };
}

function constant(wanted: number): Pattern {
  return function* (edge, match) {
    for (const [alias, found] of aliasesOf(edge, match)) {
      const { stored } = alias;
      if (!stored || !isSupported(stored.spec.dtype) || sizeOf(stored.spec.shape) !== 1 || stored.spec.shape.length > 1)
        continue;
      const error = Math.abs(new Value(stored).scalar! - wanted);
      if (error <= Math.abs(wanted) * (TOLERANCE[stored.spec.dtype] ?? 1e-6))
        yield { ...found, inside: [...found.inside, alias] };
    }
  };
}

/** The first output of a node of this op. */
export function op(name: string, ...terms: Term[]): Pattern {
  const patterns = terms.map(patternOf);
  function* each(inputs: readonly (Edge | undefined)[], match: Match, i = 0): Iterable<Match> {
    if (i === patterns.length) yield match;
    else if (inputs[i]) for (const found of patterns[i](inputs[i], match)) yield* each(inputs, found, i + 1);
  }
  return function* (edge, match) {
    for (const [alias, found] of aliasesOf(edge, match)) {
      const { node } = alias;
      if (node?.op !== name || node.outputs[0] !== alias || node.attributes.has('broadcast')) continue;
      // Only a mean's axes may go unmatched.
      if (name !== 'ReduceMean' && node.inputs.slice(terms.length).some(Boolean)) continue;
      const within = { ...found, inside: [...found.inside, alias] };
      yield* each(node.inputs, within);
      if (COMMUTES.includes(name)) yield* each(node.inputs.toReversed(), within);
    }
  };
}

export function either(...terms: Term[]): Pattern {
  const patterns = terms.map(patternOf);
  return function* (edge, match) {
    for (const pattern of patterns) yield* pattern(edge, match);
  };
}

/** A value that follows from weights and shapes alone, within a few nodes. */
export function fixed(name: string): Pattern {
  const isFixed = ({ stored, node }: Edge, depth: number): boolean =>
    stored !== undefined ||
    (node !== undefined &&
      depth > 0 &&
      node.inputs.length <= 4 &&
      (node.op === 'Shape' ||
        (node.inputs.length > 0 && node.inputs.every((input) => !input || isFixed(input, depth - 1)))));
  const pattern = named(name);
  return (edge, match) => (isFixed(edge, 8) ? pattern(edge, match) : []);
}
