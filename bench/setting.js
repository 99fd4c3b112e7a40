// The hardware and the versions behind a run.
import { spawnSync } from 'node:child_process';
import { readFileSync } from 'node:fs';
import { availableParallelism, cpus } from 'node:os';
import { blasStatus } from 'tensoryard/plugins/blas';

function tensorflowVersion(python) {
  const script = 'import tensorflow; print(tensorflow.__version__)';
  const { status, stdout, stderr, error } = spawnSync(python, ['-c', script], { encoding: 'utf8' });
  if (status === 0) return stdout.trim();
  console.error(`${python} cannot import TensorFlow: ${error?.message ?? stderr.trim().split('\n').at(-1)}`);
  process.exit(2);
}

export function describeSetting(python) {
  const { devDependencies } = JSON.parse(readFileSync(new URL('../package.json', import.meta.url), 'utf8'));
  const { native, build, path } = blasStatus();
  const parts = [
    `${cpus()[0]?.model ?? process.arch}, ${availableParallelism()} cores, Node ${process.versions.node}`,
    native
      ? (build
          ?.split(' ')
          .filter((word) => !/[_=]/.test(word))
          .join(' ') ?? path)
      : 'no native BLAS',
    `TF.js ${devDependencies['@tensorflow/tfjs-core']}`,
    `jax-js ${devDependencies['@jax-js/jax']}`,
    ...(python === undefined ? [] : [`TensorFlow ${tensorflowVersion(python)}`]),
  ];
  return `${parts.join('; ')}.`;
}
