// Whether the tests of the native path can run here.
import { blasStatus } from 'tensoryard/plugins/blas';

export const STATUS = blasStatus();
export const HAS_BLAS = STATUS.native;

if (!STATUS.native) {
  if (process.env.TENSORYARD_REQUIRE_BLAS) throw new Error(`The tests need a native BLAS. ${STATUS.reason}`);
  process.stderr.write(`Skipping the tests of the native BLAS. ${STATUS.reason}\n`);
}
