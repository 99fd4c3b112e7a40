// Finds the conds that are spelled out as Switch and Merge, and makes one node of each.
import { fromInt64 } from '../../formats/tensorflow/index.js';
import {
  isMerge,
  isSwitch,
  originOf,
  outputOf,
  reach,
  type Joined,
  type Node,
  type Output,
  type Part,
} from './body.js';

/** Its first input chooses a branch, which takes the others. */
export interface CondNode extends Node {
  /** As the outputs of its Switches are: for a bool, false comes first. */
  readonly branches: readonly Part[];
  readonly byIndex: boolean;
  /** Those of its Merges. */
  readonly gives: readonly Output[];
}

/** The choices under which a value exists. Equal guards are one object. */
interface Guard {
  readonly outer?: Guard;
  /** The Switches of one cond have the same. */
  readonly choice?: string;
  readonly side?: number;
  readonly sides?: number;
  readonly depth: number;
}

const ALWAYS: Guard = { depth: 0 };
/** Of a value that no nesting of conds describes. It and what follows from it stay as Switch and Merge. */
const UNCLEAR: Guard = { depth: Infinity };
const MAX_DEPTH = 100;

export function sidesOf({ def }: Node): number {
  return def.op === '_SwitchN' ? Number(fromInt64(def.attr.num_outs?.i)) : 2;
}

/** The guard around `guard`, or itself, that is `depth` choices deep. */
function guardAt(guard: Guard, depth: number): Guard {
  while (guard.depth > depth && guard.outer) guard = guard.outer;
  return guard;
}

function underBoth(a: Guard, b: Guard): Guard {
  const [outer, inner] = a.depth < b.depth ? [a, b] : [b, a];
  return guardAt(inner, outer.depth) === outer ? inner : UNCLEAR;
}

/** For a Merge, which closes a cond if it has one input from each branch. */
function underAny(guards: readonly Guard[]): Guard {
  const [first = UNCLEAR] = guards;
  if (guards.every((guard) => guard === first)) return first;
  const areSiblings = guards.every(({ outer, choice }) => outer === first.outer && choice === first.choice);
  return areSiblings && guards.length === first.sides && new Set(guards).size === first.sides ? first.outer! : UNCLEAR;
}

/** The conds among a part's nodes that are not inside others. */
export class Conds {
  readonly joined: Joined<CondNode>;
  readonly #guards = new Map<Node, Guard>();
  readonly #inner = new Map<Guard, Map<string, Guard>>();
  readonly #fed: ReadonlySet<string>;

  /** @param order The part's nodes, with `loops` in place of their Exits. */
  constructor(
    order: readonly Node[],
    part: Part,
    readonly loops: Joined<Node>,
  ) {
    this.#fed = new Set(part.feeds.map(({ name }) => name));
    const nodes = order.some(isSwitch) ? order : [];
    for (const node of nodes) {
      const guards = node.inputs.map((input) => this.#guardOf(input));
      const awaited = node.controls.map((control) => this.#guardOfNode(control));
      this.#guards.set(node, isMerge(node) ? underAny(guards) : [...guards, ...awaited].reduce(underBoth, ALWAYS));
    }
    const conds = this.#groups(nodes, part).map((group) => this.#condOf(group));
    this.joined = new Map(conds.flatMap((cond) => cond.gives.map(({ node }) => [node, cond])));
  }

  /** False if the node is in a branch. */
  isCertain(node: Node): boolean {
    return this.#guardOfNode(node) === ALWAYS;
  }

  #whole(node: Node): Node {
    return this.loops.get(node) ?? node;
  }

  #guardOfNode(node: Node): Guard {
    return this.#guards.get(this.#whole(node)) ?? ALWAYS;
  }

  #guardOf({ name, node, index: side }: Output): Guard {
    if (this.#fed.has(name)) return ALWAYS;
    const outer = this.#guardOfNode(node);
    if (!isSwitch(node)) return outer;
    const sides = sidesOf(node);
    if (outer.depth >= MAX_DEPTH || node.inputs.length !== 2 || side >= sides) return UNCLEAR;
    const choice = `${originOf(node.inputs[1], this.#fed).name} ${node.def.op === '_SwitchN' ? sides : 'bool'}`;
    const inner = this.#inner.get(outer) ?? new Map<string, Guard>();
    const guard = inner.get(`${choice} ${side}`) ?? { outer, choice, side, sides, depth: outer.depth + 1 };
    this.#inner.set(outer, inner.set(`${choice} ${side}`, guard));
    return guard;
  }

