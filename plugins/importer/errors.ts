// Says where in a graph a failure came from.
import { show, StatusError, statusOf } from '../../sdk/index.js';

/** Any failure as a StatusError, with `where` before its message and `remedy` after it. */
export function prefixed(where: string, cause: unknown, remedy = ''): StatusError {
  const { code, message } = statusOf(cause);
  const { op, device, hook } = cause instanceof StatusError ? cause : ({} as Partial<StatusError>);
  return new StatusError(code, `${where}: ${message}${remedy}`, { op, device, hook, cause });
}

export function atNode({ name }: { readonly name: string }, cause: unknown, remedy?: string): StatusError {
  return prefixed(`node ${show(name)}`, cause, remedy);
}
