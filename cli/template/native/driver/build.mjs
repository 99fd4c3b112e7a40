// Compiles the driver into a shared library beside its source.
import { execFileSync } from 'node:child_process';

const flags = ['-O2', '-Wall', '-Wextra', '-shared', '-fPIC', '-pthread'];
execFileSync(process.env.CC ?? 'cc', [...flags, 'driver.c', '-o', 'driver.so'], {
  cwd: new URL('.', import.meta.url),
  stdio: 'inherit',
});
