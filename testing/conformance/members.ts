// Checks on the optional members of a device that no op reaches, and on the promises that its flags make.
import { inspect } from 'node:util';
import {
  decodeData,
  StatusError,
  type PhysicalDevice,
  type Tensor,
  type TensorData,
  type TensorSpec,
} from '../../sdk/index.js';
import { expectOutputs, expectWorking, numberTypeOf, wholeNumbers, type Behaviour } from './behaviour.js';
import { valuesOf, type Case } from './cases.js';
import { CheckError, expectSame } from './compare.js';
import type { Harness } from './harness.js';
import type { PassedCase } from './ops.js';
import { expectHolds, probeFor, probeOf, storedTypes } from './storage.js';

const failureIn = (waiting: Promise<unknown>): Promise<unknown> =>
  waiting.then(
    () => undefined,
    (error: unknown) => error,
  );

/** An eager update donates the variable's value, unless something else still sees it. */
const updates: Behaviour = async (harness) => {
  const dtype = numberTypeOf(harness)!;
  const [start, step] = [wholeNumbers(dtype, 0), wholeNumbers(dtype, 1)];
  const after = (steps: number) => ({
    ...start,
    pattern: start.pattern.map((x, i) => (x as number) + steps * (step.pattern[i] as number)),
  });
  using variable = harness.variable(start);
  const increment = harness.put(step);
  variable.assignAdd(increment);
  variable.assignAdd(increment);
  const snapshot = variable.read();
  variable.assignSub(increment);
  const read = variable.read();
  const reading = expectHolds(harness, 'with an update right after it, a read of a variable', read, after(1));
  read.dispose();
  for (let i = 0; i < 2; i++) variable.assignSub(increment);
  await reading;
  await expectHolds(
    harness,
    'after a later update, a snapshot of a variable, which was not donated,',
    snapshot,
    after(2),
  );
  await expectHolds(harness, 'after updates, their increment, which was not donated,', increment, step);
  await expectHolds(harness, 'after updates that could be done in place, the variable', variable.read(), after(-1));
};

/** Nothing reads a result before `sync`, so only the device can have told the SDK of the failure. */
async function expectLateFailure(
  harness: Harness,
  start: () => Tensor[],
  what: string,
  passed: readonly PassedCase[],
): Promise<void> {
  let outputs: Tensor[];
  try {
    outputs = start();
  } catch (error) {
    // A custom device may fail at once.
    if (error instanceof StatusError) return;
    throw error;
  }
  const takes = ({ call, native }: PassedCase): boolean =>
    native &&
    call.elementwise &&
    call.inputs.length > 0 &&
    call.inputs.every(({ dtype }) => dtype === outputs[0]?.dtype);
  const next = passed.find(takes)?.call;
  const derived = next
    ? harness.execute(
        next,
        next.inputs.map(() => outputs[0]),
      )
    : [];
  if (!(await failureIn(harness.ctx.sync())))
    throw new CheckError(
      `${what} got bad data and nothing read its result, but ctx.sync() resolved. Pass a late failure to host.fail.`,
    );
  for (const output of outputs) {
    if (!(await failureIn(output.ready())))
      throw new CheckError(`after ${what} had failed, ready() of its result resolved.`);
    if (!(await failureIn(harness.read(output))))
      throw new CheckError(`after ${what} had failed, its result could be read.`);
  }
  for (const output of derived) {
    if (!(await failureIn(harness.read(output))))
      throw new CheckError(
        `after ${what} had failed, the ${next!.op} of its result could be read. A failure must reach what is computed from it.`,
      );
  }
  await failureIn(harness.ctx.sync());
}

const lateFailures: Behaviour = async (harness, { failing, passed }) => {
  const traced = (call: Case): Tensor[] => {
    const inputs = call.inputs.map((input) => harness.put(input));
    const argumentsOf = (tensors: readonly Tensor[]) => tensors.filter((_, i) => !call.inputs[i].host);
    using f = harness.ctx.fn((args: Tensor[]) => {
      const rest = [...args];
      return harness.execute(
        call,
        inputs.map((input, i) => (call.inputs[i].host ? input : rest.shift()!)),
      );
    });
    return f(argumentsOf(inputs));
  };
  for (const call of failing) {
    await expectLateFailure(harness, () => harness.run(call), call.op, passed);
    if (harness.audit.device.compile)
      await expectLateFailure(harness, () => traced(call), `a compiled ${call.op}`, passed);
  }
};

