// The kernel launches or library calls of one op, over numbered buffers.
import { FAULT, type Plan } from '../../kit/index.js';
import type { Kernels } from './kernels.js';
import { setAddress } from './native.js';
import { argumentOf, printKernel, type KernelSource } from './print.js';

export interface Task {
  /** To be loaded before `issue`. */
  readonly sources: readonly KernelSource[];
  /** The size of each temporary buffer, in bytes. */
  readonly temporaries: readonly number[];
  /** Set if it checks its data. */
  readonly check?: Plan;
  /** For each output, the input that it is written over, if any. */
  readonly overwrites?: Plan['overwrites'];
  readonly launches: number;
  /** Roughly the operations in it. */
  readonly work: number;
  /** @param addresses Of the op's inputs, then its outputs, then the temporaries, and last the fault if it checks. */
  issue(addresses: readonly number[], stream: number): void;
}

export function generatedTask(kernels: Kernels, plan: Plan): Task {
  const launches = plan.dispatches.map((dispatch) => ({
    source: printKernel(dispatch),
    argument: argumentOf(dispatch),
    slots: dispatch.buffers.map(({ slot }) => slot),
    groups: dispatch.groups,
    groupSize: dispatch.groupSize,
  }));
  return {
    sources: launches.map(({ source }) => source),
    temporaries: plan.temporaries,
    check: plan.refuse && plan,
    overwrites: plan.overwrites,
    launches: launches.length,
    work: plan.dispatches.reduce((total, { work }) => total + work, 0),
    issue(addresses, stream) {
      for (const { source, argument, slots, groups, groupSize } of launches) {
        kernels.argument.set(argument);
        for (let i = 0; i < slots.length; i++)
          setAddress(kernels.argument, 2 * i, addresses[slots[i] === FAULT.slot ? addresses.length - 1 : slots[i]]);
        kernels.launch(source, groups, groupSize, stream);
      }
    },
  };
}
