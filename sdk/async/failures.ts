// Failures that poisoned a tensor and that nobody has seen yet.
import { StatusError } from '../status.js';

const MAX_KEPT = 1000;
const MAX_LISTED = 8;

export class Failures {
  readonly #known = new WeakSet<object>();
  readonly #unobserved = new Set<StatusError>();

  /** Whether `error` has passed through here, so that it already names its op and device. */
  knows(error: unknown): error is StatusError {
    return error instanceof StatusError && this.#known.has(error);
  }

  /** Keeps `error` for the next `sync`, unless it is only spreading from an earlier failure. */
  report(error: StatusError): void {
    if (this.#known.has(error)) return;
    this.#known.add(error);
    if (this.#unobserved.size < MAX_KEPT) this.#unobserved.add(error);
  }

  /** The program has been given `error`. */
  observe(error: unknown): void {
    if (!(error instanceof StatusError)) return;
    this.#known.add(error);
    this.#unobserved.delete(error);
  }

  /** Throws the unobserved failures that `select` picks, as one error that leads with the first. */
  throwUnobserved(select: (error: StatusError) => boolean): void {
    const errors = [...this.#unobserved].filter(select);
    for (const error of errors) this.observe(error);
    if (errors.length === 0) return;
    const [first, ...others] = errors;
    if (others.length === 0) throw first;
    const lines = others.slice(0, MAX_LISTED).map((error) => `  ${error.code}: ${error.message}`);
    if (others.length > MAX_LISTED) lines.push("  ... (this error's cause holds them all)");
    const { op, device, hook } = first;
    const message = `${first.message}\n${others.length} more failed:\n${lines.join('\n')}`;
    throw new StatusError(first.code, message, { op, device, hook, cause: new AggregateError(errors) });
  }
}
