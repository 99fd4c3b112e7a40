// The CUDA and WebGPU devices on a real card, beside PyTorch on the same card.
import { measureLines } from '../lines.js';
import { nodeProgram, pytorchProgram } from '../outside.js';
import * as workloads from '../workloads.js';

/** Time on a card is dear, and a card is steadier than shared cores. */
const TIMING = { rounds: 5, turnMs: 25, pauseMs: 1 };

/** Each line's name and work, and the most of a peer's time that CUDA, and then WebGPU, may take. */
function table({ small }) {
  const { elements, sides, images, gpt4, gpt6 } = workloads.SIZES[small ? 'small' : 'full'];
  const [PyTorch, tfjs] = ['PyTorch', 'tfjs-webgpu'].map((peer) => (limit) => ({ [peer]: limit }));
  return [
    ['tiny', workloads.tiny, PyTorch(1), PyTorch(0.77)],
    ['tiny-read', workloads.tinyRead, PyTorch(2), PyTorch(7.7)],
    ['upload', () => workloads.upload(elements), PyTorch(1), PyTorch(1.5)],
    ['download', () => workloads.download(elements), PyTorch(1), PyTorch(1.5)],
    ['matmul-1024', () => workloads.matmul(sides[0]), PyTorch(1.05), tfjs(1)],
    ['matmul-4096', () => workloads.matmul(sides[2]), PyTorch(1.05), PyTorch(1.9)],
    ['gelu', () => workloads.gelu(elements), PyTorch(1.1), PyTorch(1.43)],
    ['softmax', () => workloads.softmax(sides[2]), PyTorch(1.1), tfjs(1)],
    ['conv', () => workloads.conv(images), PyTorch(1.1), PyTorch(1.63)],
    ['mlp', workloads.mlp, PyTorch(0.25), PyTorch(0.53)],
    ['gpt-4', () => workloads.gpt(gpt4), PyTorch(0.5), PyTorch(1)],
    ['gpt-6', () => workloads.gpt(gpt6), PyTorch(0.9), PyTorch(2)],
  ];
}

function leftOut(row, reason) {
  console.error(`Leaving out row ${row}. ${reason}`);
  return { work: `Not measured. ${reason}`, figures: {}, targets: [] };
}

/** PyTorch has a card's lines only if it can use one. A small run checks results and nothing else, so any device will do. */
function pytorchOnCard({ small, 'stand-in': standIn }) {
  return { program: pytorchProgram(), device: standIn ? 'cpu' : small ? 'any' : 'cuda' };
}

async function* onCard(hardware, lines, { device, peers }, options) {
  const sides = {
    device: options['stand-in'] ? 'cpu' : device,
    peers: { PyTorch: pytorchOnCard(options), ...peers },
    timing: options.small ? { rounds: 1, turnMs: 1 } : TIMING,
  };
  for await (const result of measureLines(lines, sides, options)) yield { hardware, ...result };
}

export async function cuda(options) {
  let hardware = 'a CPU, standing in';
  if (!options['stand-in']) {
    const { cudaStatus } = await import('tensoryard/devices/cuda');
    const { devices, reason } = await cudaStatus();
    if (reason || devices.length === 0) return leftOut('cuda', reason ?? 'There is no card.');
    hardware = devices[0].name;
  }
  const exact = table(options).map(([name, workload, limits]) => ({ name, workload, limits }));
  const rounded = exact
    .filter(({ name }) => /^(matmul|conv|mlp|gpt)/.test(name))
    .map((line) => ({ ...line, name: `tf32-${line.name}`, math: 'tf32' }));
  return onCard(hardware, [...exact, ...rounded], { device: 'cuda' }, options);
}

export async function webgpu(options) {
  const lines = table(options).map(([name, workload, , limits]) => ({ name, workload, limits }));
  if (options['stand-in']) return onCard('a CPU, standing in', lines, {}, options);
  const { webgpuStatus } = await import('tensoryard/devices/webgpu');
  const { adapters, reason } = await webgpuStatus();
  if (reason) return leftOut('webgpu', reason);
  const adapter = adapters.find(({ software }) => !software) ?? (options.small && adapters[0]);
  if (!adapter) return leftOut('webgpu', 'There is only a software adapter.');
  const peers = { 'tfjs-webgpu': { program: nodeProgram('webgpu-peer.js', 'tfjs-webgpu') } };
  return onCard(adapter.description, lines, { device: 'webgpu', peers }, options);
}
