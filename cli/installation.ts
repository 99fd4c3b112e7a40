// This installation of the package: where it is, and a tarball of it.
import { spawnSync } from 'node:child_process';
import { cpSync, existsSync, mkdtempSync, readFileSync, rmSync, writeFileSync } from 'node:fs';
import { createRequire } from 'node:module';
import { tmpdir } from 'node:os';
import { dirname, join } from 'node:path';
import { StatusError } from '../index.js';

export interface Manifest {
  readonly version: string;
  readonly files: readonly string[];
  readonly engines: Readonly<Record<string, string>>;
  readonly devDependencies: Readonly<Record<string, string>>;
  readonly optionalDependencies: Readonly<Record<string, string>>;
}

const MANIFEST = createRequire(import.meta.url).resolve('tensoryard/package.json');
export const PACKAGE_ROOT = dirname(MANIFEST);
const PACK_TIMEOUT_MS = 120_000;

export const ownManifest = (): Manifest => JSON.parse(readFileSync(MANIFEST, 'utf8')) as Manifest;

/** The bytes of the tarball that npm makes of this installation. */
export function packSelf(): Buffer {
  const manifest = ownManifest();
  const staging = mkdtempSync(join(tmpdir(), 'tensoryard-'));
  try {
    for (const path of [...manifest.files, 'README.md', 'LICENSE']) {
      const source = join(PACKAGE_ROOT, path);
      if (existsSync(source)) cpSync(source, join(staging, path), { recursive: true });
    }
    // Packing would run `prepare`, and an installed package has no sources to build.
    writeFileSync(join(staging, 'package.json'), JSON.stringify({ ...manifest, scripts: undefined }, null, 2));
    // The shell finds npm.cmd on Windows; the command holds nothing that a user typed.
    const options = { cwd: staging, shell: true, encoding: 'utf8', timeout: PACK_TIMEOUT_MS } as const;
    const { stderr, error } = spawnSync('npm pack --loglevel error --pack-destination .', options);
    const tarball = join(staging, `tensoryard-${manifest.version}.tgz`);
    if (existsSync(tarball)) return readFileSync(tarball);
    throw new StatusError(
      'FAILED_PRECONDITION',
      `npm could not pack tensoryard (${error?.message ?? stderr.trim()}). Put npm on the PATH, or give --sdk.`,
    );
  } finally {
    rmSync(staging, { recursive: true, force: true });
  }
}
