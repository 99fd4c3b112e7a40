// Runs a program in a process of its own, since TF.js keeps its state in a global.
import { expect } from 'vitest';
import { node, ROOT } from '../support/processes.js';

/** The lines that it prints. It must end by itself, and print no warning. */
export async function runNode(...args: string[]): Promise<string[]> {
  const { status, stdout, stderr } = await node(ROOT, ...args);
  expect({ status, stderr }).toEqual({ status: 0, stderr: '' });
  return stdout.trim().split('\n');
}

export const runModule = (code: string) => runNode('--input-type=module', '--eval', code);
