// The executor that gives work to devices.
import type { Executor } from '../core/executor.js';
import { newCell } from '../core/storage.js';
import { runCollective } from './collective.js';
import { copyBetween, copyOffCustom, copyOntoCustom } from './copies.js';
import { runCustom } from './custom.js';
import { runKernel } from './kernel-call.js';

export const EAGER: Executor = {
  kernel: runKernel,
  custom: runCustom,
  collective: runCollective,
  copy: copyBetween,
  copyOntoCustom,
  copyOffCustom,
  createCell: newCell,
  cellOf: (handle) => handle.storage.cell!,
  resolve: (state) => state,
  recompute: (ops) => ops(),
  requireEager() {},
};
