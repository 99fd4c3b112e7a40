// Checks on what passes directly between devices of one family: copies, loans and collectives.
import {
  isFloat,
  sizeOf,
  type Collective,
  type DeviceInput,
  type DType,
  type PhysicalDevice,
  type Reduction,
  type Shape,
  type Tensor,
} from '../../sdk/index.js';
import { numberTypeOf, wholeNumbers, type KnownCases } from './behaviour.js';
import { LARGE_LENGTH, valuesOf, type CaseInput } from './cases.js';
import { expectSame, NotApplicable } from './compare.js';
import { freeName, type Harness, type Target } from './harness.js';
import { expectResults } from './ops.js';
import { coarsestOf, defaultTolerance } from './precision.js';
import type { Check } from './runner.js';
import { expectHolds, probeOf, storedTypes } from './storage.js';

type Scenario = (harness: Harness, known: KnownCases) => Promise<void>;

const SHAPES: readonly Shape[] = [[], [0], [5, 14], [LARGE_LENGTH]];

async function expectCopies(harness: Harness, from: Target, to: Target, { calls }: KnownCases): Promise<void> {
  for (const [i, dtype] of storedTypes(harness).entries()) {
    for (const shape of i === 0 ? SHAPES : [[3, 23]]) {
      const [probe, other] = [probeOf(harness, dtype, shape), probeOf(harness, dtype, shape, 1)];
      const [kept, dropped] = [from.put(probe), from.put(probe)];
      const [spare, copy] = [kept.to(to.name), dropped.to(to.name)];
      for (const tensor of [dropped, spare]) tensor.dispose();
      // Whatever was freed too early is now taken and overwritten.
      for (const target of [from, to]) target.put(other);
      await expectHolds(to, `after its source was released, a ${dtype} copy from a peer`, copy, probe);
      await expectHolds(from, `after its copy on a peer was released, a ${dtype} tensor`, kept, probe);
      await expectHolds(from, `a ${dtype} tensor that went to a peer and back`, copy.to(from.name), probe);
    }
  }
  for (const checked of calls) {
    const copies = from.run(checked.call).map((result) => result.to(to.name));
    await expectResults(
      to,
      copies,
      checked,
      (i) => `copied to a peer without a wait, output ${i} of ${checked.call.op}`,
    );
  }
  const dtype = numberTypeOf(harness);
  if (!dtype) return;
  const probe = wholeNumbers(dtype, 1);
  using variable = from.variable(probe);
  const copy = harness.ctx.tidy(() => variable.read().to(to.name));
  variable.assignAdd(from.put(probe));
  await harness.ctx.sync();
  await expectHolds(to, 'after its source was updated, a copy from a peer', copy, probe);
}

const copies: Scenario = async (harness, known) => {
  const peer = await harness.addSibling();
  await harness.tidy(() => expectCopies(harness, harness, peer, known));
};

/** Makes the three calls of a loan as `workerDevice` would, but on this thread. */
const loans: Scenario = async (harness, known) => {
  const lenders = new Map<string, PhysicalDevice>();
  const addBorrower = async (): Promise<Target> => {
    const device = (await harness.another(freeName(harness.ctx, harness.name))) as PhysicalDevice;
    const copyFrom = async ({ dtype, shape, payload, device: source }: DeviceInput<unknown> & { device: string }) => {
      const lender = lenders.get(source)!.loans!;
      const loan = await lender.lend(payload);
      let receipt: unknown;
      try {
        const borrowed = await device.loans!.borrow(structuredClone(loan), { dtype, shape });
        receipt = structuredClone(borrowed.receipt);
        return borrowed.payload;
      } finally {
        await lender.reclaim(receipt);
      }
    };
    const handle = await harness.ctx.register(
      Object.create(device, { copyFrom: { value: copyFrom } }) as PhysicalDevice,
    );
    lenders.set(handle.name, device);
    return harness.through(handle);
  };
  const [from, to] = [await addBorrower(), await addBorrower()];
  await harness.tidy(() => expectCopies(harness, from, to, known));
};

const REDUCERS: Record<Reduction, (values: number[]) => number> = {
  sum: (values) => values.reduce((a, b) => a + b),
  mean: (values) => REDUCERS.sum(values) / values.length,
  product: (values) => values.reduce((a, b) => a * b),
  min: (values) => Math.min(...values),
  max: (values) => Math.max(...values),
};

