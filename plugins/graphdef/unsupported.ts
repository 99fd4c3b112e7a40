// Collects the nodes that cannot run, for one error that lists them all.
import { printable, show, StatusError } from '../../sdk/index.js';
import type { Node } from './body.js';

const VARIABLE_OP = /Variable|^Var(Handle|IsInitialized)Op$|^Resource|^DestroyResourceOp$|^Assign|^(Save|Restore)/;
const CONTROL_FLOW_OP =
  /^Ref(Switch|Merge)$|^(Ref)?(Enter|Exit|NextIteration)$|^(LoopCond|_SwitchN)$|^(Stateless)?(While|Case)$|^(Empty)?Tensor(List|Array)/;

const VARIABLES = 'Variables must be frozen first, by convert_variables_to_constants_v2.';
const CONTROL_FLOW = 'Control flow other than tf.cond is not supported. Unroll loops (unroll=True in Keras).';
const OTHER = 'Fetch or feed around these, or register ops of these names from a plugin.';

export class Unsupported {
  /** By remedy, and then by op. */
  readonly #nodes = new Map<string, Map<string, Node[]>>();

  static isVariableOp(op: string): boolean {
    return VARIABLE_OP.test(op);
  }

  /** @param why Default: there is no such op. */
  add(node: Node, why?: string): void {
    const { op } = node.def;
    if (why === 'variable' || (!why && VARIABLE_OP.test(op))) why = VARIABLES;
    why ??= CONTROL_FLOW_OP.test(op) ? CONTROL_FLOW : OTHER;
    const byOp = this.#nodes.get(why) ?? new Map<string, Node[]>();
    this.#nodes.set(why, byOp);
    if (byOp.has(op)) byOp.get(op)!.push(node);
    else byOp.set(op, [node]);
  }

  throwIfAny(): void {
    if (this.#nodes.size === 0) return;
    const describe = ([op, [first, ...others]]: [string, Node[]]): string =>
      `${printable(op)} (${show(first.name)}${others.length > 0 ? ` and ${others.length} more` : ''})`;
    const lines = [...this.#nodes].map(([why, byOp]) => `- ${[...byOp].map(describe).join(', ')}: ${why}`);
    throw new StatusError('UNIMPLEMENTED', `the fetches need unsupported ops.\n${lines.join('\n')}`);
  }
}
