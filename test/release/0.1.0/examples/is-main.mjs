// Lets an example be both a module to import and a script to run.
import { existsSync, realpathSync } from 'node:fs';
import { isMainThread } from 'node:worker_threads';

export function isMain({ filename }) {
  const script = process.argv[1];
  return isMainThread && script !== undefined && existsSync(script) && realpathSync(script) === filename;
}
