// Runs the recorded op cases on a device.
import { isNarrow, StatusError, type Context, type HostTensor, type Tensor } from 'tensoryard';
import { upload } from '../ops/support.js';
import { mismatch, RECORDED_CASES, type RecordedCase } from './recorded.js';

export const RECORDED_OPS = [...new Set(RECORDED_CASES.map(({ op }) => op))];

export interface Target {
  name: string;
  /** The dtypes that it stores, if not all. The others stay on the host, as does a narrow one that `put` leaves there. */
  dtypes?: readonly string[];
  put(value: HostTensor): Tensor;
  /** Each must hold the recorded values. */
  partsOf(tensor: Tensor): Tensor[];
}

export function plain(ctx: Context, { name }: { name: string }): Target {
  return { name, put: (value) => upload(ctx, value, name), partsOf: (tensor) => [tensor] };
}

/** What is wrong with the results of one case. */
async function faultsOf(ctx: Context, target: Target, recorded: RecordedCase): Promise<string[]> {
  const faults: string[] = [];
  const compare = async (what: string, got: Tensor | null, want: HostTensor | null, signedZeros = false) => {
    if (!got || !want) return void (got === want || faults.push(`${what} is ${got ? 'not ' : ''}null`));
    const mayBeOnHost = isNarrow(got.dtype)
      ? target.put(want).device !== target.name
      : target.dtypes?.includes(got.dtype) === false;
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

/** What is wrong with the cases of one op, leaks included. */
export async function faultsOfOp(ctx: Context, target: Target, op: string, cases = RECORDED_CASES): Promise<string[]> {
  const faults: string[] = [];
  for (const recorded of cases.filter((each) => each.op === op)) {
    const before = ctx.memory().tensors;
    const found = await ctx.tidy(() => faultsOf(ctx, target, recorded)).catch((error) => [`threw ${error}`]);
    if (ctx.memory().tensors !== before) found.push(`leaked ${ctx.memory().tensors - before} tensors`);
    faults.push(...found.map((fault) => `${recorded.id} ${fault}`));
  }
  return faults;
}
