// Finds out which ops the device runs, and checks each against the reference.
import {
  isFloat,
  isNarrow,
  StatusError,
  type DType,
  type HostTensor,
  type OpRecord,
  type Tensor,
} from '../../sdk/index.js';
import { checkGradients } from '../../sdk/testing/index.js';
import { casesOf, mainTypesOf, valuesOf, type Case } from './cases.js';
import { CheckError, expectSame, NotApplicable, type Closeness } from './compare.js';
import { coarsestOf, defaultTolerance } from './precision.js';
import { differentiate, isStandard, type Gradients, type Outcome, type Reference } from './reference.js';
import type { Coverage } from './report.js';
import { codeFor } from './reproduction.js';
import type { Harness, Target } from './harness.js';
import type { Runner } from './runner.js';
import { unlessStorageFails } from './storage.js';

/** A case that has passed on its own. If it fails in a behaviour check, the fault is not in its kernel. */
export interface PassedCase {
  readonly call: Case;
  /** The op's main type. */
  readonly dtype: DType;
  readonly expected: readonly HostTensor[];
  readonly closeness: Closeness;
  readonly native: boolean;
}

/** How the device runs a call. `sdk` is for views and shapes, which no device has to do. */
type RunBy = keyof Coverage | 'sdk';

export async function expectResults(
  target: Target,
  results: readonly Tensor[],
  { expected, closeness }: Pick<PassedCase, 'expected' | 'closeness'>,
  describe: (index: number) => string,
): Promise<void> {
  for (const [i, parts] of (await target.readAll(results)).entries()) {
    for (const part of parts) expectSame(describe(i), part, expected[i], closeness);
  }
}

export class OpChecks {
  readonly coverage = { native: {}, decomposed: {}, fallback: {} } as Record<keyof Coverage, Record<string, DType[]>>;
  readonly passedCases: PassedCase[] = [];
  /** By op: a call that fails on its data, and did so on the device too. */
  readonly failing = new Map<string, Case>();
  /** Ops that the SDK did without the device. */
  readonly bySdk = new Set<string>();

  constructor(
    readonly runner: Runner,
    readonly reference: Reference,
    /** What the device stores, and how precisely. */
    readonly traits: Pick<Harness, 'stores' | 'precision'>,
    /** Whether a later check needs this case, even if `only` leaves the case's own check out. */
    readonly isNeeded: (call: Case, dtype: DType) => boolean,
  ) {}

