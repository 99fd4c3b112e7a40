// Collects the nodes that cannot run, for one error that lists them all.
import { printable, show, StatusError } from '../../sdk/index.js';

export class Unsupported {
  /** The nodes' names, by remedy and then by op. */
  readonly #nodes = new Map<string, Map<string, string[]>>();

  add(op: string, node: string, why: string): void {
    const byOp = this.#nodes.get(why) ?? new Map<string, string[]>();
    this.#nodes.set(why, byOp);
    if (byOp.has(op)) byOp.get(op)!.push(node);
    else byOp.set(op, [node]);
  }

  throwIfAny(heading: string): void {
    if (this.#nodes.size === 0) return;
    const describe = ([op, [first, ...others]]: [string, string[]]): string =>
      `${printable(op)} (${show(first)}${others.length > 0 ? ` and ${others.length} more` : ''})`;
    const lines = [...this.#nodes].map(([why, byOp]) => `- ${[...byOp].map(describe).join(', ')}: ${why}`);
    throw new StatusError('UNIMPLEMENTED', `${heading}\n${lines.join('\n')}`);
  }
}