function collectivesFor(dtype: DType, count: number): Collective[] {
  const reductions = (Object.keys(REDUCERS) as Reduction[]).filter((each) => each !== 'mean' || isFloat(dtype));
  return [
    ...reductions.map((reduction) => ({ kind: 'allReduce', reduction }) as const),
    { kind: 'allGather' },
    ...[0, count - 1].map((root) => ({ kind: 'broadcast', root }) as const),
  ];
}

function resultOf(collective: Collective, pieces: readonly CaseInput[]): CaseInput {
  const [{ dtype, shape, pattern }] = pieces;
  if (collective.kind === 'broadcast') return pieces[collective.root];
  if (collective.kind === 'allGather') {
    const stacked = pieces.flatMap((piece) => Array.from(valuesOf(piece).data as Float32Array));
    return { dtype, shape: [pieces.length, ...shape], pattern: stacked };
  }
  const reduce = (i: number): number =>
    REDUCERS[collective.reduction](pieces.map((piece) => piece.pattern[i] as number));
  return { dtype, shape, pattern: pattern.map((_, i) => reduce(i)) };
}

/** Whether the devices offered it. */
async function expectCollective(
  harness: Harness,
  peers: readonly Target[],
  collective: Collective,
  dtype: DType,
  shape: Shape,
): Promise<boolean> {
  const values = peers.map((_, k) => ({ ...wholeNumbers(dtype, k), shape }));
  const start = (pieces: readonly Tensor[]): Tensor[] | undefined => harness.deviceHost.collective(pieces, collective);
  const [kept, dropped] = [0, 1].map(() => peers.map((peer, k) => peer.put(values[k])));
  // An immediate offer holds only on idle devices. The second collective finds them busy with the first.
  await harness.ctx.sync();
  const rounds = [start(kept), start(dropped)].filter((results) => results !== undefined);
  try {
    for (const piece of dropped) piece.dispose();
    peers.forEach((peer, k) => peer.put(values.at(k - 1)!));
    const what = `${Object.values(collective).join(' ')} of ${dtype}[${shape.join()}] over ${peers.length} devices`;
    const isMean = collective.kind === 'allReduce' && collective.reduction === 'mean';
    const closeness = { tolerance: isMean ? defaultTolerance(coarsestOf([dtype], harness.precision), 'one') : 0 };
    const expected = valuesOf(resultOf(collective, values));
    for (const results of rounds) {
      for (const [k, peer] of peers.entries()) {
        for (const part of await peer.read(results[k]))
          expectSame(`after ${what}, the result on device ${k}`, part, expected, closeness);
        // The other results must not depend on this one.
        results[k].dispose();
      }
    }
    for (const [k, peer] of peers.entries())
      await expectHolds(peer, `after ${what}, the piece on device ${k}`, kept[k], values[k]);
  } finally {
    for (const result of rounds.flat()) result.dispose();
  }
  return rounds.length > 0;
}

const collectives: Scenario = async (harness) => {
  const all = [harness, await harness.addSibling(), await harness.addSibling()];
  const dtypes = (['float32', 'bfloat16', 'float16', 'float64', 'int32'] as const).filter((dtype) =>
    harness.stores(dtype),
  );
  const trials = dtypes.flatMap((dtype, i) =>
    (i === 0 ? SHAPES : [[3, 23]]).map((shape) => ({
      dtype,
      shape,
      peers: all.slice(0, sizeOf(shape) % 2 === 0 ? 2 : 3),
    })),
  );
  let offered = false;
  for (const { dtype, shape, peers } of trials) {
    for (const collective of collectivesFor(dtype, peers.length)) {
      await harness.tidy(async () => {
        if (await expectCollective(harness, peers, collective, dtype, shape)) offered = true;
      });
    }
  }
  if (!offered) throw new NotApplicable('the device declined every collective');
};

export function peerChecks(harness: Harness, known: KnownCases): Check[] {
  const device = harness.audit.device as PhysicalDevice;
  const scenarios = {
    ...(device.copyFrom && { copies }),
    ...(device.loans && { loans }),
    ...((device.collective ?? device.allReduce) && { collectives }),
  };
  return Object.entries(scenarios).map(([name, scenario]) => ({
    id: `peers/${name}`,
    spoilsHarness: true,
    run: (harness) => scenario(harness, known),
  }));
}