  async check(record: OpRecord): Promise<void> {
    const { runner } = this;
    if (!record.samples || !(record.reference ?? record.decompose ?? record.role)) {
      const id = `op/${record.name}`;
      const reason = 'its record needs samples, and a reference kernel or a decomposition';
      if (runner.shouldRun(id)) runner.skips.push({ id, reason });
      return;
    }
    for (const dtype of mainTypesOf(record)) {
      if (this.#isUnasked(dtype)) continue;
      let hasNoKernel = false;
      for (const call of casesOf(record, dtype, this.traits.precision)) {
        if (Object.values(call.attrs ?? {}).some((value) => this.#isUnasked(value))) continue;
        if (hasNoKernel && call.kind !== 'sample') break;
        const path = `${record.name}/${dtype}/${call.label}`;
        const isSample = isNarrow(dtype) ? call.label === 'sample-0' : call.kind === 'sample';
        const differentiable = isSample && record.gradient !== undefined && isFloat(dtype);
        const ids = differentiable ? [`op/${path}`, `gradient/${path}`] : [`op/${path}`];
        const isNeeded = this.traits.stores(dtype) && this.isNeeded(call, dtype);
        if (!isNeeded && !ids.some((id) => runner.selection.includes(id))) continue;
        const runBy = await this.#howItRuns(call, dtype, ids[0]);
        if (runBy === 'absent') hasNoKernel = true;
        if (runBy === undefined || runBy === 'fallback' || runBy === 'absent') continue;
        // What a decomposition makes of NaN or of bad data is not up to the device.
        if (runBy !== 'native' && (call.kind === 'special' || call.kind === 'bad')) continue;
        // The ops that a composite op decomposes into have shape cases of their own.
        if (runBy === 'decomposed' && record.composite && call.kind === 'shape') continue;
        await this.#checkValues(ids[0], call, dtype, runBy);
        if (differentiable) await this.#checkGradient(ids[1], call, isStandard(record));
      }
    }
  }

  /**
   * `absent` is a fallback for want of a kernel or the dtype, so other shapes need not be tried. Undefined if the op
   * does not take the call, or the device cannot be asked.
   */
  async #howItRuns(call: Case, dtype: DType, id: string): Promise<RunBy | 'absent' | undefined> {
    const { runner } = this;
    if (call.kind !== 'sample' && !this.#isValid(call)) return undefined;
    const harness = await runner.harness();
    // The device is unusable. Any answer that leads on to the checks has the runner count them as skipped.
    if (!harness || runner.hasBroken(call.op)) return 'sdk';
    let runBy: RunBy;
    let isAbsent: boolean;
    runner.announce(id);
    try {
      const { by, declined } = harness.explain(call);
      isAbsent = /^it (has no \w+ kernel|does not store)/.test(declined?.why ?? '');
      runBy = declined ? 'fallback' : by === 'decomposition' ? 'decomposed' : by === 'sdk' ? 'sdk' : 'native';
    } catch (error) {
      await (runner.shouldRun(id, call.op) ? runner.fail(id, call.op, error) : runner.recover(call.op, error));
      return undefined;
    }
    if (runBy === 'sdk') this.bySdk.add(call.op);
    if (runBy === 'sdk' || (call.kind !== 'sample' && runBy !== 'native')) return runBy;
    const dtypes = Object.hasOwn(this.coverage[runBy], call.op) ? this.coverage[runBy][call.op] : [];
    if (!dtypes.includes(dtype)) this.coverage[runBy] = { ...this.coverage[runBy], [call.op]: [...dtypes, dtype] };
    return isAbsent ? 'absent' : runBy;
  }

  /** A narrow dtype that the device has not asked for is no gap in its coverage. */
  #isUnasked(value: unknown): boolean {
    return typeof value === 'string' && isNarrow(value as DType) && !this.traits.stores(value as DType);
  }

  #isValid(call: Case): boolean {
    try {
      this.reference.explain(call);
      return true;
    } catch {
      return false;
    }
  }

  #closeness(id: string, call: Case, expected: readonly HostTensor[], kernels: 'one' | 'several'): Closeness {
    const stored = coarsestOf(
      [...call.inputs, ...expected].map(({ dtype }) => dtype),
      this.traits.precision,
    );
    const tolerance = this.runner.selection.toleranceFor(id) ?? defaultTolerance(stored, kernels);
    return { tolerance: Math.max(tolerance, call.tolerance ?? 0), byLargest: !call.elementwise, stored };
  }

