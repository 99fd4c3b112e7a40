// Keeps the device that `tensoryard check` tries in a child process, so that a crash or a hang is put down to a check.
import { StatusError } from '../index.js';
import { setDeadline } from '../kit/index.js';
import type { CheckDeviceOptions, CheckFailure, ConformanceReport, SkippedCheck } from '../testing/index.js';
import { startChild, tellParent } from './child.js';

interface Started {
  readonly id: string;
  readonly limitMs: number;
  readonly passed: number;
  /** Those since the last message. */
  readonly failures: readonly CheckFailure[];
  readonly skips: readonly SkippedCheck[];
}

type Message = Started | { readonly report: ConformanceReport } | { readonly refused: true };

/** For loading the settings and the module, which may have to be compiled. */
const LOADING_MS = 120_000;

/** In the child: runs the kit with `onCheck`, and tells the parent of each check and of the outcome. */
export async function reportToParent(
  run: (onCheckFor: (timeoutMs: number) => CheckDeviceOptions['onCheck']) => Promise<ConformanceReport>,
): Promise<void> {
  const told = { failures: 0, skips: 0 };
  const tell = (message: Message): void => tellParent(message);
  try {
    const report = await run((timeoutMs) => (id, { passed, failures, skips }) => {
      // The kit's own deadlines say more, and come first: two for a check, and three for closing the device after it.
      const limitMs = 5 * timeoutMs + 2000;
      tell({ id, limitMs, passed, failures: failures.slice(told.failures), skips: skips.slice(told.skips) });
      Object.assign(told, { failures: failures.length, skips: skips.length });
    });
    tell({ report });
  } catch (error) {
    if (error instanceof StatusError) tell({ refused: true });
    throw error;
  }
}

/** In the parent: the child's report, or as much as it got done. Undefined if it refused the command, and has said why. */
export async function reportOfChild(module: string, quiet: boolean): Promise<ConformanceReport | undefined> {
  const [failures, skips] = [[] as CheckFailure[], [] as SkippedCheck[]];
  const seen: { check?: Started; report?: ConformanceReport; refused?: true; stalledMs?: number } = {};
  const killAfter = (ms: number): (() => void) =>
    setDeadline(ms, () => {
      seen.stalledMs = ms;
      child.process.kill('SIGKILL');
    });
  let cancel = killAfter(LOADING_MS);
  const child = startChild<Message>(quiet, (message) => {
    if (!('id' in message)) return void Object.assign(seen, message);
    seen.check = message;
    failures.push(...message.failures);
    for (const skip of message.skips) skips.push(skip);
    cancel();
    cancel = killAfter(message.limitMs);
  });
  const ending = await child.ended.finally(() => cancel());
  const { check, report, refused, stalledMs } = seen;
  if (refused) return undefined;
  if (report && ending === 0) return report;

  const how =
    stalledMs === undefined
      ? `ended with ${typeof ending === 'number' ? `status ${ending}` : ending}`
      : `hung, and was stopped after ${stalledMs} ms,`;
  if (!check) throw new StatusError('ABORTED', `The process ${how} while it was loading ${module} and the settings.`);
  const { id, passed } = check;
  if (report)
    return { ...report, failures: [...report.failures, { id, message: `the process ${how} after the last check.` }] };
  const message = `the process ${how} during this check, so the later ones did not run. To repeat it alone, add --only ${id}`;
  const coverage = { native: {}, decomposed: {}, fallback: {} };
  // First, since the text shows only the first few failures in full.
  return {
    device: undefined,
    passed,
    skipped: skips.length,
    failures: [{ id, message }, ...failures],
    skips,
    coverage,
  };
}