/** Uploads, ops, reads and releases, all under way at once. */
const independentCopies: Behaviour = async (harness, { calls }) => {
  const [dtype] = storedTypes(harness);
  const when = 'with other copies under way';
  const waits = [9001, 70, 4099, 1, 70, 9001].flatMap((length, shift) => {
    const probe = probeOf(harness, dtype, [length], shift);
    const tensor = harness.put(probe);
    const results = calls.map(({ call }) => harness.run(call));
    const reads = [
      expectHolds(harness, `${when}, a tensor`, tensor, probe),
      ...calls.map((checked, i) => expectOutputs(harness, results[i], checked, when)),
    ];
    for (const each of [tensor, ...results.flat()]) each.dispose();
    return reads;
  });
  await Promise.all(waits);
};

/** Reads a tensor, and gives what the device's own `copyOut` got and gave. */
async function lastRead(harness: Harness, tensor: Tensor): Promise<{ payload: unknown; data: TensorData }> {
  await harness.read(tensor);
  const { payload, result } = harness.audit.lastCopyOut!;
  return { payload, data: (await result) as TensorData };
}

/** With either flag the SDK goes on using what `copyOut` gave, while the device does other work. */
const lentMemory: Behaviour = async (harness, known) => {
  const probe = probeFor(harness);
  const { dtype, shape } = probe;
  const { hostMemory } = harness.audit.device as PhysicalDevice;
  const tensor = harness.put(probe);
  const { data } = await lastRead(harness, tensor);
  if (!hostMemory) tensor.dispose();
  await harness.read(harness.put(probeFor(harness, 1)));
  for (const { call } of known.calls) await harness.readAll(harness.run(call));
  const flag = hostMemory ? 'hostMemory' : 'separateMemory';
  expectSame(
    `the device has ${flag}, but after later reads the array that copyOut gave`,
    { dtype, shape, data: decodeData(dtype, data) },
    valuesOf(probe),
  );
};

const eviction: Behaviour = async (harness, { calls }) => {
  const offer = async (tensor: Tensor): Promise<void> => {
    const before = harness.audit.lastCopyOut;
    const { payload } = await lastRead(harness, tensor);
    await harness.ctx.sync();
    // The SDK answers some reads itself.
    if (harness.audit.lastCopyOut === before) return;
    const { dtype, shape }: TensorSpec = tensor;
    (harness.audit.device as PhysicalDevice).mayEvict!([{ dtype, shape, payload }]);
  };
  const probe = probeFor(harness);
  const [tensor, unused] = [harness.put(probe), harness.put(probe)];
  await offer(tensor);
  await offer(unused);
  unused.dispose();
  for (const checked of calls) {
    const inputs = checked.call.inputs.map((input) => harness.put(input));
    for (const [i, input] of inputs.entries()) if (!checked.call.inputs[i].host) await offer(input);
    await expectOutputs(
      harness,
      harness.execute(checked.call, inputs),
      checked,
      'with inputs that mayEvict was told of',
    );
  }
  await expectHolds(harness, 'a tensor that mayEvict was told of', tensor, probe);
};

const clearCaches: Behaviour = async (harness, known) => {
  const probe = probeFor(harness);
  const tensor = harness.put(probe);
  const results = known.calls.map(({ call }) => harness.run(call));
  await harness.ctx.clearCaches();
  const when = 'after ctx.clearCaches()';
  await expectHolds(harness, `${when}, an earlier tensor`, tensor, probe);
  for (const [i, checked] of known.calls.entries()) await expectOutputs(harness, results[i], checked, when);
  await expectWorking(harness, harness, known, when);
};

const summary: Behaviour = async (harness) => {
  const { payload } = await lastRead(harness, harness.put(probeFor(harness)));
  const text: unknown = harness.audit.device.summary!(payload, harness.deviceHost);
  if (typeof text !== 'string') throw new CheckError(`summary returned ${inspect(text)}. Return a string.`);
};

const load: Behaviour = async (harness, { calls }) => {
  for (const { call } of calls) harness.run(call);
  await harness.ctx.sync();
  const figure: unknown = (harness.audit.device as PhysicalDevice).load!();
  if (typeof figure === 'number' && figure <= 1) return;
  throw new CheckError(
    `after ctx.sync(), load returned ${inspect(figure)}. Return a number, at most 1 for an idle device.`,
  );
};

/** The checks that apply to this device, by name. */
export function memberBehaviours(harness: Harness): Record<string, Behaviour> {
  const device = harness.audit.device as PhysicalDevice;
  const isPhysical = harness.audit.device.kind !== 'custom';
  return {
    ...(numberTypeOf(harness) && { updates }),
    'late-failures': lateFailures,
    'clear-caches': clearCaches,
    ...(device.independentCopies && { 'independent-copies': independentCopies }),
    ...((device.hostMemory || device.separateMemory) && { 'lent-memory': lentMemory }),
    ...(device.mayEvict && { eviction }),
    ...(isPhysical && device.summary && { summary }),
    ...(isPhysical && device.load && { load }),
  };
}
