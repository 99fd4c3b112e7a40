// Runs Node programs and npm in folders of their own, as a user would.
import { execFile } from 'node:child_process';
import { mkdirSync, mkdtempSync, realpathSync, rmSync, symlinkSync, writeFileSync } from 'node:fs';
import { tmpdir } from 'node:os';
import { dirname, join } from 'node:path';
import { fileURLToPath } from 'node:url';
import { expect, onTestFinished } from 'vitest';

export const ROOT = fileURLToPath(new URL('../..', import.meta.url));
export const CLI = join(ROOT, 'dist/cli.js');

export interface Ended {
  readonly status: number | string;
  readonly stdout: string;
  readonly stderr: string;
}

/** What this test run has put into the environment would steer a nested npm or vitest back to the repository. */
const env: NodeJS.ProcessEnv = {
  ...Object.fromEntries(
    Object.entries(process.env).filter(
      ([name]) => !/^(VITEST|FORCE_COLOR|npm_(package|config_(local_)?prefix))/.test(name),
    ),
  ),
  NO_COLOR: '1',
};

/** Lets this file's programs reach a registry that needs NODE_EXTRA_CA_CERTS, which vitest.config.mjs takes away. */
export function trustExtraCertificates(): void {
  env.NODE_EXTRA_CA_CERTS = env.SAVED_EXTRA_CA_CERTS;
}

export function run(cwd: string, file: string, ...args: string[]): Promise<Ended> {
  return new Promise((resolve) => {
    execFile(file, args, { cwd, env, timeout: 240_000, maxBuffer: 1 << 26 }, (error, stdout, stderr) =>
      resolve({ status: error ? (error.signal ?? error.code!) : 0, stdout, stderr }),
    );
  });
}

export const node = (cwd: string, ...args: string[]): Promise<Ended> => run(cwd, process.execPath, ...args);

/** The standard output of a program that must succeed. */
export async function outputOf(ending: Promise<Ended>): Promise<string> {
  const { status, stdout, stderr } = await ending;
  expect(status, stdout + stderr).toBe(0);
  return stdout;
}

export const makeTempFolder = (): string => realpathSync(mkdtempSync(join(tmpdir(), 'tensoryard-test-')));

export function writeFiles(folder: string, files: Readonly<Record<string, string>>): void {
  for (const [path, text] of Object.entries(files)) {
    mkdirSync(dirname(join(folder, path)), { recursive: true });
    writeFileSync(join(folder, path), text);
  }
}

/** A folder with these files, in which `tensoryard` and `links` can be imported. It goes when the test ends. */
export function project(files: Readonly<Record<string, string>> = {}, links: readonly string[] = []): string {
  const folder = makeTempFolder();
  onTestFinished(() => rmSync(folder, { recursive: true, force: true }));
  mkdirSync(join(folder, 'node_modules'));
  symlinkSync(ROOT, join(folder, 'node_modules/tensoryard'), 'junction');
  for (const name of links)
    symlinkSync(join(ROOT, 'node_modules', name), join(folder, 'node_modules', name), 'junction');
  writeFiles(folder, files);
  return folder;
}