  /** The nodes in branches that hang together, with their Merges. Left out are those that anything else leads out of. */
  #groups(order: readonly Node[], { fetches, targets }: Part): Node[][] {
    const sources = (outputs: readonly Output[]): Node[] =>
      outputs.flatMap(({ name, node }) => (this.#fed.has(name) ? [] : this.#whole(node)));
    const choiceOf = (node: Node): string | undefined => {
      const closes = isMerge(node) && this.isCertain(node);
      return guardAt(closes ? this.#guardOf(node.inputs[0]) : this.#guardOfNode(node), 1).choice;
    };
    const neighbours = new Map(order.filter(choiceOf).map((node): [Node, Node[]] => [node, []]));
    const exposed = new Set<Node>();
    for (const node of [...targets.map((each) => this.#whole(each)), ...sources(fetches)])
      if (!this.isCertain(node)) exposed.add(node);
    for (const node of order) {
      for (const source of [...node.controls.map((each) => this.#whole(each)), ...sources(node.inputs)]) {
        if (this.isCertain(source)) continue;
        if (neighbours.has(node) && choiceOf(source) === choiceOf(node)) {
          neighbours.get(node)!.push(source);
          neighbours.get(source)!.push(node);
        } else exposed.add(source).add(node);
      }
    }
    // Only a Merge itself can say which of its inputs it took.
    for (const { node, index } of [...fetches, ...order.flatMap(({ inputs }) => inputs)])
      if (index > 0 && isMerge(node) && this.isCertain(node)) exposed.add(node);

    const groups: Node[][] = [];
    for (const first of neighbours.keys()) {
      const group = [...reach([first], (node) => neighbours.get(node)!)];
      for (const node of group) neighbours.delete(node);
      if (!group.some((node) => exposed.has(node))) groups.push(group);
    }
    return groups;
  }

  #condOf(group: readonly Node[]): CondNode {
    const merges = group.filter((node) => this.isCertain(node));
    const members = new Set(group.filter((node) => !this.isCertain(node)));
    const isInside = (node: Node): boolean => members.has(this.#whole(node));
    const taken = group.flatMap(({ inputs }) => inputs);
    const outside = taken.filter(({ name, node }) => this.#fed.has(name) || !isInside(node));
    const switches = [...new Set(outside.flatMap((input) => (this.#guardOf(input) === ALWAYS ? [] : input.node)))];
    // The selectors are equal, but each may have control inputs of its own.
    const plain = [...outside.filter((input) => this.#guardOf(input) === ALWAYS), ...switches.map((s) => s.inputs[1])];
    const captured = [...new Map(plain.map((input) => [input.name, input])).values()];
    const sideOf = (guard: Guard): number | undefined => guardAt(guard, 1).side;
    const effects = merges.flatMap(({ controls }) => controls).filter(isInside);
    const results = merges.map(({ inputs }) => new Map(inputs.map((input) => [sideOf(this.#guardOf(input)), input])));
    const [first] = switches;
    const branches = Array.from({ length: results[0].size }, (_, side): Part => ({
      feeds: [...switches.map((node) => outputOf(node, side)), ...captured],
      fetches: results.map((bySide) => bySide.get(side)!),
      targets: effects.filter((node) => sideOf(this.#guardOfNode(node)) === side),
      members,
    }));
    return {
      name: first.name,
      def: { name: first.name, op: 'Case', input: [], attr: {} },
      inputs: [first.inputs[1], ...switches.map(({ inputs }) => inputs[0]), ...captured],
      controls: [...switches, ...group].flatMap(({ controls }) => controls).filter((node) => !isInside(node)),
      branches,
      byIndex: first.def.op === '_SwitchN',
      gives: merges.map((node) => outputOf(node)),
    };
  }
}
