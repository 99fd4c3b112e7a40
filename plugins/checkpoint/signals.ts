// Waits that a signal can end.
import { onAbort } from '../../kit/index.js';
import { StatusError } from '../../sdk/index.js';

function abortError({ reason: cause }: AbortSignal): StatusError {
  const code = (cause as Error | undefined)?.name === 'TimeoutError' ? 'DEADLINE_EXCEEDED' : 'CANCELLED';
  return new StatusError(code, 'the wait was ended by its signal.', { cause });
}

export function checkNotAborted(signal: AbortSignal | undefined): void {
  if (signal?.aborted) throw abortError(signal);
}

/** An abort ends the wait, but `work` goes on. Use it only where the outcome then no longer matters. */
export function unlessAborted<T>(work: Promise<T> | T, signal: AbortSignal | undefined): Promise<T> {
  return new Promise((resolve, reject) => {
    const abort = (): void => reject(abortError(signal!));
    if (signal?.aborted) abort();
    Promise.resolve(work).finally(onAbort(signal, abort)).then(resolve, reject);
  });
}
