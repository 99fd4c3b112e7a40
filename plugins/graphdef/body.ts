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

export function outputOf(node: Node, index = 0): Output {
  return { node, index, name: `${node.name}:${index}` };
}

export class Body {
  readonly nodes = new Map<string, Node>();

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
    inOrder(this.nodes.values(), predecessorsOf);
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

/** A TensorFlow 1 loop closes at its NextIteration. That is no faulty cycle, and is refused as control flow. */
export function predecessorsOf({ def, inputs, controls }: Node): Node[] {
  return /^(Ref)?NextIteration$/.test(def.op) ? [] : [...controls, ...inputs.map(({ node }) => node)];
}
