// The command line.
import { InvalidArgumentError, Option, program } from 'commander';

function count(text) {
  if (/^[1-9]\d{0,8}$/.test(text)) return Number(text);
  throw new InvalidArgumentError('Give a whole number, 1 or more.');
}

function axes(text) {
  const sizes = text.split(',').map((entry) => /^\s*(data|model)=([1-9]\d?)\s*$/.exec(entry));
  if (sizes.includes(null)) throw new InvalidArgumentError('Give sizes such as data=2,model=2.');
  return { data: 1, model: 1, ...Object.fromEntries(sizes.map(([, name, size]) => [name, Number(size)])) };
}

export const options = program
  .description('Trains a character-level GPT on a mesh, and then generates text.')
  .argument('[text]', "a UTF-8 file to learn from (default: this manual's pages)")
  .option('--steps <n>', 'stop after this many batches in all', count, 300)
  .option('--devices <list>', 'a number of CPU devices, or names such as CPU:0,GPU:0 (default: 2, or as --mesh needs)')
  .addOption(new Option('--gpu <kind>', 'what runs GPU:n (default: cuda if it has a card)').choices(['cuda', 'webgpu']))
  .option('--mesh <axes>', 'such as data=2,model=2 (default: all devices along data)', axes)
  .option('--fsdp', 'shard the weights and the optimizer along data too')
  .addOption(new Option('--dtype <name>', 'of products').choices(['float32', 'bfloat16', 'float16']).default('float32'))
  .option('--checkpoint <file>', 'save to this safetensors file, and resume from it if it exists')
  .parse()
  .opts();

const { devices = String(options.mesh ? options.mesh.data * options.mesh.model : 2) } = options;
const names = /^[1-9]\d?$/.test(devices) ? Array.from({ length: devices }, (_, k) => `CPU:${k}`) : devices.split(',');
options.text = program.args[0];
options.devices = names.map((name) => {
  const [, type, index] = /^([CG]PU):(\d\d?)$/.exec(name.trim().toUpperCase()) ?? [];
  if (!type) program.error(`--devices has '${name}'. Give a number, or names such as CPU:0,GPU:0.`);
  return { type, index: Number(index) };
});
