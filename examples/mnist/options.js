// The command line.
import { parseArgs } from 'node:util';
import { MODELS } from './models.js';

const MAX_DEVICES = 64;
const USAGE = `Trains a model on MNIST, on a parallel device.

  --devices N|LIST   the devices that share each batch: N CPU devices, or names such as CPU:0,GPU:0 (default 2)
  --gpu KIND         what runs GPU:n: cuda or webgpu (default: cuda if it has a card)
  --cluster LIST     share each batch among these TensorFlow servers, as host:port,host:port, and any --devices
  --model NAME       ${Object.keys(MODELS).join(' or ')} (default mlp)
  --steps N          stop after this many batches in all (default: 3 epochs of the mlp, 1 of the cnn)
  --checkpoint FILE  save to this safetensors file while training, and resume from it if it exists
  --help`;

function wholeNumber(name, text, max) {
  if (/^\d+$/.test(text) && Number(text) >= 1 && Number(text) <= max) return Number(text);
  throw new Error(`--${name} is '${text}'. Give a whole number from 1 to ${max}.`);
}

function deviceList(text) {
  if (!/[a-z]/i.test(text))
    return Array.from({ length: wholeNumber('devices', text, MAX_DEVICES) }, (_, index) => ({ type: 'CPU', index }));
  return text.split(',').map((name) => {
    const [, type, index] = /^(CPU|GPU):(\d+)$/.exec(name.trim().toUpperCase()) ?? [];
    if (type && Number(index) < MAX_DEVICES) return { type, index: Number(index) };
    throw new Error(`--devices has '${name}'. Give a number, or names such as CPU:0,GPU:0.`);
  });
}

export function readOptions() {
  try {
    const { values } = parseArgs({
      options: {
        devices: { type: 'string' },
        gpu: { type: 'string' },
        cluster: { type: 'string' },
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
    if (![undefined, 'cuda', 'webgpu'].includes(values.gpu))
      throw new Error(`--gpu is '${values.gpu}'. Give cuda or webgpu.`);
    if (values.checkpoint === '') throw new Error('--checkpoint is empty. Give the path of a file.');
    const steps = values.steps === undefined ? undefined : wholeNumber('steps', values.steps, 1e9);
    const cluster = values.cluster?.split(',').map((address) => address.trim());
    return {
      devices: cluster && values.devices === undefined ? [] : deviceList(values.devices ?? '2'),
      gpu: values.gpu,
      cluster,
      model: values.model,
      steps,
      checkpoint: values.checkpoint,
    };
  } catch (error) {
    console.error(`${error.message}\n\n${USAGE}`);
    process.exit(2);
  }
}
