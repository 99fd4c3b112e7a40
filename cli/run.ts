// `tensoryard run`: runs an ONNX model or a frozen graph on .npy files.
import { join } from 'node:path';
import { inspect } from 'node:util';
import { shardedInference, type ParallelHandle } from '../devices/parallel/index.js';
import {
  createContext,
  formatSpec,
  invalid,
  printable,
  shortName,
  type Context,
  type Tensor,
  type TensorSpec,
} from '../index.js';
import { saveNpy } from '../plugins/checkpoint/index.js';
import { profiler } from '../plugins/profiler/index.js';
import { record, type PlacedOp } from '../testing/index.js';
import { openModel, type Model } from './model.js';
import { print, table } from './output.js';
import { deviceNames, openDevices, withCpus, type GpuKind } from './run-devices.js';
import { fileNamesOf, makeFolder, readInputs } from './run-files.js';
import { withSettings, type Settings, type SettingsFlags } from './settings.js';

export interface RunFlags extends SettingsFlags {
  readonly input?: readonly string[];
  readonly fetch?: readonly string[];
  readonly device?: readonly string[];
  readonly gpu?: GpuKind;
  readonly nodeDevices?: 'keep' | 'clear';
  readonly out?: string;
  readonly placement?: boolean;
  readonly trace?: string;
}

interface Result extends TensorSpec {
  readonly name: string;
  /** Where it was written; without `--out`, its first values instead. */
  readonly file?: string;
  readonly preview?: string;
}

/** The ops that have one name and were placed alike. */
interface PlacementRow {
  readonly op: string;
  readonly device: string;
  readonly by: string;
  readonly reason: string;
  count: number;
  bytesCopied: number;
}

interface Report {
  readonly outputs: readonly Result[];
  readonly placement?: readonly PlacementRow[];
}

const PREVIEW_LENGTH = 8;

function runSharded(mesh: ParallelHandle, graph: Model, feeds: [string, Tensor][], fetches: string[]): Tensor[] {
  const batch = feeds.filter(([, { shape }]) => shape.length > 0);
  if (batch.length === 0)
    throw invalid('A list of devices shares out a batch, but no --input has one. Name one device.');
  const scalars = feeds.filter((feed) => !batch.includes(feed)).map(([name, x]) => [name, mesh.replicate(x)] as const);
  const model = (...shards: Tensor[]): Tensor[] =>
    graph.run(Object.fromEntries([...scalars, ...batch.map(([name], i) => [name, shards[i]] as const)]), fetches);
  return shardedInference(mesh, model)(...batch.map(([, x]) => x));
}

function summarise(ops: readonly PlacedOp[]): PlacementRow[] {
  const rows = new Map<string, PlacementRow>();
  for (const { op, actual, by, reason, declined, bytesCopied } of ops) {
    const why = declined ? `${shortName(declined.device)} declined: ${declined.why}` : reason;
    const key = [op, actual, by, why].join('\n');
    const row = rows.get(key) ?? { op, device: shortName(actual), by, reason: why, count: 0, bytesCopied: 0 };
    rows.set(key, row);
    row.count++;
    row.bytesCopied += bytesCopied;
  }
  return [...rows.values()];
}

async function deliver(ctx: Context, name: string, tensor: Tensor, file: string | undefined): Promise<Result> {
  const { dtype, shape } = tensor;
  if (file !== undefined) return (await saveNpy(ctx, file, tensor), { name, dtype, shape, file });
  const data = await tensor.data();
  const show = (x: unknown): string =>
    typeof x === 'string'
      ? inspect(x)
      : String(data instanceof Float32Array ? Number((x as number).toPrecision(7)) : x);
  const first = Array.from(data.slice(0, PREVIEW_LENGTH) as ArrayLike<unknown>, show);
  return { name, dtype, shape, preview: [...first, ...(data.length > PREVIEW_LENGTH ? ['...'] : [])].join(' ') };
}

async function runGraph(path: string, flags: RunFlags, settings: Settings): Promise<Report> {
  const names = deviceNames(flags.device);
  await using ctx = await createContext(withCpus(settings.context, names));
  const graph = await openModel(ctx, path, flags.nodeDevices ?? (names.length > 0 ? 'clear' : 'keep'));
  const fetches = [...(flags.fetch ?? graph.outputs)];
  if (fetches.length === 0) throw invalid(`${path} has no evident outputs. Name one with --fetch.`);
  const feeds = await readInputs(ctx, graph, flags.input);
  const device = await openDevices(ctx, names, flags.gpu);
  if (flags.out !== undefined) await makeFolder(flags.out);
  const profile = flags.trace === undefined ? undefined : profiler();
  if (profile) await ctx.use(profile);

  const compute = (): Tensor[] =>
    typeof device === 'object' && device
      ? runSharded(device, graph, feeds, fetches)
      : ctx.device(device, () => graph.run(Object.fromEntries(feeds), fetches));
  const recording = flags.placement ? record(ctx, compute) : undefined;
  const results = recording?.value ?? compute();
  // Nothing is written unless all has gone well, assertions included.
  await ctx.sync();
  await profile?.writeTrace(flags.trace!);
  const files = fileNamesOf(fetches).map((name) => (flags.out === undefined ? undefined : join(flags.out, name)));
  const outputs: Result[] = [];
  for (const [i, name] of fetches.entries()) outputs.push(await deliver(ctx, name, results[i], files[i]));
  return { outputs, placement: recording && summarise(recording.ops) };
}

function format({ outputs, placement }: Report): string {
  const results = table(
    outputs.map((output) => [printable(output.name), formatSpec(output), output.file ?? output.preview!]),
  );
  if (!placement) return results;
  const rows = placement.map((row) => [row.op, row.device, `${row.count}`, row.by, `${row.bytesCopied}`, row.reason]);
  return `${results}\n\n${table([['OP', 'DEVICE', 'COUNT', 'BY', 'BYTES COPIED', 'REASON'], ...rows])}`;
}

export async function run(path: string, flags: RunFlags): Promise<void> {
  await print(flags.json, () => withSettings(flags, (settings) => runGraph(path, flags, settings)), format);
}
