// Checks on a device among others, and on the ends of its life. Each gets a context of its own.
import { parallelDevice } from '../../devices/parallel/index.js';
import { wrapDevice } from '../../sdk/index.js';
import { expectWorking, type Evidence } from './behaviour.js';
import { Finding } from './compare.js';
import { watchHandles } from './handles.js';
import { freeName, HOST, Rig } from './rig.js';
import type { Check } from './runner.js';
import { expectHolds, probeFor } from './storage.js';

type Scenario = (rig: Rig, evidence: Evidence) => Promise<void>;

/** A second device from the factory, under an index that is free. */
async function addSibling(rig: Rig): Promise<{ readonly name: string }> {
  return rig.ctx.register(await rig.another(freeName(rig.ctx, rig.name)));
}

const wrapped: Scenario = async (rig, evidence) => {
  const inner = await rig.ctx.register(wrapDevice({ name: 'CONFORMANCE_WRAPPER:0', over: rig.name }));
  const outer = await rig.ctx.register(wrapDevice({ name: 'CONFORMANCE_WRAPPER:1', over: inner }));
  await rig.tidy(() => expectWorking(rig, rig.through(outer), evidence, 'under two wrappers'));
};

const parallel: Scenario = async (rig, evidence) => {
  const components = [rig.name, await addSibling(rig)];
  const group = await rig.ctx.register(parallelDevice({ name: 'CONFORMANCE_GROUP:0', components }));
  const target = rig.through(group);
  await rig.tidy(async () => {
    await expectWorking(rig, target, evidence, 'as a component of a parallel device');
    // The parts of a group inside a group cannot be copied to one another.
    if (!rig.stores('float32') || rig.host.componentsOf(rig.name).length > 0) return;
    const times = (k: number) => ({ dtype: 'float32', shape: [5, 14], pattern: [k, 2 * k, 3 * k] }) as const;
    const packed = group.pack([rig.put(times(1), HOST), rig.put(times(10), HOST)]);
    await expectHolds(target, 'the result of allReduce', group.allReduce(packed), times(11));
  });
};

const instances: Scenario = async (rig, evidence) => {
  const sibling = await addSibling(rig);
  const other = rig.through(sibling);
  const [mine, theirs] = [probeFor(rig), probeFor(rig, 1)];
  await rig.tidy(async () => {
    const [kept, source] = [rig.put(mine), other.put(theirs)];
    await expectHolds(rig, 'beside a second device from the same factory, a tensor', kept, mine);
    const copy = rig.audit.device.kind === 'custom' ? rig.put(theirs) : source.to(rig.name);
    source.dispose();
    await expectWorking(rig, other, evidence, 'on a second device from the same factory');
    await expectHolds(rig, 'after its source on the second device was released, a copy', copy, theirs);
    await rig.ctx.unregister(sibling);
    const when = 'devices must share no state. After a second one was disposed';
    await expectHolds(rig, `${when}, a tensor`, kept, mine);
    await expectWorking(rig, rig, evidence, when);
  });
};

/** When registration fails, `dispose` is called without `open` before it. */
const refusal: Scenario = async (rig, evidence) => {
  const unopened = await rig.another(rig.name);
  try {
    await unopened.dispose?.();
  } catch (thrown) {
    throw new Finding(`dispose must also work on a device that was never opened, but it threw: ${String(thrown)}`);
  }
  await rig.tidy(() => expectWorking(rig, rig, evidence, 'after a second device was disposed unopened'));
};

const replacement: Scenario = async (rig, evidence) => {
  rig.put(probeFor(rig));
  await rig.ctx.unregister(rig.name, { timeoutMs: rig.options.timeoutMs });
  await rig.ctx.register(await rig.another(rig.name));
  await rig.tidy(() => expectWorking(rig, rig, evidence, 'on a replacement under the same name'));
};

const shutdown: Scenario = async ({ options }, { calls }) => {
  const left = await watchHandles(Math.min(options.timeoutMs / 2, 2000), async () => {
    const rig = await Rig.open(options);
    try {
      await rig.put(probeFor(rig)).ready();
      for (const { call } of calls) rig.run(call);
    } finally {
      // With live tensors and queued work.
      await rig.ctx.close({ timeoutMs: options.timeoutMs });
    }
  });
  if (left.length === 0) return;
  throw new Finding(`after dispose, these still keep the process alive: ${left.join(', ')}. Stop them in dispose.`);
};

export function compositionChecks(evidence: Evidence): Check[] {
  return Object.entries({ wrapped, parallel, instances, refusal, replacement, shutdown }).map(([name, scenario]) => ({
    id: `behaviour/${name}`,
    spoilsRig: true,
    run: (rig) => scenario(rig, evidence),
  }));
}
