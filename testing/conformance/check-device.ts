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
  type DType,
  type Eventually,
  type OpRecord,
  type PhysicalDevice,
  type Plugin,
  type Precision,
} from '../../sdk/index.js';
import { behaviourChecks, type KnownCases } from './behaviour.js';
import type { Case } from './cases.js';
import { compositionChecks } from './composition.js';
import { casesForGraphs, graphChecks } from './graphs.js';
import { memberBehaviours } from './members.js';
import { OpChecks } from './ops.js';
import { peerChecks } from './peers.js';
import { Reference } from './reference.js';
import type { ConformanceReport, Progress } from './report.js';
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
  /** Called before the device does anything for a check, perhaps more than once, so that a crash can be put down to it. */
  readonly onCheck?: (id: string, soFar: Progress) => void;
}

const OPTIONS = {
  ...SELECTION_OPTIONS,
  context: option.object,
  setup: option.function,
  ops: option.listOf(option.string),
  timeoutMs: option.integer(1, 2 ** 29),
  signal: option.signal,
  precision: option.object,
  onCheck: option.function,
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
    options.onCheck,
  );
  let device: string | undefined;
  let covered: Covered = { coverage: { native: {}, decomposed: {}, fallback: {} } };
  try {
    const harness = await runner.harness();
    device = harness?.name;
    if (harness) covered = await runChecks(runner, harness, recordsFor(harness, pluginOps, options.ops));
    runner.announce('behaviour/shutdown');
  } finally {
    await runner.close();
  }
  const { passed, failures, skips } = runner;
  if (options.only && passed + failures.length + skips.length === 0) {
    throw invalid(
      `checkDevice: only is ${show(options.only)}, which matches no check of ${device}. ` +
        "Give parts of ids such as 'op/MatMul/float32', 'storage' or 'behaviour/leaks'; ops that fall back have none." +
        (options.only.some((pattern) => typeof pattern === 'string' && pattern.includes(','))
          ? ' Commas do not separate patterns: give each as an item, or with an --only, of its own.'
          : ''),
    );
  }
  return { device, passed, skipped: skips.length, failures, skips, ...covered };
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
  return [...names].flatMap((name) => deviceHost.record(name) ?? []);
}

type Covered = Pick<ConformanceReport, 'coverage' | 'otherOps'>;

const NO_CASES: KnownCases = { calls: [], kernels: [], passed: [], failing: [] };

async function runChecks(runner: Runner, harness: Harness, records: readonly OpRecord[]): Promise<Covered> {
  const { selection } = runner;
  for (const check of storageChecks(harness)) await runner.run(check);
  const runnable = records.filter(({ role }) => role !== 'group' && role !== 'variable');
  const reference = await Reference.open(runnable);
  const laterChecks = (known: KnownCases): Check[] => [
    ...graphChecks(harness, known, reference, selection),
    ...behaviourChecks(known, memberBehaviours(harness)),
    ...peerChecks(harness, known),
    ...compositionChecks(known),
  ];
  const needsAll = laterChecks(NO_CASES).some(({ id }) => selection.includes(id));
  const forGraphs = casesForGraphs(harness, selection, runnable);
  const isNeeded = (call: Case, dtype: DType): boolean =>
    (needsAll && (call.label === 'sample-0' || call.kind === 'bad')) || forGraphs(call, dtype);
  const ops = new OpChecks(runner, reference, harness, isNeeded);
  try {
    for (const record of runnable) await ops.check(record);
    for (const check of laterChecks(knownCasesOf(ops))) await runner.run(check);
  } finally {
    await reference.ctx.close();
  }
  const { coverage, bySdk } = ops;
  const isCovered = (name: string): boolean => Object.values(coverage).some((ops) => Object.hasOwn(ops, name));
  const sdk = records
    .filter(({ name, role }) => role !== undefined || (bySdk.has(name) && !isCovered(name)))
    .map(({ name }) => name);
  const untried = records.map(({ name }) => name).filter((name) => !isCovered(name) && !sdk.includes(name));
  return { coverage, otherOps: { sdk, untried } };
}

function knownCasesOf({ passedCases: passed, failing }: OpChecks): KnownCases {
  const native = passed.filter((each) => each.native);
  const kernels = [...new Map(native.toReversed().map((each) => [each.call.op, each])).values()].reverse();
  const stride = Math.ceil(kernels.length / BEHAVIOUR_CALLS);
  return { kernels, calls: kernels.filter((_, i) => i % stride === 0), passed, failing: [...failing.values()] };
}
