// Prints, as JSON, what the installed `tensoryard` offers at run time: a list of facts for each kind of thing.
// A later version may add facts to a list, and must keep them all.
import { execFileSync } from 'node:child_process';
import { createRequire } from 'node:module';
import { dirname, join } from 'node:path';
import { API_VERSION, LIMITS, STANDARD_OPS, STATUS_CODES, VALUE_TYPES } from 'tensoryard';

const require = createRequire(import.meta.url);
const manifest = require('tensoryard/package.json');
const root = dirname(require.resolve('tensoryard/package.json'));

const membersOf = (value) => (typeof value === 'object' && !Array.isArray(value) ? Object.keys(value) : []);

async function exportsOf(subpath) {
  // This one only adds matchers to a running vitest. The examples use them all.
  if (subpath === './testing/vitest' || subpath === './package.json') return [];
  const module = await import(`tensoryard${subpath.slice(1)}`);
  return Object.entries(module).flatMap(([name, value]) => [
    `${name}: ${typeof value}`,
    ...membersOf(value).map((member) => `${name}.${member}`),
  ]);
}

function signatureOf({ inputs, attrs, gradient }) {
  return [
    `(${inputs.map(({ name }) => name).join(', ')})`,
    ...(gradient ? ['gradient'] : []),
    ...Object.entries(attrs).flatMap(([name, { kind, allowed = [], default: value }]) => [
      `${name}: ${kind}`,
      ...allowed.map((dtype) => `${name} ${dtype}`),
      ...(value === undefined ? [] : [`${name} = ${value}`]),
    ]),
  ];
}

const helpOf = (script, ...command) =>
  execFileSync(process.execPath, [join(root, script), ...command, '--help'], { encoding: 'utf8' });

/** Each flag, with whether it takes a value, and each value that a flag lists. */
function flagsIn(help) {
  const flags = [...help.matchAll(/^ {2}(?:(-\w), )?(--[\w-]+)( [<A-Z])?/gm)].flatMap(([, short, long, value]) =>
    [short, long].filter(Boolean).map((flag) => (value ? `${flag} VALUE` : flag)),
  );
  const choices = [...help.matchAll(/\(choices:([^)]*)\)/g)].flatMap(([, list]) => list.match(/"[^"]*"/g));
  return [...flags, ...choices];
}

const facts = {
  subpaths: Object.keys(manifest.exports),
  'plugin API': [API_VERSION],
  'status codes': STATUS_CODES,
  dtypes: VALUE_TYPES,
};
for (const subpath of facts.subpaths) facts[`exports of ${subpath}`] = await exportsOf(subpath);
for (const op of STANDARD_OPS) facts[`op ${op.name}`] = signatureOf(op);

const help = helpOf(manifest.bin.tensoryard);
facts.commands = help.split('Commands:')[1].match(/(?<=^ {2})(?!help)\w+/gm);
facts['flags of tensoryard'] = flagsIn(help);
for (const name of facts.commands) facts[`flags of ${name}`] = flagsIn(helpOf(manifest.bin.tensoryard, name));
facts['flags of the MNIST example'] = flagsIn(helpOf('examples/mnist/index.js'));

console.log(JSON.stringify({ facts, limits: LIMITS }));
