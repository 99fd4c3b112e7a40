// Checks on traced functions: what a device compiles and fuses, and what it does with donated inputs.
import {
  bytesOf,
  StatusError,
  type DType,
  type FunctionOptions,
  type HostTensor,
  type Operand,
  type OpRecord,
  type PhysicalDevice,
  type Tensor,
  type TracedFunction,
} from '../../sdk/index.js';
import { expectNoGrowth, type KnownCases } from './behaviour.js';
import { mainTypesOf, type Case } from './cases.js';
import { expectSame, NotApplicable } from './compare.js';
import {
  canRunAnyKind,
  canRunKind,
  GraphCase,
  RANDOM_OPS,
  randomGraph,
  ROW_COUNTS,
  turned,
  type GraphSource,
  type RandomGraphOptions,
  type StepKind,
} from './graph-cases.js';
import type { Harness, Target } from './harness.js';
import type { PassedCase } from './ops.js';
import type { Reference } from './reference.js';
import { codeForGraph } from './reproduction.js';
import type { Check } from './runner.js';
import type { Selection } from './selection.js';
import { expectHolds } from './storage.js';

/** Random graphs of the first dtype that the device computes in. Each further dtype gets one. */
const SEEDS = 6;
const DONATION_SEEDS = 3;
const RANDOM_TYPES: readonly DType[] = ['float32', 'bfloat16', 'float16', 'float64', 'int32'];
const FUSIONS: Record<string, readonly StepKind[]> = {
  map: ['binary', 'unary', 'binary', 'unary', 'binary'],
  tail: ['product', 'binary', 'unary'],
  head: ['binary', 'unary', 'reduction'],
};
/** A graph holds at most this many samples of its op. */
const SAMPLES = 4;

function runSteps(target: Target, { steps, outputs }: GraphCase, operands: Map<string, Operand>): Tensor[] {
  for (const { op, attrs, operands: names, results } of steps) {
    const inputs = names.map((name) => operands.get(name)!);
    const made = target.ctx.device(target.name, () => target.ctx.execute(op, inputs, attrs));
    made.forEach((tensor, i) => operands.set(results[i], tensor));
  }
  return outputs.map(({ name }) => operands.get(name) as Tensor);
}

const operandFor = (target: Target, source: GraphSource): Operand =>
  source.role === 'literal' ? source.pattern[0] : target.put(source);

/** One call of a traced function. */
interface Run {
  /** With the values that they had in it. */
  readonly sources: readonly GraphSource[];
  readonly results: readonly Tensor[];
  /** Completes "..., the output has". */
  readonly when: string;
}

/** A graph case with one set of constants, traced on the device. */
class Traced implements Disposable {
  readonly #fn: TracedFunction<[Tensor[]], Tensor[]>;
  readonly #arguments: readonly GraphSource[];
  readonly #captured: readonly GraphSource[];
  /** The tensors that it has only lent to the device. */
  readonly #borrowed: [GraphSource, Tensor][] = [];

