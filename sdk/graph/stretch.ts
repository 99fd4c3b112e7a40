// A stretch of a graph, compiled by its device and run as one op.
import { chain, Future, recover, settleAll, type Eventual } from '../base/async/future.js';
import type { TensorData } from '../base/dtype.js';
import type { Program } from '../contract/device.js';
import type { CompilerInput, Graph } from '../contract/graph.js';
import type { Call } from '../core/call.js';
import { Compilation } from '../core/compiler.js';
import type { Driver } from '../core/driver.js';
import { disposeAll, type TensorHandle } from '../core/handle.js';
import { readValues } from '../core/read.js';
import type { Runner } from '../core/runners.js';
import { runKernel } from '../dispatch/kernel-call.js';
import { runLater } from '../dispatch/later.js';
import { toPhysical } from '../dispatch/transfer.js';
import { Signature } from '../ops/signature.js';
import { runOnCustom, type RunnablePiece } from './pieces.js';

export interface Stretch {
  readonly device: Driver;
  readonly graph: Graph;
  readonly donations: ReadonlySet<number> | undefined;
  /** Borrowed for as long as the stretch may run. */
  readonly constants: ReadonlyMap<number, TensorHandle>;
  /** Runs its nodes one by one. It borrows the inputs, and hands over the outputs. */
  runUncompiled(inputs: readonly TensorHandle[]): readonly TensorHandle[];
}

const NO_ATTRS = Object.freeze({});

/** Makes the calls of an op named `Call`, with the graph's inputs and outputs. */
function callsOf({ device: { runtime }, graph, donations }: Stretch): (inputs: readonly TensorHandle[]) => Call {
  const outputs = graph.outputs.map(({ dtype, shape }) => ({ dtype, shape }));
  const definitions = graph.inputs.map(({ id, dtype }) => ({ name: `%${id}`, type: dtype }));
  const signature = new Signature({ name: 'Call', inputs: definitions, attrs: {}, infer: () => outputs }, true);
  return (inputs) => ({ runtime, signature, inputs, attrs: NO_ATTRS, temporaries: [], donations });
}

export function compileCustom(stretch: Stretch): RunnablePiece {
  const { device, graph } = stretch;
  const program = device.hooks.ask('compile', () => device.custom.compile!(graph, device.host)) as Program;
  if (typeof program?.run !== 'function')
    throw device.hooks.fault('compile', undefined, program, 'it must return { run }, at once.');
  const callWith = callsOf(stretch);
  return {
    inputs: graph.inputs,
    outputs: graph.outputs,
    run: (inputs) => runOnCustom({ ...callWith(inputs), program }, device, graph.nodes[0]),
    dispose: () => device.hooks.afterCalls('compile', () => program.dispose?.()),
  };
}

export function compilePhysical(stretch: Stretch): RunnablePiece {
  const { device, graph, donations } = stretch;
  const compile = (): Compilation =>
    new Compilation(
      device,
      chain(describeInputs(stretch), (inputs) => ({ ...graph, inputs })),
    );
  let latest = compile();
  // A lost device poisons what it is asked to run.
  if (latest.error && !device.failure) throw latest.error;
  const callWith = callsOf(stretch);
  const outputs = graph.outputs.map(({ dtype, shape }) => ({ dtype, shape }));
  let hasRun = false;

  const runWith = (compilation: Compilation, given: readonly TensorHandle[]): readonly TensorHandle[] => {
    const { pending, why, runner = failingWith(compilation) } = compilation;
    if (pending) return runLater('Call', device, pending, given, outputs, (later) => runWith(compilation, later));
    if (why) return device.runtime.placements.tellingFallbacks(() => stretch.runUncompiled(given));
    // A custom device may have left its output elsewhere than it was traced to be.
    const inputs = given.map((input) => (input.storage.device.isCustom ? toPhysical(input) : input));
    try {
      const specs = inputs.map(({ dtype, shape }) => ({ dtype, shape, payload: undefined, value: undefined }));
      return runKernel(callWith(inputs), { name: 'Call', attrs: NO_ATTRS, inputs: specs, outputs }, device, runner);
    } finally {
      disposeAll(inputs.filter((input, i) => input !== given[i]));
    }
  };
  return {
    inputs: graph.inputs,
    outputs: graph.outputs,
    donations,
    get declined() {
      return latest.why;
    },
    run(given) {
      // A failure that came late is that of the calls that waited for it. The next one asks again.
      if (hasRun && latest.error && !device.failure) latest = compile();
      hasRun = true;
      return runWith(latest, given);
    },
    dispose: () => latest.dispose(),
  };
}

function failingWith({ error }: Compilation): Runner {
  return {
    how: 'kernel',
    run() {
      throw error!;
    },
  };
}

function describeInputs({ device, graph, donations, constants }: Stretch): Eventual<CompilerInput[]> {
  const reads = graph.inputs.map(({ id }): Eventual<TensorData | undefined> => {
    if (!constants.has(id) || device.physical.ignoresConstants) return undefined;
    // A constant that has failed poisons each run, whatever the program is.
    return recover<TensorData | undefined>(
      () => readValues(constants.get(id)!, 'own'),
      () => undefined,
    );
  });
  const areConstant = graph.inputs.map(({ id }) => constants.has(id));
  return chain(settleAll(reads), () =>
    graph.inputs.map((input, i) => {
      if (!areConstant[i]) return donations?.has(i) ? { ...input, donatable: true } : input;
      const read = reads[i];
      const constant = read instanceof Future ? read.get() : read;
      return { ...input, isConstant: true, ...(constant && { constant }) };
    }),
  );
}
