// The kernels that plugins have registered in one context.
import { StatusError } from '../base/status.js';
import type { KernelCode, KernelTarget } from '../contract/kernels.js';
import type { ResolvedModule } from '../contract/modules.js';

export interface RegisteredKernel extends KernelTarget {
  readonly plugin: string;
  readonly priority: number;
  readonly code: KernelCode<unknown>;
  readonly source: ResolvedModule | undefined;
}

export class KernelTable {
  /** By op, highest priority first. */
  readonly #byOp = new Map<string, readonly RegisteredKernel[]>();

  of(op: string): readonly RegisteredKernel[] | undefined {
    return this.#byOp.size === 0 ? undefined : this.#byOp.get(op);
  }

  add(kernel: RegisteredKernel): void {
    const others = this.of(kernel.op) ?? [];
    const rival = others.find((other) => isTie(kernel, other));
    if (rival) {
      const message = `${kernel.op} already has a kernel ${describeKernel(rival)}. Give this one another priority, label or dtypes.`;
      throw new StatusError('ALREADY_EXISTS', message, { op: kernel.op });
    }
    this.#byOp.set(
      kernel.op,
      [...others, kernel].sort((a, b) => b.priority - a.priority),
    );
  }

  remove(kernel: RegisteredKernel): void {
    this.#byOp.set(
      kernel.op,
      (this.of(kernel.op) ?? []).filter((other) => other !== kernel),
    );
  }
}

function isTie(a: RegisteredKernel, b: RegisteredKernel): boolean {
  const overlap = !a.dtypes || !b.dtypes || a.dtypes.some((dtype) => b.dtypes!.includes(dtype));
  return overlap && a.deviceType === b.deviceType && a.priority === b.priority && a.label === b.label;
}

export function describeKernel({ deviceType, dtypes, priority, label, plugin }: RegisteredKernel): string {
  const labelled = label === undefined ? '' : `, label '${label}'`;
  return `for ${deviceType} (${dtypes?.join(', ') ?? 'all dtypes'}; priority ${priority}${labelled}) from plugin ${plugin}`;
}
