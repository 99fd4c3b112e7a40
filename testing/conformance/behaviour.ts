// Checks on what a device does between ops: ownership, order, memory and failures.
import {
  decodeData,
  encodeData,
  isFloat,
  isInteger,
  isNarrow,
  sameShape,
  sizeOf,
  type DType,
  type NumericData,
  type Shape,
  type Tensor,
  type ValueType,
} from '../../sdk/index.js';
import { HOST_CPU, transposedCases, valuesOf, type Case, type CaseInput } from './cases.js';
import { CheckError, expectSame } from './compare.js';
import { expectResults, failureOf, type PassedCase } from './ops.js';
import type { Harness, Target } from './harness.js';
import type { Check } from './runner.js';
import { expectHolds, probeFor, storedTypes, unlessStorageFails } from './storage.js';

/** Cases whose outcome on the device the op checks have established. */
export interface KnownCases {
  /** A few cases, for any check. */
  readonly calls: readonly PassedCase[];
  /** One case of every op with a kernel. */
  readonly kernels: readonly PassedCase[];
  /** Every sample that has passed, by a kernel or a decomposition. */
  readonly passed: readonly PassedCase[];
  /** For each op that has one, a case that fails on its data, as it should. */
  readonly failing: readonly Case[];
}

export type Behaviour = (harness: Harness, known: KnownCases) => Promise<void>;

const range = (length: number): number[] => [...Array(length).keys()];
const disposeAll = (tensors: readonly Tensor[]): void => tensors.forEach((tensor) => tensor.dispose());

/** A dtype that the device stores and that can be added. */
export const numberTypeOf = (harness: Harness): DType | undefined =>
  storedTypes(harness).find((dtype) => (isFloat(dtype) || isInteger(dtype)) && dtype !== 'int64' && dtype !== 'uint8');

/** Values whose sums and products of three are exact in any dtype. Each `shift` gives different ones. */
export function wholeNumbers(dtype: DType, shift: number): CaseInput {
  return { dtype, shape: [5, 14], pattern: range(7).map((i) => [3, -1, 2, 5, -4, 1, -2][(i + 2 * shift) % 7]) };
}

/** Gives advice on a failure only if the same call still passes on its own, since the advice would else be a guess. */
async function advising(
  harness: Harness,
  checked: PassedCase,
  advice: string,
  expectation: Promise<void>,
): Promise<void> {
  try {
    await expectation;
  } catch (error) {
    if (!(error instanceof CheckError)) throw error;
    await expectOutputs(harness, harness.run(checked.call), checked, 'with new inputs');
    throw new CheckError(`${error.message} It is right with new inputs, so ${advice}.`);
  }
}

export function expectOutputs(
  target: Target,
  outputs: readonly Tensor[],
  checked: PassedCase,
  when: string,
): Promise<void> {
  return expectResults(target, outputs, checked, (i) => `${when}, output ${i} of ${checked.call.op}`);
}

/** Checks that the device still stores values and runs ops. All are started before any is awaited. */
export async function expectWorking(
  harness: Harness,
  target: Target,
  { calls }: KnownCases,
  when: string,
): Promise<void> {
  const probe = probeFor(harness);
  await Promise.all([
    expectHolds(target, `${when}, a tensor`, target.put(probe), probe),
    ...calls.map(async (checked) => expectOutputs(target, target.run(checked.call), checked, when)),
  ]);
}

const aliasing: Behaviour = async (harness) => {
  const [probe, other] = [probeFor(harness), probeFor(harness, 1)];
  const { dtype, shape, data } = valuesOf(probe);
  const overwrite = (array: unknown[]): void => array.forEach((_, i) => (array[i] = other.pattern[0]));
  const tensor = harness.ctx.tensor(data, { dtype: dtype as ValueType, shape, device: harness.name });
  overwrite(data as unknown[]);
  await expectHolds(harness, "after the caller's array changed, the tensor that was made from it", tensor, probe);
  for (const part of await harness.read(tensor)) overwrite(part.data as unknown[]);
  await expectHolds(harness, 'after the result of a read changed, the tensor', tensor, probe);
};

