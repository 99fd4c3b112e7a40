// Whether the tests of the native path can run here.
import { spawnSync } from 'node:child_process';
import { blasStatus, machineCodeStatus } from 'tensoryard/plugins/blas';

export const STATUS = blasStatus();
export const HAS_BLAS = STATUS.native;

if (!STATUS.native) {
  if (process.env.TENSORYARD_REQUIRE_BLAS) throw new Error(`The tests need a native BLAS. ${STATUS.reason}`);
  process.stderr.write(`Skipping the tests of the native BLAS. ${STATUS.reason}\n`);
}

export const INSTRUCTIONS = machineCodeStatus().instructions;
/** One that is built for another processor does not know x86-64. */
export const HAS_OBJDUMP = process.arch === 'x64' && spawnSync('objdump', ['--version']).status === 0;

if (process.arch === 'x64' && process.env.TENSORYARD_REQUIRE_BLAS && !(INSTRUCTIONS && HAS_OBJDUMP))
  throw new Error('The tests need objdump, and a system that runs machine code.');