  async #checkValues(id: string, call: Case, dtype: DType, runBy: RunBy): Promise<void> {
    const { reference, runner } = this;
    const expected = await reference.outcomeOf(() => reference.run(call));
    const fails = expected instanceof StatusError;
    if (!expected || (call.kind === 'bad' && !fails) || (call.kind === 'shape' && fails)) return;
    const checked = fails
      ? undefined
      : {
          call,
          dtype,
          expected,
          closeness: this.#closeness(id, call, expected, runBy === 'native' ? 'one' : 'several'),
          native: runBy === 'native',
        };
    let lastHarness!: Harness;
    const passed = await runner.run({
      id,
      group: call.op,
      run: (harness) =>
        (lastHarness = harness).tidy(() =>
          checked
            ? unlessStorageFails(harness, call.inputs, expectValues(harness, checked))
            : expectFailure(harness, call, expected as StatusError),
        ),
      code: () => this.#code(lastHarness, call, expected),
    });
    const { selection } = runner;
    const trusted = passed || (!selection.includes(id) && selection.reasonToSkip(id) === undefined);
    if (trusted && !checked && !this.failing.has(call.op)) this.failing.set(call.op, call);
    if (trusted && checked && call.kind === 'sample' && runBy !== 'sdk') this.passedCases.push(checked);
  }

  async #checkGradient(id: string, call: Case, standard: boolean): Promise<void> {
    const { reference, runner } = this;
    if (!runner.selection.includes(id)) return;
    let gradient!: Gradients;
    const expected = await reference.outcomeOf(() => (gradient = differentiate(reference, call)).gradients);
    if (standard && (!expected || expected instanceof StatusError || expected.length === 0)) return;
    let lastHarness!: Harness;
    await runner.run({
      id,
      group: call.op,
      run: async (harness) => {
        lastHarness = harness;
        // The reference shares a new op's gradient rule with the device, so only finite differences can check that rule.
        if (!standard && !call.inputs.some(({ dtype }) => isNarrow(dtype))) await this.#expectSoundRule(call);
        if (!expected || expected instanceof StatusError) throw expected ?? new CheckError('its gradient rule throws.');
        const wanted = { expected, closeness: { ...this.#closeness(id, call, expected, 'several'), byLargest: true } };
        const describe = (i: number): string => `the gradient for input ${gradient.sources[i]}`;
        await harness.tidy(() =>
          expectResults(
            harness,
            skipIfDeclined(harness, () => differentiate(harness, call).gradients),
            wanted,
            describe,
          ),
        );
      },
      code: () => this.#code(lastHarness, call, expected ?? [], gradient),
    });
  }

  async #expectSoundRule(call: Case): Promise<void> {
    const { reference } = this;
    const { failures } = await reference.ctx.tidy(() => {
      const inputs = call.inputs.map((input) => reference.put(input));
      return checkGradients((...moved) => reference.execute(call, moved), inputs);
    });
    if (failures.length > 0) throw new CheckError(`the op's gradient rule is wrong: ${failures[0].message}`);
  }

  #code(harness: Harness, call: Case, expected: Outcome, gradient?: Gradients): string {
    return codeFor(call, {
      device: harness.name,
      homes: call.inputs.map((input) => harness.homeOf(input)),
      gradient,
      expected: expected instanceof StatusError ? expected.code : expected,
    });
  }
}

/** A custom device has no `supports`: it declines an op by throwing UNIMPLEMENTED. */
function skipIfDeclined<T>(harness: Harness, run: () => T): T {
  try {
    return run();
  } catch (error) {
    const declines =
      harness.audit.device.kind === 'custom' && error instanceof StatusError && error.code === 'UNIMPLEMENTED';
    throw declines ? new NotApplicable(error.message) : error;
  }
}

async function expectValues(harness: Harness, checked: PassedCase): Promise<void> {
  const { call } = checked;
  const inputs = call.inputs.map((input) => harness.put(input));
  const outputs = skipIfDeclined(harness, () => harness.execute(call, inputs));
  const [, after] = await Promise.all([
    expectResults(harness, outputs, checked, (i) => `output ${i}`),
    harness.readAll(inputs),
  ]);
  after.forEach((parts, i) => {
    for (const part of parts)
      expectSame(`inputs are borrowed, but after the op input ${i}`, part, valuesOf(call.inputs[i]));
  });
}

/** The error from calling `run` and reading its results, or undefined unless every one of them fails. */
export async function failureOf(target: Target, run: () => readonly Tensor[]): Promise<unknown> {
  const attempt = async () => Promise.allSettled(run().map((output) => target.read(output)));
  const reads = await attempt().catch((reason: unknown) => [{ status: 'rejected', reason } as const]);
  const [synced] = await Promise.allSettled([target.ctx.sync()]);
  // An op without outputs can only fail through `sync`; otherwise the reads have to.
  const outcomes = reads.length > 0 ? reads : [synced];
  return outcomes.every((outcome) => outcome.status === 'rejected') ? outcomes[0].reason : undefined;
}

async function expectFailure(harness: Harness, call: Case, expected: StatusError): Promise<void> {
  const failure = await failureOf(harness, () => skipIfDeclined(harness, () => harness.run(call)));
  if (failure instanceof NotApplicable) throw failure;
  const wanted = `The reference fails with ${expected.code}: ${expected.message}`;
  if (!(failure instanceof StatusError)) throw new CheckError(`the op gave a result for bad data. ${wanted}`);
  if (failure.code === 'DEADLINE_EXCEEDED') throw failure;
  if (failure.code !== expected.code) {
    throw new CheckError(`the op failed with ${failure.code} (${failure.message}). Throw a StatusError. ${wanted}`);
  }
}