const adoption: Behaviour = async (harness, { calls }) => {
  const inputs = [probeFor(harness), ...calls.flatMap(({ call }) => call.inputs)];
  for (const input of inputs.filter(({ dtype }) => dtype !== 'string')) {
    const { dtype, shape, data } = valuesOf(input);
    const memory = (isNarrow(dtype) ? encodeData(dtype, data as Float32Array) : data) as NumericData;
    const tensor = harness.ctx.adopt(memory, { dtype: dtype as ValueType, shape, device: harness.name });
    await expectHolds(harness, 'an adopted tensor', tensor, input);
    tensor.dispose();
    await harness.ctx.sync();
    const values = { dtype, shape, data: decodeData(dtype, memory) };
    expectSame("after its tensor was disposed, the caller's adopted array", values, valuesOf(input));
  }
};

const liveTensors: Behaviour = async (harness, { kernels }) => {
  const probes = range(8).map((shift) => probeFor(harness, shift));
  const stored = probes.map((probe) => harness.put(probe));
  const results = kernels.map(({ call }) => harness.run(call));
  // Each op again on other values, to overwrite any buffer that it keeps for its results. Reversed coordinates may be
  // out of range, so the op is free to refuse them.
  for (const { call } of kernels) {
    const inputs = call.inputs.map((x) => (x.host ? x : { ...x, pattern: x.pattern.toReversed() }));
    await failureOf(harness, () => harness.run({ ...call, inputs }));
  }
  await Promise.all([
    ...stored.map((tensor, i) => expectHolds(harness, `among other live tensors, tensor ${i}`, tensor, probes[i])),
    ...kernels.map((checked, i) => expectOutputs(harness, results[i], checked, 'after later ops')),
  ]);
};

const reshape = (tensor: Tensor, shape: Shape): Tensor =>
  tensor.context.execute('Reshape', [tensor, Int32Array.from(shape)])[0];

const views: Behaviour = async (harness, { kernels }) => {
  const probe = probeFor(harness);
  const shape = probe.shape.toReversed();
  await expectHolds(harness, 'a reshaped tensor', reshape(harness.put(probe), shape), { ...probe, shape });
  for (const checked of kernels) {
    const inputs = checked.call.inputs.map((input) =>
      input.host
        ? harness.put(input)
        : reshape(harness.put({ ...input, shape: [1, sizeOf(input.shape)] }), input.shape),
    );
    const expectation = expectOutputs(harness, harness.execute(checked.call, inputs), checked, 'with reshaped inputs');
    await advising(harness, checked, 'take shapes from the op, not from the payload', expectation);
  }
};

/** Gives a kernel one payload under two shapes, in case it caches by payload alone, as it might packed weights. */
const caches: Behaviour = async (harness, { kernels }) => {
  for (const checked of kernels) {
    const transposed = transposedCases(checked.call);
    if (transposed.size === 0) continue;
    const inputs = checked.call.inputs.map((input) => harness.put(input));
    // Only the call after these is judged, so the op is free to refuse them.
    for (const [shared, call] of transposed) {
      const operands = call.inputs.map((input, i) =>
        i === shared ? reshape(inputs[i], input.shape) : harness.put(input),
      );
      await failureOf(harness, () => harness.execute(call, operands));
    }
    const when = 'after its inputs came under other shapes';
    const expectation = expectOutputs(harness, harness.execute(checked.call, inputs), checked, when);
    await advising(harness, checked, 'cache by payload and shape, not by payload alone', expectation);
  }
};

