// A library's functions as parts, and a While as the loop that its frames would be.
import type { FunctionDef, NodeDef } from '../../formats/tensorflow/index.js';
import { invalid, show } from '../../sdk/index.js';
import { Body, reach, sourcesOf, type Frames, type Output, type Part } from './body.js';
import type { Library } from './library.js';

export interface FunctionBody extends Part {
  readonly name: string;
  readonly frames: Frames;
}

interface Called {
  readonly kind: 'call' | 'if' | 'case' | 'loop';
  readonly names: readonly (string | undefined)[];
}

/** The functions of a node whose op is one that calls some. */
export function calledBy({ op, attr }: NodeDef): Called | undefined {
  const named = (...keys: string[]): Called['names'] => keys.map((key) => attr[key]?.func?.name);
  switch (op.replace(/^State(less|ful)/, '')) {
    case 'PartitionedCall':
      return { kind: 'call', names: named('f') };
    case 'If':
      return { kind: 'if', names: named('else_branch', 'then_branch') };
    case 'Case':
      return { kind: 'case', names: attr.branches?.list?.func?.map(({ name }) => name) ?? [] };
    case 'While':
      return { kind: 'loop', names: named('cond', 'body') };
    default:
      return undefined;
  }
}

export function functionBodyOf(definition: FunctionDef, library: Library): FunctionBody {
  const { signature, node_def, ret, control_ret = {} } = definition;
  const { name, input_arg, output_arg } = signature!;
  const args = input_arg.map(({ name }) => ({ name, op: 'Placeholder', input: [], attr: {} }));
  const body = new Body([...args, ...node_def], library);
  const find = (text: string): Output => {
    const output = typeof text === 'string' && body.find(text);
    if (output) return output;
    throw invalid(`function ${show(name)} returns ${show(text)}, which is not in its body.`);
  };
  return {
    name,
    frames: body.frames,
    feeds: args.map(({ name }) => find(name)),
    fetches: output_arg.map(({ name }) => find(ret[name])),
    targets: Object.values(control_ret).map((name) => find(name).node),
  };
}

/**
 * The variables of a While that its test, its effects and the `wanted` results depend on. The others are often lists
 * that grow in each iteration, for a gradient that is no longer in the graph.
 */
export function liveVariables(test: Part, body: Part, count: number, wanted: readonly number[]): number[] {
  if (test.fetches.length !== 1 || [test.feeds, body.feeds, body.fetches].some(({ length }) => length !== count))
    throw invalid(
      `its condition must take its ${count} inputs and give one bool, and its body give as many as it takes.`,
    );
  const tested = reach([test.fetches[0].node, ...test.targets], sourcesOf);
  const nextOf = new Map(body.feeds.map(({ node }, i) => [node, [body.fetches[i].node]]));
  const roots = [...wanted.map((i) => body.feeds[i]), ...body.feeds.filter((_, i) => tested.has(test.feeds[i].node))];
  const reached = reach(
    [...body.targets, ...roots.map(({ node }) => node)],
    (node) => nextOf.get(node) ?? sourcesOf(node),
  );
  return [...body.feeds.keys()].filter((i) => reached.has(body.feeds[i].node));
}
