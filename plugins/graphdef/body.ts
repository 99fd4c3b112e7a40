// The nodes of a graph or of a function, joined by their inputs.
import { outputNamesOf, type NodeDef } from '../../formats/tensorflow/index.js';
import { invalid, show, StatusError } from '../../sdk/index.js';
import { inOrder } from '../importer/index.js';
import type { Library } from './library.js';

export interface Node {
  readonly name: string;
  readonly def: NodeDef;
  readonly inputs: Output[];
  /** Nodes that run before it, although it uses none of their values. */
  readonly controls: Node[];
}

export interface Output {
  readonly node: Node;
  readonly index: number;
  /** As in `dense/MatMul:0`. */
  readonly name: string;
}

/** What a graph, a function, a branch or half of a loop computes, and from what. */
export interface Part {
  readonly feeds: readonly Output[];
  readonly fetches: readonly Output[];
  /** Nodes that run although no fetch needs them. */
  readonly targets: readonly Node[];
  /** Its nodes, if it lies among others. A control input from outside has run already. */
  readonly members?: ReadonlySet<Node>;
}

/** By each node whose result a whole loop or cond gives, the node that stands for that. */
export type Joined<Whole extends Node> = ReadonlyMap<Node, Whole>;

/** Matches these ops, and their forms for TensorFlow 1's references. */
const opNamed = (...ops: string[]): ((node: Node) => boolean) => {
  const names = new Set(ops.flatMap((op) => [op, `Ref${op}`]));
  return ({ def }) => names.has(def.op);
};

export const isEnter = opNamed('Enter');
export const isExit = opNamed('Exit');
export const isNextIteration = opNamed('NextIteration');
export const isMerge = opNamed('Merge');
export const isSwitch = opNamed('Switch', '_SwitchN');
const isIdentity = opNamed('Identity', 'IdentityN');

export function outputOf(node: Node, index = 0): Output {
  return { node, index, name: `${node.name}:${index}` };
}

/** A loop of TensorFlow 1: the nodes between its Enters and its Exits. */
export interface Frame {
  readonly outer: Frame | undefined;
  readonly depth: number;
  /** By name. */
  readonly inner: Map<string, Frame>;
}

/** The frame that each node's outputs are in, for the nodes inside loops. */
export type Frames = ReadonlyMap<Node, Frame>;

export class Body {
  readonly nodes = new Map<string, Node>();

  readonly frames: Frames;

  /** @param library Given for a function's body, whose nodes refer to outputs by their names. */
  constructor(
    defs: readonly NodeDef[],
    readonly library?: Library,
  ) {
    for (const def of defs) {
      const { name, op } = def;
      if (name === '' || op === '' || /^\^|:/.test(name))
        throw invalid(`a node has name ${show(name)} and op ${show(op)}, so it is damaged or not a GraphDef.`);
      if (this.nodes.has(name)) throw invalid(`two nodes are named ${show(name)}. Give each node a name of its own.`);
      this.nodes.set(name, { name, def, inputs: [], controls: [] });
    }
    for (const node of this.nodes.values()) {
      for (const input of node.def.input) {
        const output = this.find(input.replace(/^\^/, ''));
        if (!output) {
          const message = `node ${show(node.name)} takes ${show(input)}, which is not in the graph.`;
          throw new StatusError('INVALID_ARGUMENT', `${message} The file is truncated, or was edited wrongly.`);
        }
        if (input.startsWith('^')) node.controls.push(output.node);
        else node.inputs.push(output);
      }
    }
    this.frames = framesOf(inOrder(this.nodes.values(), predecessorsOf));
  }

  /** The output that `node`, `node:1` or, in a function, `node:output_name:1` stands for. */
  find(text: string): Output | undefined {
    const [, name, outputName, index = '0'] = /^([^:]+)(?:(?::([a-z_]\w*))?:(\d{1,9}))?$/i.exec(text) ?? [];
    const node = this.nodes.get(name);
    if (!node || outputName === undefined) return node && outputOf(node, Number(index));
    if (!this.library) return undefined;
    const { op } = node.def;
    const names = this.library.get(op)?.signature!.output_arg.map(({ name }) => name) ?? outputNamesOf(op);
    const position = names.length > 1 ? names.indexOf(outputName) : Number(index);
    return position < 0 ? undefined : outputOf(node, position);
  }
}

export function sourcesOf({ inputs, controls }: Node): Node[] {
  return [...controls, ...inputs.map(({ node }) => node)];
}

/** A TensorFlow 1 loop closes at its NextIteration, and that is no faulty cycle. */
export function predecessorsOf(node: Node): Node[] {
  return isNextIteration(node) ? [] : sourcesOf(node);
}

/** The roots and all that they lead to, through cycles too. */
export function reach<T>(roots: Iterable<T>, next: (item: T) => Iterable<T>): Set<T> {
  const reached = new Set(roots);
  for (const item of reached) for (const each of next(item)) reached.add(each);
  return reached;
}

/** What `output` is a copy of. The search ends at what is fed. */
export function originOf(output: Output, fed?: { has(name: string): boolean }): Output {
  while (isIdentity(output.node) && !fed?.has(output.name) && output.index < output.node.inputs.length)
    output = output.node.inputs[output.index];
  return output;
}

function framesOf(order: readonly Node[]): Frames {
  const frames = new Map<Node, Frame>();
  const outermost = new Map<string, Frame>();
  for (const node of order.some(isEnter) ? order : []) {
    let frame = frames.get(predecessorsOf(node).find((each) => frames.has(each))!);
    if (isExit(node)) frame = frame?.outer;
    else if (isEnter(node)) {
      const [name, siblings] = [Buffer.from(node.def.attr.frame_name?.s ?? []).toString(), frame?.inner ?? outermost];
      frame = siblings.get(name) ?? { outer: frame, depth: (frame?.depth ?? 0) + 1, inner: new Map() };
      siblings.set(name, frame);
    }
    if (frame) frames.set(node, frame);
  }
  return frames;
}
