// Every recorded case, on every kind of device: values, gradients and refusals, with no tensor left behind.
import { createContext, PRIMITIVE_OPS, StatusError, type Context, type HostTensor, type Tensor } from 'tensoryard';
import { loggingDevice } from 'tensoryard/devices/logging';
import { parallelDevice } from 'tensoryard/devices/parallel';
import { webgpuDevice } from 'tensoryard/devices/webgpu';
import { afterAll, beforeAll, describe, expect, test } from 'vitest';
import { HAS_BLAS } from '../blas/support.js';
import { referenceDevice, upload } from '../ops/support.js';
import { HAS_GPU } from '../support/gpu.js';
import { mismatch, RECORDED_CASES, type RecordedCase } from './recorded.js';

interface Target {
  name: string;
  /** The dtypes that it stores, if not all. The others stay on the host. */
  dtypes?: readonly string[];
  put(value: HostTensor): Tensor;
  /** Each must hold the recorded values. */
  partsOf(tensor: Tensor): Tensor[];
}

function plain(ctx: Context, { name }: { name: string }): Target {
  return { name, put: (value) => upload(ctx, value, name), partsOf: (tensor) => [tensor] };
}

const WITH_BLAS = 'a CPU device with a native BLAS';

const TARGETS: Record<string, (ctx: Context) => Promise<Target>> = {
  'the reference kernels': async (ctx) => plain(ctx, await ctx.register(referenceDevice('REFERENCE:0'))),
  'the primitives and decompositions': async (ctx) =>
    plain(ctx, await ctx.register(referenceDevice('PRIMITIVE:0', (op) => PRIMITIVE_OPS.includes(op)))),
  'a CPU device': async (ctx) => plain(ctx, ctx.listDevices()[1]),
  ...(HAS_BLAS && { [WITH_BLAS]: async (ctx) => plain(ctx, ctx.listDevices()[1]) }),
  ...(HAS_GPU && {
    async 'a WebGPU device'(ctx) {
      const device = await webgpuDevice();
      return { ...plain(ctx, await ctx.register(device)), dtypes: device.dtypes };
    },
  }),
  'the logging device': async (ctx) =>
    plain(ctx, await ctx.register(loggingDevice({ name: 'LOG:0', over: 'CPU:0', sink() {} }))),
  async 'a parallel device'(ctx) {
    const components = ['CPU:0', 'CPU:1'];
    const device = await ctx.register(parallelDevice({ name: 'PARALLEL:0', components }));
    return {
      name: device.name,
      put: (value) => device.pack(components.map((component) => upload(ctx, value, component))),
      partsOf: (tensor) => device.unpack(tensor),
    };
  },
};

/** What is wrong with the results of one case. */
async function faultsOf(ctx: Context, target: Target, recorded: RecordedCase): Promise<string[]> {
  const faults: string[] = [];
  const compare = async (what: string, got: Tensor | null, want: HostTensor | null, signedZeros = false) => {
    if (!got || !want) return void (got === want || faults.push(`${what} is ${got ? 'not ' : ''}null`));
    const mayBeOnHost = target.dtypes?.includes(got.dtype) === false;
    if (got.device !== target.name && !(mayBeOnHost && got.device === ctx.listDevices()[0].name))
      faults.push(`${what} is on ${got.device}`);
    for (const part of target.partsOf(got)) {
      const fault = mismatch(
        { dtype: part.dtype, shape: part.shape, data: await part.data() },
        want,
        recorded,
        signedZeros,
      );
      if (fault) faults.push(`${what}: ${fault}`);
    }
  };

  const [inputs, tape] = [recorded.inputs.map(target.put), ctx.tape()];
  if (recorded.grad) inputs.forEach((input) => tape.watch(input));
  const run = () => tape.record(() => ctx.device(target.name, () => ctx.execute(recorded.op, inputs, recorded.attrs)));

  if (!recorded.outputs) {
    try {
      for (const part of run().flatMap(target.partsOf)) await part.data();
      return ['was not refused'];
    } catch (error) {
      return error instanceof StatusError && error.code === recorded.error ? [] : [`was refused with ${error}`];
    }
  }
  const outputs = run();
  if (outputs.length !== recorded.outputs.length && recorded.op !== 'FusedBatchNormV3')
    faults.push(`has ${outputs.length} outputs`);
  for (const [i, want] of recorded.outputs.entries())
    await compare(`output ${i}`, outputs[i], want, recorded.rtol === 0);

  if (recorded.grad) {
    const seeded = recorded.grad.upstream.flatMap((seed, i) => (seed ? [[outputs[i], target.put(seed)]] : []));
    const gradients = tape.gradient(
      seeded.map(([output]) => output),
      inputs,
      { upstream: seeded.map(([, seed]) => seed) },
    );
    for (const [i, want] of recorded.grad.inputs.entries()) await compare(`gradient ${i}`, gradients[i], want);
  }
  return faults;
}

describe.each(Object.keys(TARGETS))('on %s', (kind) => {
  let ctx: Context;
  let target: Target;
  beforeAll(async () => {
    ctx = await createContext({ cpus: 2, blas: kind === WITH_BLAS && { everySize: true } });
    target = await TARGETS[kind](ctx);
  });
  afterAll(() => ctx.close());

  test.each([...new Set(RECORDED_CASES.map(({ op }) => op))])('%s', async (op) => {
    const faults: string[] = [];
    for (const recorded of RECORDED_CASES.filter((each) => each.op === op)) {
      const before = ctx.memory().tensors;
      const found = await ctx.tidy(() => faultsOf(ctx, target, recorded)).catch((error) => [`threw ${error}`]);
      if (ctx.memory().tensors !== before) found.push(`leaked ${ctx.memory().tensors - before} tensors`);
      faults.push(...found.map((fault) => `${recorded.id} ${fault}`));
    }
    expect(faults).toEqual([]);
  });
});
