// `tensoryard check --model`: how a device would run a model's ops, and the first whose result differs from the CPU's.
import {
  createContext,
  formatSpec,
  invalid,
  isFloat,
  printable,
  printableLines,
  shortName,
  show,
  statusOf,
  type Context,
  type Device,
  type Eventually,
  type PhysicalDevice,
  type Tensor,
  type ValueType,
} from '../index.js';
import type { GraphInputInfo } from '../plugins/graphdef/index.js';
import { ones, randomNormal } from '../sdk/ops/index.js';
import { checkProgram, type ProgramReport } from '../testing/index.js';
import { openModel, type Model } from './model.js';
import { table } from './output.js';
import { readInputs } from './run-files.js';
import type { Settings } from './settings.js';

export interface ModelFlags {
  readonly model?: string;
  readonly input?: readonly string[];
  readonly tolerance?: number;
  readonly timeout?: number;
}

export interface ModelReport extends ProgramReport {
  readonly device: string;
  /** The dtype and shape of each. */
  readonly inputs: Readonly<Record<string, string>>;
}

/** Tried in turn for the dynamic axes after the first, until the model runs. The last suits a decoder, whose cache starts empty. */
const LENGTHS = [
  { floats: 32, others: 32 },
  { floats: 8, others: 8 },
  { floats: 1, others: 1 },
  { floats: 0, others: 8 },
];

/** Seeded floats, or ones, which are valid as tokens and as a mask. */
function sampleOf(
  ctx: Context,
  { name, dtype, shape }: GraphInputInfo,
  tried: (typeof LENGTHS)[number],
  seed: number,
): Tensor {
  if (!shape || dtype === 'string') throw invalid(`no values can be made up for ${show(name)}`);
  const length = isFloat(dtype as ValueType) ? tried.floats : tried.others;
  const lengths = Int32Array.from(shape, (stated, axis) => (stated >= 0 ? stated : axis === 0 ? 1 : length));
  return isFloat(dtype as ValueType)
    ? randomNormal(ctx, lengths, { seed, dtype: dtype as 'float32' })
    : ones(ctx, lengths, dtype as ValueType);
}

async function feedsFor(ctx: Context, model: Model, flags: ModelFlags): Promise<Record<string, Tensor>> {
  const given = Object.fromEntries(await readInputs(ctx, model, flags.input));
  const missing = model.inputs.filter(({ name, optional }) => !optional && !Object.hasOwn(given, name));
  const faults: string[] = [];
  for (const lengths of missing.length > 0 ? LENGTHS : []) {
    try {
      if (lengths.floats === 0 && missing.every(({ dtype }) => isFloat(dtype as ValueType))) break;
      const feeds = {
        ...given,
        ...Object.fromEntries(missing.map((input, i) => [input.name, sampleOf(ctx, input, lengths, i)])),
      };
      await ctx.tidy(async () => {
        const results = model.run(feeds, model.outputs);
        if (lengths.floats === 0 && results.some(({ shape }) => shape.includes(0))) throw invalid('a result is empty.');
        await Promise.all(results.map((result) => result.ready()));
      });
      return feeds;
    } catch (error) {
      if (statusOf(error).code === 'UNIMPLEMENTED') throw error;
      faults.push(statusOf(error).message);
    }
  }
  if (faults.length === 0) return given;
  throw invalid(
    `${flags.model} does not run on the CPU with made-up inputs (${faults[0]}). Give real ones with --input name=file.npy.`,
  );
}

export async function checkModel(
  factory: () => Eventually<Device>,
  flags: ModelFlags,
  settings: Settings,
): Promise<ModelReport> {
  await using ctx = await createContext({
    ...settings.context,
    fallback: true,
    timeoutMs: flags.timeout ?? settings.context.timeoutMs,
  });
  await settings.check.setup?.(ctx);
  const model = await openModel(ctx, flags.model!, 'clear');
  const feeds = await ctx.device('CPU:0', () => feedsFor(ctx, model, flags));
  const definition = await factory();
  const device = await ctx.register(definition);
  const precision = settings.check.precision ?? (definition as PhysicalDevice).precision;
  const report = await checkProgram(ctx, device, () => model.run(feeds, model.outputs), {
    tolerance: flags.tolerance,
    precision,
  });
  const inputs = Object.fromEntries(Object.entries(feeds).map(([name, feed]) => [name, formatSpec(feed)]));
  return { device: shortName(device.name), inputs, ...report };
}

export function formatModelReport({ device, inputs, ops, difference }: ModelReport): string {
  const kinds = ['native', 'decomposed', 'fallback'] as const;
  const [native, decomposed, fallback] = kinds.map((kind) =>
    ops.reduce((sum, { by, count }) => sum + (by === kind ? count : 0), 0),
  );
  const rows = kinds.flatMap((kind) =>
    ops.filter(({ by }) => by === kind).map(({ op, count, detail }) => [op, `${count}`, kind, printable(detail)]),
  );
  return [
    `Inputs: ${
      Object.entries(inputs)
        .map(([name, spec]) => `${printable(name)} ${spec}`)
        .join(', ') || 'none'
    }`,
    `${device} takes ${native} of the model's ${native + decomposed + fallback} ops. ${decomposed} decompose, and ${fallback} fall back to the CPU.`,
    '',
    table([['OP', 'COUNT', 'HOW', 'PIECES OR REASON'], ...rows]),
    '',
    difference
      ? `First difference from the CPU: ${printableLines(difference.message)}`
      : "Each op, and the whole model, gives the CPU's results.",
  ].join('\n');
}
