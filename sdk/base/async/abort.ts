// Listening to an AbortSignal. It compares each new listener with all the others, so every waiter shares one.
const listeners = new WeakMap<AbortSignal, Set<() => void>>();

function tellAll(this: AbortSignal): void {
  for (const listener of listeners.get(this)!) listener();
}

/** Calls `listener` if `signal` fires from now on. Returns the function that stops that. */
export function onAbort(signal: AbortSignal | undefined, listener: () => void): () => void {
  if (!signal) return () => undefined;
  const all = listeners.get(signal) ?? new Set();
  if (all.size === 0) {
    listeners.set(signal, all);
    signal.addEventListener('abort', tellAll);
  }
  all.add(listener);
  return () => {
    if (all.delete(listener) && all.size === 0) signal.removeEventListener('abort', tellAll);
  };
}