  constructor(
    readonly harness: Harness,
    graph: GraphCase,
    turn: number,
    options?: FunctionOptions,
  ) {
    this.#arguments = graph.sources.filter(({ role }) => role === 'argument');
    this.#captured = graph.sources.filter(({ role }) => role !== 'argument').map((source) => turned(source, turn));
    const captured = this.#captured.map((source) => [source.name, operandFor(harness, source)] as const);
    for (const [i, source] of this.#captured.entries())
      if (source.role === 'constant') this.#borrowed.push([source, captured[i][1] as Tensor]);
    const named = (args: Tensor[]) => args.map((arg, i) => [this.#arguments[i].name, arg] as const);
    this.#fn = harness.ctx.fn((args) => runSteps(harness, graph, new Map([...captured, ...named(args)])), options);
  }

  /** @param keeps Whether to hold on to the argument at a position, which the device may then not write over. */
  run(turn: number, when: string, keeps: (position: number) => boolean = () => true): Run {
    const { harness } = this;
    const sources = this.#arguments.map((source) => turned(source, turn));
    const args = sources.map((source, i) => {
      const tensor = harness.put(source);
      if (!keeps(i)) return tensor;
      this.#borrowed.push([source, tensor]);
      return harness.deviceHost.retain(tensor);
    });
    try {
      return { sources: [...sources, ...this.#captured], results: this.#fn(args), when };
    } finally {
      for (const arg of args) arg.dispose();
    }
  }

  get isCompiled(): boolean {
    const { pieces } = this.#fn.graph(this.#arguments.map((source) => this.harness.put(source)));
    return pieces.some((piece) => 'graph' in piece && piece.declined === undefined);
  }

  async expectInputsUnchanged(): Promise<void> {
    const what = ({ role, name }: GraphSource): string => `after the runs, the ${role} ${name}, which was not donated,`;
    await Promise.all(
      this.#borrowed.map(([source, tensor]) => expectHolds(this.harness, what(source), tensor, source)),
    );
  }

  [Symbol.dispose](): void {
    this.#fn.dispose();
  }
}

/** Runs graph cases on the device and on the reference. */
class GraphChecker {
  /** Repeats the run that was last compared. */
  code: (() => string) | undefined;

  constructor(
    readonly harness: Harness,
    readonly reference: Reference,
  ) {}

  /** Whether the device compiled any of it. No run is awaited before the last has started. */
  async compiled(graph: GraphCase): Promise<boolean> {
    using first = new Traced(this.harness, graph, 0);
    using second = new Traced(this.harness, graph, 1);
    const runs = [first.run(0, 'in the first run'), first.run(1, 'in a second run, on other arguments')];
    if (graph.sources.some(({ role, fixed }) => role !== 'argument' && !fixed)) {
      runs.push(
        second.run(0, 'in a graph with the same ops and shapes as an earlier one, but other constants'),
        first.run(2, 'after a graph with other constants had run, in the earlier one'),
      );
      // Its run may still be queued.
      second[Symbol.dispose]();
    }
    await this.#expectRuns(graph, runs);
    await first.expectInputsUnchanged();
    return first.isCompiled;
  }

  async donating(graph: GraphCase): Promise<void> {
    using traced = new Traced(this.harness, graph, 0, { donate: [0] });
    const runs = [
      traced.run(0, 'with every argument donated', () => false),
      ...[0, 1].map((kept) => traced.run(1, 'with every other argument donated', (position) => position % 2 === kept)),
      traced.run(2, 'with arguments that could have been donated, but were not'),
    ];
    await this.#expectRuns(graph, runs);
    await traced.expectInputsUnchanged();
  }

  async #expectRuns(graph: GraphCase, runs: readonly Run[]): Promise<void> {
    const { harness, reference } = this;
    for (const { sources, results, when } of runs) {
      const operands = () => new Map(sources.map((source) => [source.name, operandFor(reference, source)]));
      const expected = await reference.outcomeOf(() => runSteps(reference, graph, operands()));
      if (!expected || expected instanceof StatusError) throw new NotApplicable('the reference cannot run its graph');
      this.code = () => codeForGraph(graph, sources, harness.name, expected);
      for (const [i, parts] of (await harness.readAll(results)).entries()) {
        const { name, closeness } = graph.outputs[i];
        const step = graph.steps.find(({ results }) => results.includes(name))!;
        for (const part of parts)
          expectSame(`${when}, the output ${name}, of ${step.op},`, part, expected[i], closeness);
      }
    }
  }
}

/** The samples of each op that has a kernel, for the first dtype that it takes. */
function samplesByOp({ kernels, passed }: KnownCases): PassedCase[][] {
  return kernels.map(({ call, dtype }) =>
    passed.filter((each) => each.native && each.call.op === call.op && each.dtype === dtype).slice(0, SAMPLES),
  );
}

const placedInputsOf = ({ call }: PassedCase) => call.inputs.filter(({ host }) => !host);

const hasRoomFor = (sample: PassedCase) => (output: HostTensor) =>
  placedInputsOf(sample).some((input) => bytesOf(input) === bytesOf(output));

/** Which random graphs there are depends on the ops that pass, so this asks about every id that one could have. */
function selectsRandomGraphs(selection: Selection): boolean {
  const seeds = Array.from({ length: SEEDS + RANDOM_TYPES.length }, (_, seed) => seed);
  const seeded = RANDOM_TYPES.flatMap((dtype) => seeds.map((seed) => `random/${dtype}/seed-${seed}`));
  const paths = [...seeded, ...Object.keys(FUSIONS).map((name) => `fusion/${name}`), 'other-shapes', 'leaks'];
  return (
    paths.some((path) => selection.includes(`graph/${path}`)) ||
    seeded.some((path) => selection.includes(`donation/${path}`))
  );
}

/** Says which cases the selected graph checks are made of, so that `only` repeats one as it was in a whole run. */
export function casesForGraphs(
  { audit }: Harness,
  selection: Selection,
  records: readonly OpRecord[],
): (call: Case, dtype: DType) => boolean {
  const selects = (op: string, dtype: DType): boolean =>
    ['graph', 'donation'].some((kind) => selection.includes(`${kind}/${op}/${dtype}`));
  const needsNeg =
    (audit.device as PhysicalDevice).fuses &&
    records.some((record) => mainTypesOf(record).some((dtype) => selection.includes(`graph/${record.name}/${dtype}`)));
  const helpers = selectsRandomGraphs(selection) ? RANDOM_OPS : needsNeg ? ['Neg'] : [];
  return ({ op, kind, label }, dtype) =>
    (kind === 'sample' && selects(op, dtype)) || (label === 'sample-0' && helpers.includes(op));
}

export function graphChecks(harness: Harness, known: KnownCases, reference: Reference, selection: Selection): Check[] {
  const { device } = harness.audit;
  const [compiles, donates] = [device.compile !== undefined, device.kind !== 'custom'];
  const { fuses } = device as PhysicalDevice;
  const checks: Check[] = [];
  const add = (id: string, run: (checker: GraphChecker) => Promise<unknown>, group = id): void => {
    let checker: GraphChecker | undefined;
    checks.push({
      id,
      group,
      run: (harness) => harness.tidy(async () => void (await run((checker = new GraphChecker(harness, reference))))),
      code: () => checker?.code?.(),
    });
  };
  const canRun = (op: string, dtype: DType): boolean =>
    known.passed.some((each) => each.call.op === op && each.dtype === dtype);

  for (const samples of samplesByOp(known)) {
    const [first] = samples;
    const { op, elementwise, inputs } = first.call;
    const graphOf = (chosen: readonly PassedCase[]): GraphCase =>
      chosen.reduce((graph, sample) => graph.addSample(sample, 'argument'), new GraphCase());
    if (compiles && first.expected.length > 0) {
      const graph = graphOf(samples);
      if (placedInputsOf(first).length > 1) graph.addSample(first, 'constant');
      // Two negations change nothing, but make the op part of a fused expression.
      const negated = (name: string): string => graph.addStep('Neg', [name])[0];
      if (fuses && elementwise && inputs.length > 0 && canRun('Neg', inputs[0].dtype))
        graph.addSample(first, 'argument', (name) => negated(negated(name)));
      add(`graph/${op}/${first.dtype}`, (checker) => checker.compiled(graph), op);
    }
    const reusable = samples.filter((sample) => sample.expected.some(hasRoomFor(sample)));
    if (donates && reusable.length > 0)
      add(`donation/${op}/${first.dtype}`, (checker) => checker.donating(graphOf(reusable)), op);
  }

  const dtypes = RANDOM_TYPES.filter((dtype) => canRunAnyKind({ canRun, dtype }));
  if (dtypes.length === 0) return checks;
  const random = (id: string, seed: number, options?: Partial<RandomGraphOptions>): GraphCase => {
    const closeness = { tolerance: selection.toleranceFor(id) ?? 1e-5, byLargest: true };
    return randomGraph({ seed, dtype: dtypes[0], rows: ROW_COUNTS[seed % 2], closeness, canRun, ...options });
  };
  for (let seed = 0; donates && seed < DONATION_SEEDS; seed++) {
    const id = `donation/random/${dtypes[0]}/seed-${seed}`;
    add(id, (checker) => checker.donating(random(id, seed)), 'donation');
  }
  if (!compiles) return checks;

  const addCompiled = (id: string, seed: number, ...variants: Partial<RandomGraphOptions>[]): void =>
    add(
      id,
      async (checker) => {
        const compiled: boolean[] = [];
        for (const options of variants) compiled.push(await checker.compiled(random(id, seed, options)));
        if (!compiled.includes(true))
          throw new NotApplicable('the results were right, but compile took no part of the graph');
      },
      'graph',
    );
  for (let seed = 0; seed < SEEDS + dtypes.length - 1; seed++) {
    const dtype = dtypes[Math.max(0, seed - SEEDS + 1)];
    addCompiled(`graph/random/${dtype}/seed-${seed}`, seed, { dtype });
  }
  addCompiled('graph/other-shapes', 0, ...ROW_COUNTS.map((rows) => ({ rows })));
  for (const [seed, [name, chain]] of Object.entries(FUSIONS).entries()) {
    if (fuses && chain.every((kind) => canRunKind(kind, { canRun, dtype: dtypes[0] })))
      addCompiled(`graph/fusion/${name}`, seed, { chain });
  }
  checks.push({
    id: 'graph/leaks',
    group: 'graph',
    run: (harness) =>
      expectNoGrowth(
        harness,
        "Free what a program holds in its dispose, and each run's temporaries in that run.",
        async () => {
          using traced = new Traced(harness, random('graph/leaks', 0), 0);
          await harness.readAll(traced.run(0, '').results);
        },
      ),
  });
  return checks;
}
