// Writes a failing case as code to paste.
import {
  arrayNameOf,
  printable,
  sizeOf,
  type Attrs,
  type AttrValue,
  type HostTensor,
  type Scalar,
} from '../../sdk/index.js';
import { HOST_CPU, type Case, type CaseInput } from './cases.js';
import type { GraphCase, GraphSource } from './graph-cases.js';

const MAX_PRINTED = 64;
const PRINT_RESULTS = ['for (const result of results) console.log(await result.data());', 'await ctx.sync();'];

export function literalOf(value: Scalar): string {
  if (typeof value === 'string') return printable(JSON.stringify(value));
  return typeof value === 'bigint' ? `${value}n` : Object.is(value, -0) ? '-0' : String(value);
}

const listOf = (values: ArrayLike<Scalar>): string => `[${Array.from(values, literalOf).join(', ')}]`;

/** The shortest decimal that rounds to the same float32. */
function shortest(value: Scalar): Scalar {
  if (typeof value !== 'number' || value === 0) return value;
  for (let digits = 1; digits < 9; digits++) {
    const rounded = Number(value.toPrecision(digits));
    if (Math.fround(rounded) === value) return rounded;
  }
  return value;
}

function tensorCode({ dtype, shape, pattern }: CaseInput, device: string): string {
  const size = sizeOf(shape);
  const values = pattern.slice(0, size).map(dtype === 'float32' ? shortest : (value) => value);
  const repeated = `Array.from({ length: ${size} }, (_, i) => ${listOf(values)}[i % ${values.length}])`;
  const options = `{ dtype: '${dtype}', shape: ${listOf(shape)}, device: '${device}' }`;
  return `ctx.tensor(${size > values.length ? repeated : listOf(values)}, ${options})`;
}

/** `__proto__` needs brackets, or the literal would set its prototype. */
function keyCode(name: string): string {
  if (name === '__proto__') return "['__proto__']";
  return /^[A-Za-z_]\w*$/.test(name) ? name : literalOf(name);
}

function attrCode(value: AttrValue): string {
  if (typeof value !== 'object') return literalOf(value);
  if (!('data' in value)) return listOf(value);
  const data = value.dtype === 'string' ? listOf(value.data) : `new ${arrayNameOf(value.dtype)}(${listOf(value.data)})`;
  return `{ dtype: '${value.dtype}', shape: ${listOf(value.shape)}, data: ${data} }`;
}

function attrsArgument(attrs: Attrs = {}): string {
  const given = Object.entries(attrs).flatMap(([name, value]) =>
    value === undefined ? [] : [`${keyCode(name)}: ${attrCode(value)}`],
  );
  return given.length > 0 ? `, { ${given.join(', ')} }` : '';
}

function expectation(expected: readonly HostTensor[] | string): string[] {
  if (typeof expected === 'string') return [`// Expected: ${expected}`];
  return expected.map(({ dtype, data }, i) => {
    const values = Array.from<Scalar>(data.slice(0, MAX_PRINTED));
    const shown = listOf(dtype === 'float32' ? values.map(shortest) : values);
    return `// Expected result ${i}: ${shown}${data.length > MAX_PRINTED ? ' ...' : ''}`;
  });
}

export interface Reproduction {
  readonly device: string;
  /** Where each input is made. */
  readonly homes: readonly string[];
  /** For a gradient: the inputs that are its sources, and the upstream gradient of each float output. */
  readonly gradient?: { readonly sources: readonly number[]; readonly upstream: ReadonlyMap<number, CaseInput> };
  /** The results, or the status code of the failure. */
  readonly expected: readonly HostTensor[] | string;
}

/** Statements that need only `ctx`, a context in which the device is registered. */
export function codeFor({ op, inputs, attrs }: Case, { device, homes, gradient, expected }: Reproduction): string {
  const call = `ctx.device('${device}', () => ctx.execute('${op}', inputs${attrsArgument(attrs)}))`;
  const lines = ['const inputs = [', ...inputs.map((input, i) => `  ${tensorCode(input, homes[i])},`), '];'];
  if (gradient) {
    const pick = (list: string, indices: Iterable<number>) => [...indices].map((i) => `${list}[${i}]`).join(', ');
    lines.push(
      `const [tape, sources] = [ctx.tape(), [${pick('inputs', gradient.sources)}]];`,
      'tape.watch(sources);',
      `const outputs = tape.record(() => ${call});`,
      `const upstream = [${[...gradient.upstream.values()].map((dy) => tensorCode(dy, device)).join(', ')}];`,
      `const targets = [${pick('outputs', gradient.upstream.keys())}];`,
      "const results = tape.gradient(targets, sources, { upstream, unconnected: 'zero' });",
    );
  } else {
    lines.push(`const results = ${call};`);
  }
  return [...lines, ...PRINT_RESULTS, ...expectation(expected)].join('\n');
}

/** Statements that trace a graph and run it once. A fault that needs an earlier run, or donation, does not show in them. */
export function codeForGraph(
  { steps, outputs }: GraphCase,
  sources: readonly GraphSource[],
  device: string,
  expected: readonly HostTensor[],
): string {
  const namesOf = (named: readonly { name: string }[]): string => named.map(({ name }) => name).join(', ');
  const valueCode = (source: GraphSource): string =>
    source.role === 'literal' ? literalOf(source.pattern[0]) : tensorCode(source, source.host ? HOST_CPU : device);
  const args = namesOf(sources.filter(({ role }) => role === 'argument'));
  return [
    ...sources.map((source) => `const ${source.name} = ${valueCode(source)};`),
    `const f = ctx.fn((${args}) => {`,
    ...steps.map(
      ({ op, attrs, operands, results }) =>
        `  const [${results.join(', ')}] = ctx.execute('${op}', [${operands.join(', ')}]${attrsArgument(attrs)});`,
    ),
    `  return [${namesOf(outputs)}];`,
    '});',
    `const results = ctx.device('${device}', () => f(${args}));`,
    ...PRINT_RESULTS,
    ...expectation(expected),
  ].join('\n');
}
