// The conformance kit: runs a device's storage, ops and behaviour through their checks.
import { createContext, type ContextOptions } from '../../index.js';
import {
  ALL_TYPES,
  checkOptions,
  checkValue,
  invalid,
  isFloat,
  option,
  show,
  STANDARD_OPS,
  type Context,
  type Device,
  type Eventually,
  type OpRecord,
  type PhysicalDevice,
  type Plugin,
  type Precision,
} from '../../sdk/index.js';
import { behaviourChecks, type KnownCases } from './behaviour.js';
import { compositionChecks } from './composition.js';
import { OpChecks } from './ops.js';
import { Reference } from './reference.js';
import type { ConformanceReport, Coverage } from './report.js';
import type { Harness } from './harness.js';
import { Runner, type Check } from './runner.js';
import { Selection, SELECTION_OPTIONS, type SelectionOptions } from './selection.js';
import { storageChecks } from './storage.js';

export interface CheckDeviceOptions extends SelectionOptions {
  /** For each context that the kit makes: its `plugins`, more `cpus`, and so on. */
  readonly context?: Omit<ContextOptions, 'fallback' | 'defaultDevice' | 'copyPolicy' | 'timeoutMs'>;
  /** Called on each new context before the device is registered, to add what the device is built on. */
  readonly setup?: (ctx: Context) => unknown;
  /** Names of further ops to try. The standard ones, the device's and the plugins' are always tried. */
  readonly ops?: readonly string[];
  /** What the device really keeps of a float dtype, for a wrapper or a group. Default: its own `precision`. */
  readonly precision?: Precision;
  /** How long one call on the device may take. Default: ten seconds. */
  readonly timeoutMs?: number;
  /** Ends the run, between two checks, with CANCELLED. */
  readonly signal?: AbortSignal;
}

const OPTIONS = {
  ...SELECTION_OPTIONS,
  context: option.object,
  setup: option.function,
  ops: option.listOf(option.string),
  timeoutMs: option.integer(1, 2 ** 29),
  signal: option.signal,
  precision: option.object,
};
const FLOATS = ALL_TYPES.filter(isFloat);
const PRECISION = Object.fromEntries(FLOATS.map((dtype) => [dtype, option.oneOf(...FLOATS)]));
const FACTORY = option.rule('a function that makes a new device each time, such as () => myDevice()', (value) =>
  option.function.accepts(value),
);
/** Enough to keep a queue busy, and few enough for a slow device. */
const BEHAVIOUR_CALLS = 8;

/**
 * Checks a device against the reference kernels and the device contract. Whatever the device does wrong, hanging
 * included, is in the report; only a mistake in the arguments rejects.
 */
export async function checkDevice(
  factory: () => Eventually<Device>,
  options: CheckDeviceOptions = {},
): Promise<ConformanceReport> {
  checkValue('checkDevice', 'the factory', factory, FACTORY);
  checkOptions('checkDevice', options, OPTIONS);
  checkOptions('checkDevice, precision', options.precision, PRECISION);
  const { setup, precision, timeoutMs = 10_000, signal } = options;
  // The checks place and copy tensors themselves, whatever a program's own settings are.
  const context = { ...options.context, fallback: true, defaultDevice: undefined, copyPolicy: 'silent' } as const;
  await (await createContext({ ...context, timeoutMs })).close();
  const pluginOps = new Set<string>();
  const plugins = context.plugins?.map((plugin) => collectingOpNames(plugin, pluginOps));

  const runner = new Runner(
    { factory, context: { ...context, plugins }, setup, timeoutMs, precision },
    new Selection(options),
    signal,
  );
  let device: string | undefined;
  let coverage: Coverage = { native: {}, decomposed: {}, fallback: {} };
  try {
    const harness = await runner.harness();
    device = harness?.name;
    if (harness) coverage = await runChecks(runner, harness, recordsFor(harness, pluginOps, options.ops));
  } finally {
    await runner.close();
  }
  const { passed, failures, skips } = runner;
  if (options.only && passed + failures.length + skips.length === 0) {
    throw invalid(
      `checkDevice: only is ${show(options.only)}, which matches no check of ${device}. ` +
        "Give parts of ids such as 'op/MatMul/float32', 'storage' or 'behaviour/leaks'; ops that fall back have none.",
    );
  }
  return { device, passed, skipped: skips.length, failures, skips, coverage };
}

/** The same plugin, which also adds to `names` each op that it defines or has a kernel for. */
function collectingOpNames(plugin: Plugin, names: Set<string>): Plugin {
  const setup: Plugin['setup'] = (host) =>
    plugin.setup({
      ...host,
      registerOp: (op) => ('name' in op && names.add(op.name), host.registerOp(op)),
      registerKernel: (kernel) => (names.add(kernel.op), host.registerKernel(kernel)),
    });
  return { name: plugin.name, apiVersion: plugin.apiVersion, setup };
}

function recordsFor(
  { audit: { device }, deviceHost }: Harness,
  pluginOps: Set<string>,
  asked: readonly string[] = [],
): OpRecord[] {
  const unknown = asked.find((name) => !deviceHost.record(name));
  if (unknown) throw invalid(`checkDevice: there is no op ${show(unknown)}. Add its plugin to context.plugins.`);
  const own = [...STANDARD_OPS, ...(device.ops ?? [])].map(({ name }) => name);
  const names = new Set([...own, ...Object.keys((device as PhysicalDevice).kernels ?? {}), ...pluginOps, ...asked]);
  return [...names]
    .flatMap((name) => deviceHost.record(name) ?? [])
    .filter(({ role }) => role !== 'group' && role !== 'variable');
}

async function runChecks(runner: Runner, harness: Harness, records: readonly OpRecord[]): Promise<Coverage> {
  for (const check of storageChecks(harness)) await runner.run(check);
  const reference = await Reference.open(records);
  const needsCases = laterChecks({ calls: [], kernels: [], failing: undefined }).some(({ id }) =>
    runner.selection.includes(id),
  );
  const ops = new OpChecks(runner, reference, harness, needsCases);
  try {
    for (const record of records) await ops.check(record);
  } finally {
    await reference.ctx.close();
  }
  for (const check of laterChecks(knownCasesOf(ops))) await runner.run(check);
  return ops.coverage;
}

const laterChecks = (known: KnownCases): Check[] => [...behaviourChecks(known), ...compositionChecks(known)];

function knownCasesOf({ passedCases, failing }: OpChecks): KnownCases {
  const native = passedCases.filter((each) => each.native);
  const kernels = [...new Map(native.toReversed().map((each) => [each.call.op, each])).values()].reverse();
  const stride = Math.ceil(kernels.length / BEHAVIOUR_CALLS);
  return { kernels, calls: kernels.filter((_, i) => i % stride === 0), failing };
}
