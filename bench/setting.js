// The hardware and the versions behind a run.
import { spawnSync } from 'node:child_process';
import { readFileSync } from 'node:fs';
import { createRequire } from 'node:module';
import { availableParallelism, cpus } from 'node:os';
import { blasStatus, machineCodeStatus } from 'tensoryard/plugins/blas';
import { USUAL_ROWS } from './rows.js';

function versionIn(python, library, script) {
  const { status, stdout, stderr, error } = spawnSync(python, ['-c', script], { encoding: 'utf8', timeout: 300_000 });
  if (status === 0) return `${library} ${stdout.trim()}`;
  console.error(`${python} cannot import ${library}: ${error?.message ?? stderr.trim().split('\n').at(-1)}`);
  process.exit(2);
}

function pytorchVersion() {
  const python = process.env.TENSORYARD_TORCH_PYTHON;
  // Importing it would take seconds.
  if (python) return versionIn(python, 'PyTorch', 'from importlib.metadata import version; print(version("torch"))');
  console.error('Leaving out PyTorch. Name a Python that has it with TENSORYARD_TORCH_PYTHON.');
  return 'no PyTorch';
}

export function describeSetting(python, rows) {
  const usual = rows.some((row) => USUAL_ROWS.includes(row));
  const { devDependencies } = JSON.parse(readFileSync(new URL('../package.json', import.meta.url), 'utf8'));
  const { native, build, path } = blasStatus();
  const parts = [
    `${cpus()[0]?.model ?? process.arch}, ${availableParallelism()} cores, Node ${process.versions.node}`,
    `${machineCodeStatus().instructions ?? 'no'} machine code`,
    native
      ? (build
          ?.split(' ')
          .filter((word) => !/[_=]/.test(word))
          .join(' ') ?? path)
      : 'no native BLAS',
    ...(usual || rows.includes('webgpu') ? [`TF.js ${devDependencies['@tensorflow/tfjs-core']}`] : []),
    ...(usual ? [`jax-js ${devDependencies['@jax-js/jax']}`] : []),
    ...(rows.includes('onnx')
      ? [`ONNX Runtime ${createRequire(import.meta.url)('onnxruntime-node/package.json').version}`]
      : []),
    ...(python === undefined
      ? []
      : [versionIn(python, 'TensorFlow', 'import tensorflow; print(tensorflow.__version__)')]),
    pytorchVersion(),
  ];
  return `${parts.join('; ')}.`;
}
