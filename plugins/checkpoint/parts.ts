// How a parallel tensor whose replicas differ is kept in a file: part 0 under its name, and part k as `name@k`.
import { option, show } from '../../sdk/index.js';
import type { Stored } from './contents.js';
import { damaged, isCount } from './file-errors.js';
import { parseJson } from './json.js';

/** The metadata key whose value is JSON: for each such name, the number of parts. */
export const PART_COUNTS = 'tensoryard.parts';

export function partName(name: string, k: number): string {
  return k === 0 ? name : `${name}@${k}`;
}

/**
 * The entries of each saved value: one, or one per replica.
 * @param counts The metadata's value for `PART_COUNTS`.
 */
export function groupParts(entries: readonly Stored[], counts = '{}'): Map<string, Stored[]> {
  const groups = new Map(entries.map((entry) => [entry.name, [entry]]));
  for (const [name, count] of partCounts(counts)) {
    const parts: Stored[] = [];
    for (let k = 0; k < count; k++) {
      const group = groups.get(partName(name, k));
      if (group?.length !== 1) throw damaged(`${show(name)} should have ${count} parts, but part ${k} is missing`);
      const [part] = group;
      parts.push(part);
      if (part.dtype !== parts[0].dtype || part.shape.length !== parts[0].shape.length) {
        throw damaged(`the parts of ${show(name)} differ in dtype or rank`);
      }
      if (k > 0) groups.delete(part.name);
    }
    groups.set(name, parts);
  }
  return groups;
}

function partCounts(json: string): [string, number][] {
  let counts: unknown;
  try {
    counts = parseJson(PART_COUNTS, Buffer.from(json));
  } catch {
    counts = undefined;
  }
  const pairs = option.object.accepts(counts) ? Object.entries(counts as Record<string, number>) : undefined;
  if (pairs?.every(([, count]) => isCount(count) && count > 0)) return pairs;
  throw damaged(`its metadata ${PART_COUNTS} is ${show(json)}, not the number of parts for each name`);
}
