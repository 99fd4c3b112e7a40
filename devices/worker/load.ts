// Makes the real device from its module, and describes it to the dispatching thread.
import {
  defineDevice,
  invalid,
  loadModule,
  statusOf,
  type PhysicalDevice,
  type ResolvedModule,
} from '../../sdk/index.js';
import type { Answer, Description } from './messages.js';

/** @param serve Called with the device, if the module makes one. */
export async function loadDevice(
  source: ResolvedModule,
  serve: (device: PhysicalDevice) => void,
): Promise<Answer<Description>> {
  try {
    const device = defineDevice((await loadModule(source)) as PhysicalDevice);
    if ((device.kind as string) === 'custom') {
      throw invalid(
        `${device.name} is a custom device, which works through the context's other devices. Register it in place, over a worker device.`,
      );
    }
    serve(device);
    return { value: describeDevice(device) };
  } catch (thrown) {
    return { failure: { ...statusOf(thrown), id: 0, hook: 'factory', op: undefined } };
  }
}

export function describeDevice(device: PhysicalDevice): Description {
  return {
    name: device.name,
    dtypes: device.dtypes,
    precision: device.precision,
    kernels: Object.entries(device.kernels ?? {}).map(([op, kernel]) => ({
      op,
      dtypes: kernel.dtypes,
      asks: 'supports' in kernel,
    })),
    execute: device.execute && { asks: device.supports !== undefined },
    ops: (device.ops ?? []).map(({ name }) => name),
    compile: device.compile && {
      asks: device.compiles !== undefined,
      fuses: device.fuses,
      fusesCasts: device.fusesCasts,
      ignoresConstants: device.ignoresConstants,
      compilesWithoutKernels: device.compilesWithoutKernels,
    },
    hasMemory: device.memory !== undefined,
    hasSummary: device.summary !== undefined,
    timesItself: device.timesItself === true,
    separateMemory: device.separateMemory === true,
    independentCopies: device.independentCopies === true,
    family: device.loans && String(device.family),
  };
}
