// Values that the tests of limits share.

/** `leaf` inside `depth` arrays. */
export function nested(depth: number, leaf: unknown): any {
  for (let level = 0; level < depth; level++) leaf = [leaf];
  return leaf;
}
