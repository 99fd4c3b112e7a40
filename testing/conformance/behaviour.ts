// Checks on what a device does between ops: ownership, order, memory and failures.
import {
  sameShape,
  sizeOf,
  StatusError,
  type NumericData,
  type Shape,
  type Tensor,
  type ValueType,
} from '../../sdk/index.js';
import { turnedCases, valuesOf, type Case } from './cases.js';
import { expectSame, Finding } from './compare.js';
import { expectResults, failureOf, type Proven } from './ops.js';
import { HOST_CPU, type Harness, type Target } from './harness.js';
import { NotApplicable, type Check } from './runner.js';
import { expectHolds, probeFor } from './storage.js';

/** What the op checks have learnt about the device. */
export interface Evidence {
  /** A few cases, for any check. */
  readonly calls: readonly Proven[];
  /** One case of every op with a kernel. */
  readonly kernels: readonly Proven[];
  readonly failing: Case | undefined;
}

type Behaviour = (harness: Harness, evidence: Evidence) => Promise<void>;

const range = (length: number): number[] => [...Array(length).keys()];
const disposeAll = (tensors: readonly Tensor[]): void => tensors.forEach((tensor) => tensor.dispose());

function expectOutputs(target: Target, outputs: readonly Tensor[], proven: Proven, when: string): Promise<void> {
  return expectResults(target, outputs, proven, (i) => `${when}, output ${i} of ${proven.call.op}`);
}

/** The device stores values and runs its ops, all started before any is awaited. */
export async function expectWorking(
  harness: Harness,
  target: Target,
  { calls }: Evidence,
  when: string,
): Promise<void> {
  const probe = probeFor(harness);
  await Promise.all([
    expectHolds(target, `${when}, a tensor`, target.put(probe), probe),
    ...calls.map(async (proven) => expectOutputs(target, target.run(proven.call), proven, when)),
  ]);
}

const aliasing: Behaviour = async (harness) => {
  const [probe, other] = [probeFor(harness), probeFor(harness, 1)];
  const { dtype, shape, data } = valuesOf(probe);
  const overwrite = (array: unknown[]): void => array.forEach((_, i) => (array[i] = other.pattern[0]));
  const tensor = harness.ctx.tensor(data, { dtype: dtype as ValueType, shape, device: harness.name });
  overwrite(data as unknown[]);
  await expectHolds(
    harness,
    "with hostMemory, copyIn must copy. After the caller's array changed, the tensor",
    tensor,
    probe,
  );
  for (const part of await harness.read(tensor)) overwrite(part.data as unknown[]);
  await expectHolds(harness, 'after the result of a read changed, the tensor', tensor, probe);
};

const adoption: Behaviour = async (harness, { calls }) => {
  const inputs = [probeFor(harness), ...calls.flatMap(({ call }) => call.inputs)];
  for (const input of inputs.filter(({ dtype }) => dtype !== 'string')) {
    const values = valuesOf(input);
    const options = { dtype: values.dtype as ValueType, shape: values.shape, device: harness.name };
    const tensor = harness.ctx.adopt(values.data as NumericData, options);
    await expectHolds(harness, 'an adopted tensor', tensor, input);
    tensor.dispose();
    await harness.ctx.sync();
    expectSame("after its tensor was disposed, the caller's adopted array", values, valuesOf(input));
  }
};

const liveTensors: Behaviour = async (harness, { kernels }) => {
  const probes = range(8).map((shift) => probeFor(harness, shift));
  const stored = probes.map((probe) => harness.put(probe));
  const results = kernels.map(({ call }) => harness.run(call));
  // Each op again on other values, to overwrite any buffer that it keeps for its results.
  for (const { call } of kernels) {
    harness.run({ ...call, inputs: call.inputs.map((x) => (x.host ? x : { ...x, pattern: x.pattern.toReversed() })) });
  }
  await Promise.all([
    ...stored.map((tensor, i) => expectHolds(harness, `among other live tensors, tensor ${i}`, tensor, probes[i])),
    ...kernels.map((proven, i) => expectOutputs(harness, results[i], proven, 'after later ops')),
  ]);
};

const reshape = (tensor: Tensor, shape: Shape): Tensor =>
  tensor.context.execute('Reshape', [tensor, Int32Array.from(shape)])[0];

const views: Behaviour = async (harness, { kernels }) => {
  const probe = probeFor(harness);
  const shape = probe.shape.toReversed();
  await expectHolds(harness, 'a reshaped tensor', reshape(harness.put(probe), shape), { ...probe, shape });
  for (const proven of kernels) {
    const inputs = proven.call.inputs.map((input) =>
      input.host
        ? harness.put(input)
        : reshape(harness.put({ ...input, shape: [1, sizeOf(input.shape)] }), input.shape),
    );
    const when = 'take shapes from the op, not from the payload. With reshaped inputs';
    await expectOutputs(harness, harness.execute(proven.call, inputs), proven, when);
  }
};

/** A kernel that keeps something by payload, such as packed weights, meets that payload again under another shape. */
const caches: Behaviour = async (harness, { kernels }) => {
  for (const proven of kernels) {
    const turned = turnedCases(proven.call);
    if (turned.size === 0) continue;
    const inputs = proven.call.inputs.map((input) => harness.put(input));
    // Only the call after these is judged, so the op is free to refuse them.
    for (const [shared, call] of turned) {
      const operands = call.inputs.map((input, i) =>
        i === shared ? reshape(inputs[i], input.shape) : harness.put(input),
      );
      await failureOf(harness, () => harness.execute(call, operands));
    }
    const when = 'cache by payload and shape, not by payload alone. After its inputs came under other shapes';
    await expectOutputs(harness, harness.execute(proven.call, inputs), proven, when);
  }
};

