// Tries a device on the ops of one program, such as a model: how it would run each, and whether it gives the host's results.
import {
  ALL_TYPES,
  checkOptions,
  checkValue,
  formatSpec,
  option,
  statusOf,
  wrapDevice,
  type Attrs,
  type Context,
  type DeviceRef,
  type Explanation,
  type HostTensor,
  type Precision,
  type Tensor,
} from '../../sdk/index.js';
import { CONTEXT } from '../rules.js';
import { expectSame } from './compare.js';
import { coarsestOf, defaultTolerance } from './precision.js';

export interface CheckProgramOptions {
  /** The error allowed in one op's floats, relative to its largest. Default: 1e-4, or more for 16-bit floats. */
  readonly tolerance?: number;
  /** What the device really keeps of each float dtype, as its `precision` says. */
  readonly precision?: Precision;
}

/** The calls of one op that the device treats alike. */
export interface ProgramOp {
  readonly op: string;
  readonly by: 'native' | 'decomposed' | 'fallback';
  /** The ops that a decomposition is made of, or why the device declined. */
  readonly detail: string;
  readonly count: number;
}

export interface ProgramReport {
  /** In the order of their first calls. Ops that the SDK does itself, such as Reshape, are left out. */
  readonly ops: readonly ProgramOp[];
  /** The first op whose result differs, or else how the whole program's does. */
  readonly difference?: { readonly op?: string; readonly message: string };
}

interface Call {
  readonly name: string;
  readonly attrs: Attrs;
  readonly inputs: readonly Tensor[];
  readonly outputs: readonly Tensor[];
}

const HOST = 'CPU:0';
/** A model's sums are far longer than those of the kit's cases. */
const MIN_TOLERANCE = 1e-4;
/** Rounding errors add up from op to op. */
const WHOLE_PROGRAM_FACTOR = 10;

/** Runs the program on the host, and keeps each op with its values. */
async function callsOf(ctx: Context, program: () => readonly Tensor[], calls: Call[]): Promise<void> {
  const recorder = await ctx.register(
    wrapDevice({
      name: 'RECORDER:0',
      over: HOST,
      dtypes: ALL_TYPES,
      takesComposites: true,
      execute(op, next, host) {
        const outputs = next(op);
        const kept = (tensors: readonly Tensor[]): Tensor[] => tensors.map((tensor) => host.retain(tensor));
        if (![...op.inputs, ...outputs].some(({ dtype }) => dtype === 'resource'))
          calls.push({ ...op, inputs: kept(op.inputs), outputs: kept(outputs) });
        return outputs;
      },
    }),
  );
  try {
    await ctx.tidy(() => Promise.all(ctx.device(recorder, program).map((result) => result.ready())));
  } finally {
    await ctx.unregister(recorder);
  }
}

function describe({ by, declined, children }: Explanation): Omit<ProgramOp, 'op' | 'count'> | undefined {
  if (declined) return { by: 'fallback', detail: declined.why };
  // A wrapper or a group is judged by what it leads to.
  if (by === 'custom' && children.length > 0)
    return children.map(describe).find((each) => each?.by === 'fallback') ?? describe(children[0]);
  if (by !== 'decomposition') return by === 'sdk' ? undefined : { by: 'native', detail: '' };
  return {
    by: 'decomposed',
    detail: [...new Set(children.filter((step) => step.by !== 'sdk').map(({ op }) => op))].join(', '),
  };
}

const valuesOf = async (tensor: Tensor): Promise<HostTensor> => ({
  dtype: tensor.dtype,
  shape: tensor.shape,
  data: await tensor.data(),
});

/** How the results of `run` on the device differ from `expected`, if they do. A failure counts. */
function differenceOf(
  ctx: Context,
  run: () => readonly Tensor[],
  expected: readonly Tensor[],
  tolerance: number,
): Promise<string | undefined> {
  return ctx.tidy(async () => {
    try {
      for (const [i, actual] of run().entries())
        expectSame(`output ${i}`, await valuesOf(actual), await valuesOf(expected[i]), { tolerance, byLargest: true });
      return undefined;
    } catch (error) {
      return statusOf(error).message;
    }
  });
}

/**
 * Gives the device each op with the host's inputs, so that the first difference is a fault of that op, and not drift from
 * earlier ones. If all agree, it runs the whole program there, which shows faults of a compiler.
 * @param program Issues ops on the scope's device, the same ones each time.
 */
export async function checkProgram(
  ctx: Context,
  device: DeviceRef,
  program: () => readonly Tensor[],
  options?: CheckProgramOptions,
): Promise<ProgramReport> {
  const where = 'checkProgram';
  checkValue(where, 'the first argument', ctx, CONTEXT);
  checkValue(where, 'the device', device, option.device);
  checkValue(where, 'the program', program, option.function);
  checkOptions(where, options, {
    tolerance: option.rule('a number that is not negative', (value) => typeof value === 'number' && value >= 0),
    precision: option.object,
  });
  const toleranceFor = (tensors: readonly Tensor[]): number =>
    options?.tolerance ??
    Math.max(
      MIN_TOLERANCE,
      defaultTolerance(
        coarsestOf(
          tensors.map(({ dtype }) => dtype),
          options?.precision ?? {},
        ),
        'several',
      ),
    );
  const [calls, ops] = [[] as Call[], new Map<string, ProgramOp>()];
  let difference: ProgramReport['difference'];
  try {
    await callsOf(ctx, program, calls);
    for (const [position, { name, attrs, inputs, outputs }] of calls.entries()) {
      const found = describe(ctx.device(device, () => ctx.explain(name, inputs, attrs)));
      const key = `${name} ${found?.by} ${found?.detail}`;
      if (found) ops.set(key, { op: name, ...found, count: (ops.get(key)?.count ?? 0) + 1 });
      if (difference || !found) continue;
      const how = await differenceOf(
        ctx,
        () => ctx.device(device, () => ctx.execute(name, inputs, attrs)),
        outputs,
        toleranceFor([...inputs, ...outputs]),
      );
      if (how)
        difference = {
          op: name,
          message: `${name}(${inputs.map(formatSpec).join(', ')}), op ${position + 1} of ${calls.length}: ${how}`,
        };
    }
    const tolerance = WHOLE_PROGRAM_FACTOR * toleranceFor(calls.flatMap(({ outputs }) => outputs));
    const how = difference
      ? undefined
      : await ctx.tidy(() =>
          differenceOf(ctx, () => ctx.device(device, program), ctx.device(HOST, program), tolerance),
        );
    return {
      ops: [...ops.values()],
      difference: how
        ? { message: `Each op agrees when it runs alone, but not the whole program: ${how}` }
        : difference,
    };
  } finally {
    for (const { inputs, outputs } of calls) for (const tensor of [...inputs, ...outputs]) tensor.dispose();
  }
}
