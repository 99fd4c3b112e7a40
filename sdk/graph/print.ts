// A graph as text, and in Graphviz's DOT.
import { inspect } from 'node:util';
import { widen } from '../base/dtype.js';
import { shortName } from '../base/names.js';
import { formatShape, formatSpec, sameShape } from '../base/shape.js';
import { printable, show } from '../base/status.js';
import {
  HOST_VALUE,
  type Graph,
  type GraphConstant,
  type GraphInput,
  type GraphNode,
  type GraphValue,
  type Piece,
  type PrintableGraph,
} from '../contract/graph.js';

export class OptimizedGraph implements PrintableGraph {
  readonly inputs: Graph['inputs'];
  readonly nodes: Graph['nodes'];
  readonly outputs: Graph['outputs'];
  readonly #values: ReadonlyMap<number, GraphValue & Partial<GraphConstant>>;

  constructor(
    { inputs, nodes, outputs }: Graph,
    readonly constants: readonly GraphConstant[],
    readonly pieces: readonly Piece[],
  ) {
    this.inputs = inputs;
    this.nodes = nodes;
    this.outputs = outputs;
    this.#values = new Map(
      [...inputs, ...constants, ...nodes.flatMap((node) => node.outputs)].map((value) => [value.id, value]),
    );
  }

  toString(): string {
    const lines = this.pieces.flatMap((piece) =>
      'node' in piece
        ? [`${this.#line(piece.node)} on ${shortName(piece.node.device)}`, ...regionLines(piece.node)]
        : [
            piece.declined
              ? `op by op on ${shortName(piece.device)} (${printable(piece.declined)}) {`
              : `compiled for ${shortName(piece.device)} {`,
            ...piece.graph.nodes.map((node) => `  ${this.#line(node)}`),
            '}',
          ],
    );
    const constants = this.#named.map(
      (value) => `${value.dtype === 'resource' ? 'variable' : 'constant'} ${declare(value)}`,
    );
    const body = [
      ...constants,
      ...lines,
      `return ${this.outputs.map((output) => this.#use(output)).join(', ')}`.trimEnd(),
    ];
    return [`fn(${this.inputs.map(declare).join(', ')}) {`, ...body.map((line) => `  ${line}`), '}'].join('\n');
  }

  toDot(): string {
    const ends = new Map<number, string>();
    const clusters = new Map<string, string[]>();
    const draw = (name: string, device: string, label: string, shape: string, values: readonly GraphValue[]): void => {
      if (!clusters.has(device)) clusters.set(device, []);
      clusters.get(device)!.push(`    ${name} [label=${quote(label)}, shape=${shape}];`);
      for (const { id } of values) ends.set(id, name);
    };
    this.inputs.forEach((value, i) => draw(`in${i}`, value.device, `input ${i}`, 'ellipse', [value]));
    for (const value of this.#named)
      draw(`c${value.id}`, value.device, value.dtype === 'resource' ? 'variable' : 'constant', 'note', [value]);
    this.nodes.forEach((node, i) => draw(`n${i}`, node.device, `${nameOf(node)}${attrsOf(node)}`, 'box', node.outputs));
    const edges = (inputs: readonly GraphInput[], to: string): string[] =>
      inputs
        .filter(({ id }) => ends.has(id))
        .map((input) => `  ${ends.get(input.id)} -> ${to} [label=${quote(formatSpec(input))}];`);
    return [
      'digraph fn {',
      ...[...clusters].flatMap(([device, boxes], i) => [
        `  subgraph cluster_${i} {`,
        `    label=${quote(shortName(device))};`,
        ...boxes,
        '  }',
      ]),
      ...this.nodes.flatMap((node, i) => edges(node.inputs, `n${i}`)),
      ...this.outputs.flatMap((output, i) => [`  out${i} [label="output ${i}"];`, ...edges([output], `out${i}`)]),
      '}\n',
    ].join('\n');
  }

  [inspect.custom](): string {
    return this.toString();
  }

  get #named(): GraphConstant[] {
    return this.constants.filter(({ scalar }) => scalar === undefined);
  }

  #line(node: GraphNode): string {
    const call = `${nameOf(node)}(${node.inputs.map((input) => this.#use(input)).join(', ')})${attrsOf(node)}`;
    return node.outputs.length === 0
      ? call
      : `${node.outputs.map((output) => `%${output.id}: ${formatSpec(output)}`).join(', ')} = ${call}`;
  }

  #use({ id, shape, value }: GraphInput): string {
    if (value) return show(Array.from(value as ArrayLike<unknown>)).replace(/^\[ | \]$/g, (bracket) => bracket.trim());
    const made = id === HOST_VALUE ? undefined : this.#values.get(id);
    if (made?.scalar !== undefined)
      return show(widen(made.dtype) === 'float32' ? Number((made.scalar as number).toPrecision(7)) : made.scalar);
    return made && !sameShape(made.shape, shape) ? `%${id} as ${formatShape(shape)}` : `%${id}`;
  }
}

function regionLines({ regions = [] }: GraphNode): string[] {
  return regions.flatMap((region) => (region as PrintableGraph).toString().split('\n')).map((line) => `  ${line}`);
}

function declare(value: GraphValue): string {
  return `%${value.id}: ${formatSpec(value)} on ${shortName(value.device)}`;
}

function nameOf({ name, fusion }: GraphNode): string {
  return fusion?.ops.join('+') ?? name;
}

/** Types and list lengths show in the operands, and most other attributes are off or empty. */
function attrsOf({ attrs }: GraphNode): string {
  const telling = Object.entries(attrs).filter(
    ([name, value]) => !/^([A-Z]|dtype$)/.test(name) && value !== false && (value as { length?: number }).length !== 0,
  );
  const shown = telling.map(([name, value]) => {
    const isProse = (name === 'does' || name === 'cause') && typeof value === 'string';
    return `${/^\w+$/.test(name) ? name : show(name)}: ${isProse ? printable(value) : show(value)}`;
  });
  return shown.length === 0 ? '' : ` {${shown.join(', ')}}`;
}

/** Graphviz reads entities such as `&lt;` even inside quotes. */
function quote(text: string): string {
  return `"${text.replace(/["\\]/g, '\\$&').replaceAll('&', '&amp;')}"`;
}
