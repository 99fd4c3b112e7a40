// `tensoryard new`: writes a plugin project from the template.
import { existsSync, mkdirSync, readdirSync, readFileSync, statSync, writeFileSync } from 'node:fs';
import { builtinModules } from 'node:module';
import { basename, dirname, join, resolve } from 'node:path';
import { API_VERSION, invalid, printable, show, StatusError } from '../index.js';
import { ownManifest, PACKAGE_ROOT, packSelf } from './installation.js';

/** What the README says of each kind of project. Its files are those of the template's `common` folder, and of its own. */
export const KINDS = {
  kernels:
    'To add a kernel, put it in `kernels` in `src/device.ts`; its `attrs` are typed by its op, and the kit tests it from then on.',
  compiler:
    'The device has no kernels: `compile` in `src/device.ts` gets every op, alone or in a traced graph. It runs each node ' +
    'by its reference kernel, which is where a call of your compiler goes.',
  wrapper: 'The device stores nothing. `execute` in `src/device.ts` sees each op on its way to the device below.',
  native:
    '`driver/driver.c` stands for your hardware: it has a queue on a thread of its own and an allocator, and stores ' +
    'bfloat16. `src/driver.ts` binds it with koffi. The commands above build it first, with `cc` or the compiler that `CC` names.',
};

export interface NewFlags {
  readonly kind: keyof typeof KINDS;
  readonly name?: string;
  readonly type?: string;
  readonly sdk?: string;
}

const TEMPLATE = join(PACKAGE_ROOT, 'cli', 'template');
const TOOLS = ['@types/node', 'tsx', 'typescript', 'vitest'];
// These two rules also make the values safe to put into source code as they are.
const PACKAGE_NAME = /^(@[a-z0-9][a-z0-9._-]*\/)?[a-z0-9][a-z0-9._-]*$/;
const DEVICE_TYPE = /^[A-Za-z][A-Za-z0-9_]{0,63}$/;
/** `CPU` is taken by CPU:0. The other words are segments of a full device name. */
const RESERVED_TYPE = /^(cpu|job|replica|task|device)$/i;

const isPackageName = (name: string): boolean =>
  PACKAGE_NAME.test(name) && name.length <= 214 && ![...builtinModules, ...TOOLS, 'koffi', 'tensoryard'].includes(name);
const isDeviceType = (type: string): boolean => DEVICE_TYPE.test(type) && !RESERVED_TYPE.test(type);

function nameFor(folder: string, given: string | undefined): string {
  if (given !== undefined) {
    if (isPackageName(given)) return given;
    throw invalid(`--name is ${show(given)}. Give an unused npm name in lower case, such as acme-device.`);
  }
  const words =
    basename(folder)
      .normalize('NFKD')
      .replace(/\p{M}/gu, '')
      .toLowerCase()
      .match(/[a-z0-9]+/g) ?? [];
  return [words.join('-'), `${words.join('-')}-plugin`].find(isPackageName) ?? 'my-device';
}

function typeFor(name: string, given: string | undefined): string {
  if (given !== undefined) {
    if (isDeviceType(given)) return given;
    throw invalid(
      `--type is ${show(given)}. Give a letter followed by letters, digits or _, such as ACME; CPU is taken.`,
    );
  }
  const words = basename(name).toUpperCase().split(/[._-]/);
  return words.find((word) => isDeviceType(word) && !['TENSORYARD', 'MY', 'PLUGIN'].includes(word)) ?? 'ACME';
}

function manifestFor(name: string, sdk: string, isNative: boolean): object {
  const { version, engines, devDependencies, optionalDependencies } = ownManifest();
  const buildDriver = 'node driver/build.mjs';
  return {
    name,
    version: '0.1.0',
    type: 'module',
    engines,
    files: isNative ? ['dist', 'driver/driver.c', 'driver/build.mjs'] : ['dist'],
    exports: { '.': './dist/index.js', './device': './dist/device.js' },
    scripts: {
      build: 'tsc -p tsconfig.build.json',
      check: 'tensoryard check src/device.ts',
      prepack: 'npm run build',
      test: 'vitest run',
      typecheck: 'tsc',
      ...(isNative && { install: buildDriver, prebuild: buildDriver, precheck: buildDriver, pretest: buildDriver }),
    },
    ...(isNative && { dependencies: { koffi: optionalDependencies.koffi } }),
    peerDependencies: { tensoryard: `^${version}` },
    devDependencies: { tensoryard: sdk, ...Object.fromEntries(TOOLS.map((tool) => [tool, devDependencies[tool]])) },
  };
}

function checkEmpty(folder: string): void {
  if (!existsSync(folder)) return;
  if (statSync(folder).isDirectory() && readdirSync(folder).every((entry) => entry === '.git')) return;
  throw new StatusError('ALREADY_EXISTS', `${folder} exists and is not an empty folder. Name a new or empty one.`);
}

function filesFor(folder: string, flags: NewFlags): Map<string, string | Buffer> {
  const name = nameFor(folder, flags.name);
  const type = typeFor(name, flags.type);
  const values: Record<string, string> = {
    NAME: name,
    TYPE: type,
    API_VERSION: `${API_VERSION}`,
    ABOUT: KINDS[flags.kind],
  };
  const files = new Map<string, string | Buffer>();
  for (const source of [join(TEMPLATE, 'common'), join(TEMPLATE, flags.kind)]) {
    for (const path of readdirSync(source, { recursive: true, encoding: 'utf8' })) {
      if (statSync(join(source, path)).isDirectory()) continue;
      const text = readFileSync(join(source, path), 'utf8').replace(
        /__(NAME|TYPE|API_VERSION|ABOUT)__/g,
        (_, key: string) => values[key],
      );
      // npm leaves a .gitignore out of packages, so the template's has no dot.
      files.set(path === 'gitignore' ? '.gitignore' : path, text);
    }
  }
  const tarball = `vendor/tensoryard-${ownManifest().version}.tgz`;
  if (flags.sdk === undefined) files.set(tarball, packSelf());
  // npm would look for a relative path from the new folder, not from here.
  const sdk =
    flags.sdk && /^[./\\]|\.tgz$/.test(flags.sdk) && existsSync(flags.sdk) ? `file:${resolve(flags.sdk)}` : flags.sdk;
  return files.set(
    'package.json',
    `${JSON.stringify(manifestFor(name, sdk ?? `file:${tarball}`, flags.kind === 'native'), null, 2)}\n`,
  );
}

function quoted(path: string): string {
  const safe = path.startsWith('-') ? `./${path}` : path;
  return /^[\w./@-]+$/.test(safe) ? safe : `'${safe.replaceAll("'", "'\\''")}'`;
}

export function scaffold(dir: string, flags: NewFlags): void {
  if (dir === '') throw invalid('The folder is empty text. Name one, such as acme-device.');
  if (printable(dir) !== dir)
    throw invalid(`The folder ${show(dir)} has a control character. Name another, such as acme-device.`);
  const folder = resolve(dir);
  try {
    checkEmpty(folder);
    for (const [path, content] of filesFor(folder, flags)) {
      mkdirSync(dirname(join(folder, path)), { recursive: true });
      writeFileSync(join(folder, path), content, { flag: 'wx' });
    }
  } catch (cause) {
    if (!(cause instanceof Error && 'syscall' in cause)) throw cause;
    throw new StatusError('FAILED_PRECONDITION', `${folder} cannot be written: ${cause.message}`, { cause });
  }
  console.log(
    `Wrote ${printable(folder)}. The device is in src/device.ts. Next:\n\n  cd ${quoted(dir)}\n  npm install\n  npm test`,
  );
}
