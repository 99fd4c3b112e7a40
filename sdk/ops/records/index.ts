// The built-in ops that compute or move values.
import type { OpRecord } from '../record.js';

export const STANDARD_OPS: readonly OpRecord[] = [];
