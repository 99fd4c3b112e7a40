// Failures that poisoned a tensor and that nobody has seen yet.
import { StatusError } from '../status.js';

/** For each device, so that one with many failures cannot crowd out another's. */
const MAX_KEPT = 1000;
const MAX_LISTED = 8;

/** One device's unobserved failures. Those past `MAX_KEPT` are only counted. */
interface Tally {
  readonly device: string | undefined;
  kept: number;
  unkept: number;
  lastUnkept: StatusError | undefined;
}

export class Failures {
  /** Each error that has passed through here, and its tally until it is observed. */
  readonly #known = new WeakMap<StatusError, Tally | undefined>();
  readonly #kept = new Set<StatusError>();
  readonly #tallies = new Map<string | undefined, Tally>();

  /** Whether `error` has passed through here, so that it already names its op and device. */
  knows(error: unknown): error is StatusError {
    return error instanceof StatusError && this.#known.has(error);
  }

  /** Keeps `error` for the next `sync`, unless it is only spreading from an earlier failure. */
  report(error: StatusError): void {
    if (this.#known.has(error)) return;
    const { device } = error;
    const tally = this.#tallies.get(device) ?? { device, kept: 0, unkept: 0, lastUnkept: undefined };
    this.#tallies.set(device, tally);
    this.#known.set(error, tally);
    if (tally.kept < MAX_KEPT) {
      tally.kept++;
      this.#kept.add(error);
    } else {
      tally.unkept++;
      tally.lastUnkept = error;
    }
  }

  /** The program has been given `error`. */
  observe(error: unknown): void {
    if (!(error instanceof StatusError)) return;
    const tally = this.#known.get(error);
    this.#known.set(error, undefined);
    if (tally) tally[this.#kept.delete(error) ? 'kept' : 'unkept']--;
  }

  /** Throws the unobserved failures of the devices that `select` picks, as one error that leads with the first. */
  throwUnobserved(select: (device: string | undefined) => boolean): void {
    const tallies = new Set([...this.#tallies.values()].filter(({ device }) => select(device)));
    if (tallies.size === 0) return;
    const errors = [...this.#kept].filter((error) => tallies.has(this.#known.get(error)!));
    for (const tally of tallies) {
      this.#tallies.delete(tally.device);
      if (tally.unkept > 0) errors.push(standInFor(tally));
    }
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

function standInFor({ unkept, lastUnkept }: Tally): StatusError {
  const { code, message, op, device, hook } = lastUnkept!;
  const text = `${unkept} unread failures came after the ${MAX_KEPT} that a device keeps, such as: ${message}`;
  return new StatusError(code, text, { op, device, hook });
}