const release: Behaviour = async (harness, { kernels }) => {
  const probe = probeFor(harness);
  const [first, twin] = [harness.put(probe), harness.put(probe)];
  first.dispose();
  harness.put(probeFor(harness, 1));
  await expectHolds(harness, 'after an equal tensor was released, a tensor', twin, probe);
  for (const proven of kernels) {
    const inputs = proven.call.inputs.map((input) => harness.put(input));
    const [dropped, kept] = [harness.execute(proven.call, inputs), harness.execute(proven.call, inputs)];
    await harness.ctx.sync();
    disposeAll([...inputs, ...dropped]);
    // Whatever was freed too early is now taken and overwritten.
    for (const input of proven.call.inputs) harness.put({ ...input, pattern: input.pattern.toReversed() });
    await expectOutputs(harness, kept, proven, 'after its inputs and an equal result were released');
  }
};

/** A device with a queue has to keep each read and release behind the ops that came before it. */
const order: Behaviour = async (harness, { calls }) => {
  const feedsItself = ({ call: { inputs, elementwise }, expected: [output] }: Proven): boolean =>
    elementwise && output.dtype === inputs[0].dtype && sameShape(output.shape, inputs[0].shape);
  const step = (call: Case, first: Tensor): Tensor[] => {
    const inputs = [first, ...call.inputs.slice(1).map((input) => harness.put(input))];
    const outputs = harness.execute(call, inputs);
    disposeAll(inputs);
    return outputs;
  };
  const start = (call: Case): Tensor[] =>
    call.inputs.length > 0 ? step(call, harness.put(call.inputs[0])) : harness.run(call);
  const when = 'with ops queued and their inputs released without a wait';

  const queued = range(4).flatMap(() => calls.map((proven) => ({ proven, outputs: start(proven.call) })));
  await Promise.all(queued.toReversed().map(({ proven, outputs }) => expectOutputs(harness, outputs, proven, when)));

  for (const proven of calls.filter(feedsItself)) {
    let [patient] = start(proven.call);
    for (let i = 0; i < 3; i++) {
      await patient.ready();
      [patient] = step(proven.call, patient);
    }
    const expected = (await harness.read(patient)).slice(0, 1);
    const hasty = range(3).reduce(([tensor]) => step(proven.call, tensor), start(proven.call));
    await expectOutputs(harness, hasty.slice(0, 1), { ...proven, expected }, `${when}, in a chain`);
  }
};

const variables: Behaviour = async (harness) => {
  const [before, after] = [probeFor(harness), probeFor(harness, 1)];
  let variable;
  try {
    variable = harness.ctx.variable(harness.put(before), { device: harness.name });
  } catch (error) {
    throw error instanceof StatusError && error.code === 'UNIMPLEMENTED' ? new NotApplicable(error.message) : error;
  }
  using held = variable;
  const snapshot = held.read();
  held.assign(harness.put(after));
  await expectHolds(harness, 'after an assignment, the variable', held.read(), after);
  await expectHolds(harness, 'after an assignment, an earlier read of the variable', snapshot, before);
};

/** The SDK's count of what is stored below a custom device, and the device's own figures. */
function usageOf({ ctx, audit }: Harness): Record<string, number> {
  const own = Object.entries(audit.device.memory?.() ?? {}).filter(([name]) => !/^(total|peak)/.test(name));
  const { bytes, tensors } = ctx.memory();
  return {
    'the bytes on physical devices': bytes,
    'the number of tensors': tensors,
    ...Object.fromEntries(own.map(([name, figure]) => [`the ${name} figure of memory()`, figure])),
  };
}

/** Caches and pools fill once; a leak grows with every round. */
const leaks: Behaviour = async (harness, { kernels, failing }) => {
  const rounds: Record<string, number>[] = [];
  for (let round = 0; round < 4; round++) {
    await harness.tidy(async () => {
      await harness.readAll([harness.put(probeFor(harness)), ...kernels.flatMap(({ call }) => harness.run(call))]);
      if (failing) await failureOf(harness, () => harness.run(failing));
    });
    await harness.ctx.sync();
    rounds.push(usageOf(harness));
  }
  for (const name in rounds[0]) {
    const figures = rounds.map((usage) => usage[name]);
    if (figures.some((figure, i) => i > 0 && !(figure > figures[i - 1]))) continue;
    throw new Finding(
      `${name} grew with each round of the same work, all of it disposed: ${figures.join(', ')}. ` +
        'Free each payload in release, and each temporary in its op. A running count is named total... or peak....',
    );
  }
};

const errors: Behaviour = async (harness, evidence) => {
  const { ctx } = harness;
  const probe = probeFor(harness);
  const bystander = harness.put(probe);
  const { failing } = evidence;
  if (failing) await failureOf(harness, () => harness.run(failing));
  if (harness.audit.device.kind !== 'custom') {
    const poisoned = ctx.device(HOST_CPU, () => ctx.execute('GatherV2', [harness.put(probe, HOST_CPU), 99, 0])[0]);
    const failure = await failureOf(harness, () => [poisoned.to(harness.name)]);
    if (!failure) throw new Finding('a tensor that had failed on the host could be read from the device.');
  }
  await expectHolds(harness, 'after an op failed, an unrelated tensor', bystander, probe);
  await expectWorking(harness, harness, evidence, 'after an op failed');
};

const BEHAVIOURS = {
  aliasing,
  adoption,
  'live-tensors': liveTensors,
  views,
  caches,
  release,
  order,
  variables,
  leaks,
  errors,
};

export function behaviourChecks(evidence: Evidence): Check[] {
  return Object.entries(BEHAVIOURS).map(([name, behaviour]) => ({
    id: `behaviour/${name}`,
    run: (harness) => harness.tidy(() => behaviour(harness, evidence)),
  }));
}
