// Plugins' kernels that work like the built-in ones: in place, inline when cheap, split among threads when not.
import { checkOptions, option, StatusError, type KernelCode, type OpSpec, type Support } from '../../sdk/index.js';
import type { CpuKernel } from './kernel.js';

const MEMBERS = {
  supports: option.function,
  cost: option.required(option.function),
  workspace: option.function,
  plan: option.required(option.function),
  appliesTail: option.boolean,
  convertsInputs: option.boolean,
};

/** What a module exports for `registerKernel({ deviceType: 'CPU', module })`. Every thread loads it, so its options must be plain data. */
export function threadedKernel(kernel: CpuKernel & { supports?(op: OpSpec): Support }): KernelCode {
  checkOptions('threadedKernel', kernel, MEMBERS);
  const code = {
    threaded: kernel,
    supports: kernel.supports?.bind(kernel),
    run(): never {
      throw new StatusError(
        'FAILED_PRECONDITION',
        'a threaded kernel runs only on a CPU device, and without strings. Register it by module.',
      );
    },
  };
  return code;
}

export function threadedPartOf(code: unknown): CpuKernel | undefined {
  return (code as { threaded?: CpuKernel }).threaded;
}
