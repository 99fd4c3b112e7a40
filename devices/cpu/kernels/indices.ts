// Checks indices that lie in device memory, before generated code follows them.
import { bytesPerElement, runReference, sizeOf, StatusError } from '../../../sdk/index.js';
import type { KernelCall, Located, KernelStep } from '../kernel.js';
import type { Machine } from '../machine.js';

/** The error comes from the reference kernel, so that its message is the same on every path. */
function refuse(call: KernelCall, machine: Machine): never {
  const data = call.inputs.map(
    ({ dtype, shape, address, value }) => value ?? machine.view(dtype, address, sizeOf(shape)),
  );
  runReference(call.record, call, data);
  throw new StatusError('INTERNAL', `the reference kernel of ${call.name} accepted an index that is out of range.`);
}

/**
 * Fails unless every index is below `limit` and, unless `negativeAllowed`, at least zero. After it, the low 32 bits of
 * an index that is not negative are the whole of it.
 */
export function checkIndicesStep(
  call: KernelCall,
  machine: Machine,
  { dtype, shape, address }: Located,
  limit: number,
  negativeAllowed = false,
): KernelStep {
  const words = bytesPerElement(dtype) / 4;
  return {
    units: sizeOf(shape),
    run(begin, end) {
      const data = machine.view('int32', address + begin * words * 4, (end - begin) * words) as Int32Array;
      for (let at = 0; at < data.length; at += words) {
        const index = words === 1 ? data[at] : data[at + 1] * 2 ** 32 + (data[at] >>> 0);
        if (index >= limit || (index < 0 && !negativeAllowed)) refuse(call, machine);
      }
    },
  };
}