const release: Behaviour = async (harness, { kernels }) => {
  const probe = probeFor(harness);
  const [first, twin] = [harness.put(probe), harness.put(probe)];
  first.dispose();
  harness.put(probeFor(harness, 1));
  await expectHolds(harness, 'after an equal tensor was released, a tensor', twin, probe);
  for (const checked of kernels) {
    const inputs = checked.call.inputs.map((input) => harness.put(input));
    const [dropped, kept] = [harness.execute(checked.call, inputs), harness.execute(checked.call, inputs)];
    await harness.ctx.sync();
    disposeAll([...inputs, ...dropped]);
    // Whatever was freed too early is now taken and overwritten.
    for (const input of checked.call.inputs) harness.put({ ...input, pattern: input.pattern.toReversed() });
    await expectOutputs(harness, kept, checked, 'after its inputs and an equal result were released');
  }
};

/** A device with a queue has to keep each read and release behind the ops that came before it. */
const order: Behaviour = async (harness, { calls }) => {
  const feedsItself = ({ call: { inputs, elementwise }, expected: [output] }: PassedCase): boolean =>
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

  const queued = range(4).flatMap(() => calls.map((checked) => ({ checked, outputs: start(checked.call) })));
  await Promise.all(queued.toReversed().map(({ checked, outputs }) => expectOutputs(harness, outputs, checked, when)));

  for (const checked of calls.filter(feedsItself)) {
    let [awaited] = start(checked.call);
    for (let i = 0; i < 3; i++) {
      await awaited.ready();
      [awaited] = step(checked.call, awaited);
    }
    const expected = (await harness.read(awaited)).slice(0, 1);
    const unawaited = range(3).reduce(([tensor]) => step(checked.call, tensor), start(checked.call));
    await expectOutputs(harness, unawaited.slice(0, 1), { ...checked, expected }, `${when}, in a chain`);
  }
};

const variables: Behaviour = async (harness) => {
  const [before, after] = [probeFor(harness), probeFor(harness, 1)];
  using held = harness.variable(before);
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
export async function expectNoGrowth(harness: Harness, advice: string, work: () => Promise<void>): Promise<void> {
  const rounds: Record<string, number>[] = [];
  for (let round = 0; round < 4; round++) {
    await harness.tidy(work);
    await harness.ctx.sync();
    rounds.push(usageOf(harness));
  }
  for (const name in rounds[0]) {
    const figures = rounds.map((usage) => usage[name]);
    if (figures.some((figure, i) => i > 0 && !(figure > figures[i - 1]))) continue;
    throw new CheckError(
      `${name} grew with each round of the same work, all of it disposed: ${figures.join(', ')}. ` +
        `${advice} A running count is named total... or peak....`,
    );
  }
}

const leaks: Behaviour = (harness, { kernels, failing: [failing] }) =>
  expectNoGrowth(harness, 'Free each payload in release, and each temporary in its op.', async () => {
    await harness.readAll([harness.put(probeFor(harness)), ...kernels.flatMap(({ call }) => harness.run(call))]);
    if (failing) await failureOf(harness, () => harness.run(failing));
  });

const errors: Behaviour = async (harness, known) => {
  const { ctx } = harness;
  const probe = probeFor(harness);
  const unrelated = harness.put(probe);
  const [failing] = known.failing;
  if (failing) await failureOf(harness, () => harness.run(failing));
  if (harness.audit.device.kind !== 'custom') {
    const poisoned = ctx.device(HOST_CPU, () => ctx.execute('GatherV2', [harness.put(probe, HOST_CPU), 99, 0])[0]);
    const failure = await failureOf(harness, () => [poisoned.to(harness.name)]);
    if (!failure) throw new CheckError('a tensor that had failed on CPU:0 could be read from the device.');
  }
  await expectHolds(harness, 'after an op failed, an unrelated tensor', unrelated, probe);
  await expectWorking(harness, harness, known, 'after an op failed');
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

/** @param more Further checks of the same kind, by name. */
export function behaviourChecks(known: KnownCases, more: Record<string, Behaviour>): Check[] {
  return Object.entries({ ...BEHAVIOURS, ...more }).map(([name, behaviour]) => ({
    id: `behaviour/${name}`,
    run: (harness) => harness.tidy(() => unlessStorageFails(harness, [probeFor(harness)], behaviour(harness, known))),
  }));
}
