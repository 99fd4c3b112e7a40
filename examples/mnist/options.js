// The command line.
import { parseArgs } from 'node:util';
import { MODELS } from './models.js';

const USAGE = `Trains a model on MNIST, on a parallel device over CPU devices.

  --devices N        how many CPU devices share each batch (default 2)
  --model NAME       ${Object.keys(MODELS).join(' or ')} (default mlp)
  --steps N          stop after this many batches in all (default: 3 epochs of the mlp, 1 of the cnn)
  --checkpoint FILE  save to this safetensors file while training, and resume from it if it exists
  --help`;

function wholeNumber(name, text, max) {
  if (/^\d+$/.test(text) && Number(text) >= 1 && Number(text) <= max) return Number(text);
  throw new Error(`--${name} is '${text}'. Give a whole number from 1 to ${max}.`);
}

export function readOptions() {
  try {
    const { values } = parseArgs({
      options: {
        devices: { type: 'string', default: '2' },
        model: { type: 'string', default: 'mlp' },
        steps: { type: 'string' },
        checkpoint: { type: 'string' },
        help: { type: 'boolean', short: 'h' },
      },
    });
    if (values.help) {
      console.log(USAGE);
      process.exit(0);
    }
    if (!Object.hasOwn(MODELS, values.model)) throw new Error(`There is no model '${values.model}'.`);
    if (values.checkpoint === '') throw new Error('--checkpoint is empty. Give the path of a file.');
    const steps = values.steps === undefined ? undefined : wholeNumber('steps', values.steps, 1e9);
    return {
      devices: wholeNumber('devices', values.devices, 64),
      model: values.model,
      steps,
      checkpoint: values.checkpoint,
    };
  } catch (error) {
    console.error(`${error.message}\n\n${USAGE}`);
    process.exit(2);
  }
}
