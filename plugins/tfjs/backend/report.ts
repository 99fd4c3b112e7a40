// Counts where TF.js's kernels ran.

export interface KernelCalls {
  readonly kernel: string;
  readonly calls: number;
}

export interface ForwardedKernel extends KernelCalls {
  /** Why, for the first few reasons that differ. */
  readonly reasons: readonly string[];
}

/** Each list has the most called kernel first. It prints as a table. */
export interface TfjsReport {
  /** Kernels that ran as the context's ops, or needed none. */
  readonly mapped: readonly KernelCalls[];
  /** Kernels that ran on TF.js's CPU backend. */
  readonly forwarded: readonly ForwardedKernel[];
  toString(): string;
}

const MAX_REASONS = 4;

export class Tally {
  readonly #mapped = new Map<string, number>();
  readonly #forwarded = new Map<string, { calls: number; reasons: Set<string> }>();

  mapped(kernel: string): void {
    this.#mapped.set(kernel, (this.#mapped.get(kernel) ?? 0) + 1);
  }

  forwarded(kernel: string, reason: string): void {
    const count = this.#forwarded.get(kernel) ?? { calls: 0, reasons: new Set() };
    this.#forwarded.set(kernel, count);
    count.calls++;
    if (count.reasons.size < MAX_REASONS) count.reasons.add(reason);
  }

  clear(): void {
    this.#mapped.clear();
    this.#forwarded.clear();
  }

  report(): TfjsReport {
    const byCalls = (a: KernelCalls, b: KernelCalls): number => b.calls - a.calls || (a.kernel < b.kernel ? -1 : 1);
    const mapped = Array.from(this.#mapped, ([kernel, calls]) => ({ kernel, calls })).sort(byCalls);
    const forwarded = Array.from(this.#forwarded, ([kernel, { calls, reasons }]) => ({
      kernel,
      calls,
      reasons: [...reasons],
    })).sort(byCalls);
    return Object.defineProperty({ mapped, forwarded }, 'toString', { value: () => format(mapped, forwarded) });
  }
}

function format(mapped: readonly KernelCalls[], forwarded: readonly ForwardedKernel[]): string {
  const total = (list: readonly KernelCalls[]): number => list.reduce((sum, { calls }) => sum + calls, 0);
  const lines = forwarded.map(({ kernel, calls, reasons }) => `  ${kernel} x${calls}: ${reasons.join('; ')}`);
  return [`Kernel calls: ${total(mapped)} mapped, ${total(forwarded)} forwarded to TF.js's CPU backend`, ...lines].join(
    '\n',
  );
}
