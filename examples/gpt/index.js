// Trains a character-level GPT on a text, and then generates more of it. See --help.
import { existsSync, readdirSync, readFileSync } from 'node:fs';
import { adamW, clipByGlobalNorm, StatusError, valueAndGrad } from 'tensoryard';
import { autocastDevice } from 'tensoryard/devices/autocast';
import { meshDevice } from 'tensoryard/devices/mesh';
import { categorical, div, fill, mul, randomNormal } from 'tensoryard/ops';
import { describeCheckpoint, restore, saveTensors } from 'tensoryard/plugins/checkpoint';
import { openDevices } from '../mnist/devices.js';
import { Progress } from '../mnist/progress.js';
import { layoutOf } from './layouts.js';
import { createDecoder, createWeights, lossOf } from './model.js';
import { options } from './options.js';

const [BATCH, GENERATED, STEPS_PER_SAVE] = [16, 300, 50];

process.on('uncaughtException', (error) => {
  console.error(error instanceof StatusError || error.syscall ? error.message : error);
  process.exit(1);
});

const manual = new URL('../../docs/', import.meta.url);
const pages = () => readdirSync(manual).flatMap((name) => (name.endsWith('.md') ? new URL(name, manual) : []));
const texts = (options.text ? [options.text] : pages()).map((file) => new TextDecoder().decode(readFileSync(file)));
const characters = [...texts.join('\n').replace(/([ -])\1+/g, options.text ? '$&' : '$1')];
const alphabet = [...new Set(characters)].sort();
const codes = new Map(alphabet.map((character, code) => [character, code]));
const corpus = Int32Array.from(characters, (character) => codes.get(character));
const config = { vocabulary: alphabet.length, context: 64, width: 96, heads: 4, layers: 2, dropout: 0.05 };
if (corpus.length <= config.context)
  throw new StatusError('INVALID_ARGUMENT', `The text has ${corpus.length} characters. Give over ${config.context}.`);

const { ctx, components: devices } = await openDevices(options);
const mesh = await ctx.register(meshDevice({ axes: options.mesh ?? { data: devices.length, model: 1 }, devices }));
const { dtype, checkpoint, steps } = options;
const device = dtype === 'float32' ? mesh : await ctx.register(autocastDevice({ over: mesh, dtype }));

const variables = [];
const weights = createWeights(config, (role, shape) => {
  const random = () => mul(randomNormal(ctx, shape, { seed: variables.length }), 0.04);
  const initial = shape.length > 1 ? random : () => fill(ctx, shape, role === 'scale' ? 1 : 0);
  variables.push(ctx.tidy(() => ctx.variable(mesh.distribute(initial, layoutOf(role, options)))));
  return variables.at(-1);
});
const optimizer = adamW(weights, { weightDecay: ({ shape }) => (shape.length > 1 ? 0.1 : 0) });

function step(tokens, next, seed) {
  const batch = [tokens, next].map((x) => mesh.distribute(x, layoutOf('batch', options)));
  const { value, grad } = valueAndGrad(() => ctx.device(device, () => lossOf(weights, config, ...batch, seed)))(
    weights,
  );
  optimizer.apply(clipByGlobalNorm(grad, 1));
  return value;
}
const train = ctx.fn(step, { donate: true });

/** A batch depends only on the step's number, so a resumed run goes on as an unbroken one would. */
function batchOf(number, shift) {
  const start = (row) =>
    ((Math.imul(number * BATCH + row + 1, 2654435761) >>> 0) % (corpus.length - config.context)) + shift;
  return ctx.tensor(
    Array.from({ length: BATCH }, (_, row) => corpus.subarray(start(row), start(row) + config.context)),
  );
}

const state = { ...Object.fromEntries(variables.map((variable, i) => [`weight/${i}`, variable])), ...optimizer.state };
const save = (done) => saveTensors(ctx, checkpoint, state, { metadata: { step: String(done) } });
let first = 0;
if (checkpoint && existsSync(checkpoint)) {
  await restore(ctx, checkpoint, state);
  first = Number((await describeCheckpoint(ctx, checkpoint)).metadata.step);
  console.log(`Resuming from step ${first} of ${checkpoint}.`);
} else if (checkpoint) await save(0);

console.log(`Training on ${corpus.length} characters, on ${devices.join(', ')} as ${JSON.stringify(mesh.axes)}.`);
const progress = new Progress(steps);
for (let number = first; number < steps; number++) {
  optimizer.learningRate = 0.005 * Math.min((number + 1) / 10, Math.sqrt(100 / (number + 100)));
  const loss = await ctx.tidy(() =>
    train(batchOf(number, 0), batchOf(number, 1), ctx.tensor(Int32Array.of(number, 0))).array(),
  );
  progress.update(number + 1, BATCH, loss);
  if (checkpoint && ((number + 1) % STEPS_PER_SAVE === 0 || number + 1 === steps)) await save(number + 1);
}

const decode = ctx.device(mesh, () => createDecoder(ctx, weights, config));
const int = (n) => ctx.tensor(n, { dtype: 'int32' });
const written = [corpus[0]];
// When the window is full, its second half is read again from position 0.
for (let start = 0, position = 0; written.length < GENERATED; position++) {
  if (position === config.context) [start, position] = [start + config.context / 2, 0];
  await ctx.tidy(async () => {
    const logits = ctx.device(device, () => decode(int(written[start + position]), int(position))).to('CPU:0');
    if (start + position + 1 === written.length)
      written.push(...(await categorical(div(logits, 0.7), 1, written.length).data()));
  });
}
console.log(`\n${written.map((code) => alphabet[code]).join('')}\n\nThe decoder was traced ${decode.traces} time.`);
await ctx.close();
