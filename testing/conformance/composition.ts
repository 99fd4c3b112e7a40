// Checks on a device beside others, and on its registration and shutdown. Each gets a context of its own.
import { parallelDevice } from '../../devices/parallel/index.js';
import { wrapDevice } from '../../sdk/index.js';
import { expectWorking, type KnownCases } from './behaviour.js';
import { HOST_CPU } from './cases.js';
import { CheckError } from './compare.js';
import { watchHandles } from './handles.js';
import { Harness } from './harness.js';
import type { Check } from './runner.js';
import { expectHolds, probeFor } from './storage.js';

type Scenario = (harness: Harness, known: KnownCases) => Promise<void>;

const wrapped: Scenario = async (harness, known) => {
  const inner = await harness.ctx.register(wrapDevice({ name: 'CONFORMANCE_WRAPPER:0', over: harness.name }));
  const outer = await harness.ctx.register(wrapDevice({ name: 'CONFORMANCE_WRAPPER:1', over: inner }));
  await harness.tidy(() => expectWorking(harness, harness.through(outer), known, 'under two wrappers'));
};

const parallel: Scenario = async (harness, known) => {
  const components = [harness, await harness.addSibling()].map(({ name }) => name);
  const group = await harness.ctx.register(parallelDevice({ name: 'CONFORMANCE_GROUP:0', components }));
  const target = harness.through(group);
  await harness.tidy(async () => {
    await expectWorking(harness, target, known, 'as a component of a parallel device');
    // The parts of a group inside a group cannot be copied to one another.
    if (!harness.stores('float32') || harness.deviceHost.componentsOf(harness.name).length > 0) return;
    const times = (k: number) => ({ dtype: 'float32', shape: [5, 14], pattern: [k, 2 * k, 3 * k] }) as const;
    const packed = group.pack([harness.put(times(1), HOST_CPU), harness.put(times(10), HOST_CPU)]);
    await expectHolds(target, 'the result of allReduce', group.allReduce(packed), times(11));
  });
};

const instances: Scenario = async (harness, known) => {
  const other = await harness.addSibling();
  const [mine, theirs] = [probeFor(harness), probeFor(harness, 1)];
  await harness.tidy(async () => {
    const [kept, source] = [harness.put(mine), other.put(theirs)];
    await expectHolds(harness, 'beside a second device from the same factory, a tensor', kept, mine);
    const copy = harness.audit.device.kind === 'custom' ? harness.put(theirs) : source.to(harness.name);
    source.dispose();
    await expectWorking(harness, other, known, 'on a second device from the same factory');
    await expectHolds(harness, 'after its source on the second device was released, a copy', copy, theirs);
    await harness.ctx.unregister(other.name);
    const when = 'after a second device from the same factory was disposed';
    await expectHolds(harness, `${when}, a tensor`, kept, mine);
    await expectWorking(harness, harness, known, when);
  });
};

/** When registration fails, `dispose` is called without `open` before it. */
const refusal: Scenario = async (harness, known) => {
  const unopened = await harness.another(harness.name);
  try {
    await unopened.dispose?.();
  } catch (thrown) {
    throw new CheckError(`on a device that was never opened, dispose threw: ${String(thrown)}`);
  }
  await harness.tidy(() => expectWorking(harness, harness, known, 'after a second device was disposed unopened'));
};

const replacement: Scenario = async (harness, known) => {
  harness.put(probeFor(harness));
  await harness.ctx.unregister(harness.name, { timeoutMs: harness.options.timeoutMs });
  await harness.ctx.register(await harness.another(harness.name));
  await harness.tidy(() => expectWorking(harness, harness, known, 'on a replacement under the same name'));
};

const shutdown: Scenario = async ({ options }, { calls }) => {
  const left = await watchHandles(Math.min(options.timeoutMs / 2, 2000), async () => {
    const harness = await Harness.open(options);
    try {
      await harness.put(probeFor(harness)).ready();
      for (const { call } of calls) harness.run(call);
    } finally {
      // With live tensors and queued work.
      await harness.ctx.close({ timeoutMs: options.timeoutMs });
    }
  });
  if (left.length === 0) return;
  throw new CheckError(`after dispose, these still keep the process alive: ${left.join(', ')}. Stop them in dispose.`);
};

export function compositionChecks(known: KnownCases): Check[] {
  return Object.entries({ wrapped, parallel, instances, refusal, replacement, shutdown }).map(([name, scenario]) => ({
    id: `behaviour/${name}`,
    spoilsHarness: true,
    run: (harness) => scenario(harness, known),
  }));
}
