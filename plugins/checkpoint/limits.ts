// The limits on files' headers, which docs/limits.md explains.

/** Each is the greatest value that is allowed. */
export const CHECKPOINT_LIMITS = Object.freeze({
  /** Only structured dtypes, which cannot be loaded, need more than a few hundred. */
  npyHeaderBytes: 2 ** 20,
  /** Files in a .npz archive. */
  npzMembers: 2 ** 18,
  /** The reference implementation's limit. */
  safetensorsHeaderBytes: 100_000_000,
  /** Members and items of all its objects and arrays. A matrix takes eight. */
  safetensorsHeaderValues: 2 ** 21,
});
