// Runs checks one at a time under a deadline, and replaces the device whenever one has left it unusable.
import { StatusError, statusOf } from '../../sdk/index.js';
import { CheckError, NotApplicable } from './compare.js';
import { within } from './deadline.js';
import type { CheckFailure, Progress, SkippedCheck } from './report.js';
import { Harness, type HarnessOptions } from './harness.js';
import type { Selection } from './selection.js';

/** Each hang costs a whole deadline, so the run ends early for a device that always hangs. */
const MAX_BREAKDOWNS = 3;

export interface Check {
  readonly id: string;
  /** After one check of a group has hung or lost the device, the others are skipped. */
  readonly group?: string;
  /** It registers devices or closes the context, so no later check can use that context. */
  readonly spoilsHarness?: boolean;
  run(harness: Harness): Promise<void>;
  code?(): string | undefined;
}

export class Runner {
  passed = 0;
  readonly skips: SkippedCheck[] = [];
  readonly failures: CheckFailure[] = [];
  readonly #brokenGroups = new Set<string>();
  #breakdowns = 0;
  #stopped: string | undefined;
  #harness: Harness | undefined;

  constructor(
    readonly options: HarnessOptions,
    readonly selection: Selection,
    readonly signal: AbortSignal | undefined,
    readonly onCheck: ((id: string, soFar: Progress) => void) | undefined,
  ) {}

  /** Tells the caller's `onCheck` what the device is about to be asked for. */
  announce(id: string): void {
    const { passed, failures, skips } = this;
    this.onCheck?.(id, { passed, failures, skips });
  }

  /** Undefined once the run has been given up. */
  async harness(): Promise<Harness | undefined> {
    if (this.signal?.aborted) {
      throw new StatusError('CANCELLED', 'checkDevice was ended by its signal.', { cause: this.signal.reason });
    }
    if (this.#stopped) return undefined;
    if (!this.#harness) this.announce('behaviour/open');
    try {
      return (this.#harness ??= await Harness.open(this.options));
    } catch (error) {
      this.failures.push({ id: 'behaviour/open', message: messageOf(error) });
      this.#stopped = 'the device could not be opened';
      return undefined;
    }
  }

  /** Whether the check is to run. If not, and it was asked for, it is counted as skipped. */
  shouldRun(id: string, group = id): boolean {
    if (!this.selection.includes(id)) return false;
    const broken = this.#brokenGroups.has(group) ? `an earlier check of ${group} hung or lost the device` : undefined;
    const reason = this.selection.reasonToSkip(id) ?? this.#stopped ?? broken;
    if (reason !== undefined) this.skips.push({ id, reason });
    return reason === undefined;
  }

  /** Whether it ran and passed. */
  async run(check: Check, mayRepeat = true): Promise<boolean> {
    const { id, group = id } = check;
    if (!this.shouldRun(id, group)) return false;
    const harness = await this.harness();
    if (!harness) return this.shouldRun(id, group);
    this.announce(id);
    try {
      // The context's own deadline comes first, since its error names the hook.
      await within(2 * this.options.timeoutMs, 'The check', check.run(harness));
      this.passed++;
      return true;
    } catch (error) {
      if (harness.watchdog.firedLate && mayRepeat) {
        await this.close();
        return await this.run(check, false);
      }
      if (error instanceof NotApplicable) this.skips.push({ id, reason: error.message });
      else await this.fail(id, group, error, check.code?.());
      return false;
    } finally {
      if (check.spoilsHarness) await this.close();
    }
  }

  async fail(id: string, group: string, error: unknown, code?: string): Promise<void> {
    this.failures.push({ id, message: messageOf(error), ...(code !== undefined && { code }) });
    await this.recover(group, error);
  }

  hasBroken(group: string): boolean {
    return this.#brokenGroups.has(group);
  }

  /** Gives up the device if `error` may have left it unusable. */
  async recover(group: string, error: unknown): Promise<void> {
    if (this.#harness?.healthy && statusOf(error).code !== 'DEADLINE_EXCEEDED') return;
    this.#brokenGroups.add(group);
    if (++this.#breakdowns >= MAX_BREAKDOWNS) this.#stopped = `the device hung or was lost ${MAX_BREAKDOWNS} times`;
    await this.close();
  }

  async close(): Promise<void> {
    const harness = this.#harness;
    this.#harness = undefined;
    await harness?.abandon();
  }
}

function messageOf(error: unknown): string {
  const { code, message } = statusOf(error);
  return error instanceof CheckError ? message : `${code}: ${message}`;
}
