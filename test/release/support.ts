// The record of release 0.1.0, which record/index.mjs wrote. Nothing in it is ever edited.
import { readFileSync } from 'node:fs';
import { join } from 'node:path';

export const recorded = (...path: string[]): string => join(import.meta.dirname, '0.1.0', ...path);

export const recordedJson = (name: string): any => JSON.parse(readFileSync(recorded(name), 'utf8'));
