// Every recorded op case inside a traced function: values, gradients and refusals, with no tensor left behind.
import { createContext, StatusError, type Context, type HostTensor, type Tensor } from 'tensoryard';
import { afterAll, beforeAll, describe, expect, test } from 'vitest';
import { HAS_BLAS } from '../blas/support.js';
import { download, upload } from '../ops/support.js';
import { mismatch, RECORDED_CASES, type RecordedCase } from '../oracle/recorded.js';
import { keepBusy } from '../support/core.js';

/** Which inputs can be arguments. The others decide a shape, so they are captured. */
function feedable(ctx: Context, { op, attrs }: RecordedCase, inputs: Tensor[]): boolean[] {
  return inputs.map((input, i) => {
    using probe = ctx.fn((x: Tensor) => ctx.execute(op, inputs.with(i, x), attrs));
    try {
      probe.graph(input);
      return true;
    } catch (error) {
      return !String(error).includes('ctx.fn is tracing');
    }
  });
}

/** What is wrong with the results of one case. */
function faultsOf(ctx: Context, recorded: RecordedCase, queued: boolean): string[] {
  const given = recorded.inputs.map((input) => upload(ctx, input));
  const fed = feedable(ctx, recorded, given);
  using f = ctx.fn((args: (Tensor | null)[], upstream: (Tensor | null)[] | undefined) => {
    const [inputs, tape] = [args.map((arg, i) => arg ?? given[i]), ctx.tape()];
    if (upstream) inputs.forEach((input) => tape.watch(input));
    const outputs = tape.record(() => ctx.execute(recorded.op, inputs, recorded.attrs));
    const targets = outputs.filter((_, i) => upstream?.[i]);
    const seeds = upstream?.filter((seed) => seed !== null);
    return { outputs, gradients: seeds ? tape.gradient(targets, inputs, { upstream: seeds }) : [] };
  });
  const args = given.map((input, i) => (fed[i] ? input : null));
  const upstream = recorded.grad?.upstream.map((seed) => seed && upload(ctx, seed));
  const run = () => {
    f.graph(args, upstream);
    if (queued) keepBusy(ctx, 'CPU:0', 128);
    return f(args, upstream);
  };

  if (!recorded.outputs) {
    try {
      run().outputs.forEach(download);
      return ['was not refused'];
    } catch (error) {
      return error instanceof StatusError && error.code === recorded.error ? [] : [`was refused with ${error}`];
    }
  }
  const { outputs, gradients } = run();
  const compare = (what: string, got: Tensor | null, want: HostTensor | null, signedZeros = false): string[] => {
    if (!got || !want) return got === want ? [] : [`${what} is ${got ? 'not ' : ''}null`];
    const fault = mismatch(download(got), want, recorded, signedZeros);
    return fault ? [`${what}: ${fault}`] : [];
  };
  return [
    ...recorded.outputs.flatMap((want, i) => compare(`output ${i}`, outputs[i], want, recorded.rtol === 0)),
    ...(recorded.grad?.inputs ?? []).flatMap((want, i) => compare(`gradient ${i}`, gradients[i], want)),
  ];
}

describe.each([
  { name: 'on an idle CPU device', blas: false as const, queued: false },
  { name: "on a CPU device's thread", blas: false as const, queued: true },
  ...(HAS_BLAS ? [{ name: 'with a native BLAS', blas: { everySize: true }, queued: false }] : []),
])('$name', ({ blas, queued }) => {
  let ctx: Context;
  beforeAll(async () => void (ctx = await createContext({ threads: 1, blas })));
  afterAll(() => ctx.close());

  const names = [...new Set(RECORDED_CASES.map(({ op }) => op))];
  test.each(blas ? names.filter((op) => /MatMul|Conv/.test(op)) : names)('%s', (op) => {
    const faults = RECORDED_CASES.filter((each) => each.op === op).flatMap((recorded) => {
      const before = ctx.memory().tensors;
      const found = ctx.tidy(() => faultsOf(ctx, recorded, queued));
      if (ctx.memory().tensors !== before) found.push(`leaked ${ctx.memory().tensors - before} tensors`);
      return found.map((fault) => `${recorded.id} ${fault}`);
    });
    expect(faults).toEqual([]);
  });
});
