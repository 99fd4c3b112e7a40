// JSON from a file, looked over before it is parsed.
import { LIMITS, printable, show, StatusError, statusOf } from '../../sdk/index.js';
import { damaged } from './file-errors.js';
import { CHECKPOINT_LIMITS } from './limits.js';

/** @param what Names the text in errors. */
export function parseJson(what: string, bytes: Uint8Array): unknown {
  try {
    const text = new TextDecoder('utf-8', { fatal: true }).decode(bytes);
    const flaw = flawIn(text);
    if (flaw !== undefined) throw damaged(`${what} has ${flaw}`);
    return JSON.parse(text);
  } catch (error) {
    if (error instanceof StatusError) throw error;
    throw damaged(`${what} is not JSON in UTF-8 (${printable(statusOf(error).message)})`);
  }
}

/**
 * What `JSON.parse` would let through. It can fill the heap with a header's worth of `{},`, is slow on many long keys,
 * and keeps the last of two equal keys, where another reader may keep the first. `json` need not be valid.
 */
export function flawIn(json: string): string | undefined {
  const most = CHECKPOINT_LIMITS.safetensorsHeaderValues;
  const open: (Set<string> | undefined)[] = [];
  let [start, end, values] = [0, 0, 0];
  for (let i = 0; i < json.length; i++) {
    const mark = json[i];
    if (mark === '"') {
      for (start = i++; i < json.length && json[i] !== '"'; i++) if (json[i] === '\\') i++;
      end = i + 1;
    } else if (mark === ',' || mark === '{' || mark === '[') {
      if (++values > most) return `more values than the limit of ${most}`;
      if (mark !== ',') open.push(undefined);
    } else if (mark === '}' || mark === ']') open.pop();
    else if (mark === ':' && start < end && open.length > 0) {
      const key = JSON.parse(json.slice(start, end)) as string;
      if (key.length > LIMITS.nameLength) return `the key ${show(key)}, longer than ${LIMITS.nameLength} characters`;
      const keys = (open[open.length - 1] ??= new Set());
      if (keys.has(key)) return `the key ${show(key)} twice`;
      keys.add(key);
      start = end;
    }
  }
  return undefined;
}
