// The default CPU device beside PyTorch, on work that is too large for the JavaScript peers.
import { threadsEach } from 'tensoryard/devices/cpu';
import { measureLines } from '../lines.js';
import { LONG_SPIN_MS, blasProgram, pytorchProgram, SPIN_MS } from '../outside.js';
import * as workloads from '../workloads.js';

const sizesOf = ({ small }) => workloads.SIZES[small ? 'small' : 'full'];

function onCpu(lines, options, { peers, pauseMs = SPIN_MS, rounds = 11 } = {}) {
  return measureLines(
    lines.map((line) => ({ threads: threadsEach(1), ...line })),
    {
      device: 'cpu',
      peers: { PyTorch: { program: pytorchProgram(), device: 'cpu' }, ...peers },
      timing: options.small ? { rounds: 1, turnMs: 1 } : { rounds, turnMs: 100, pauseMs },
    },
    options,
  );
}

export function gpt(options) {
  return onCpu([{ workload: () => workloads.gpt(sizesOf(options).gpt4), limits: { PyTorch: 0.85 } }], options);
}

export function conv32(options) {
  return onCpu([{ workload: () => workloads.conv(sizesOf(options).images), limits: { PyTorch: 1.1 } }], options);
}

export function matmulShapes(options) {
  const { sides, gpt4 } = sizesOf(options);
  const [tokens, width] = [gpt4.batch * gpt4.length, gpt4.width];
  const shapes = {
    square: [sides[1]],
    project: [tokens, width, 3 * width],
    mix: [tokens, width, width],
    up: [tokens, width, 4 * width],
    down: [tokens, 4 * width, width],
    head: [tokens, width, workloads.VOCABULARY],
  };
  const lines = Object.entries(shapes).map(([name, shape]) => ({
    name,
    workload: () => workloads.matmul(...shape),
    limits: { 'PyTorch or cblas_sgemm': 1.05 },
  }));
  const peers = { cblas_sgemm: { program: blasProgram() } };
  return onCpu(lines, options, { peers, pauseMs: LONG_SPIN_MS, rounds: 7 });
}

export function threads(options) {
  const { sides, images, gpt4 } = sizesOf(options);
  const works = {
    matmul: () => workloads.matmul(sides[1]),
    conv: () => workloads.conv(images),
    train: workloads.mlp,
    gpt: () => workloads.gpt(gpt4),
  };
  const lines = (options.threads ?? [...new Set([1, threadsEach(1)])]).flatMap((threads) =>
    Object.entries(works).map(([name, workload]) => ({
      name: `${name}-${threads}`,
      workload,
      threads,
      limits: { PyTorch: 1 },
    })),
  );
  return onCpu(lines, options, { rounds: 5 });
}
