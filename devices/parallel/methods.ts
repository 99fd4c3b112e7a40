// The handle of a parallel device. Each method is an op, so tapes, `tidy` and wrappers see it.
import type { DeviceHandle, DeviceHost, Operand, Tensor, Variable } from '../../sdk/index.js';
import type { Reduction } from './records.js';

type Value = Tensor | Variable;

export interface ParallelMethods {
  /** Full names, in order. */
  readonly components: readonly string[];
  /** One tensor from a part for each component. Each part moves to its component; their lengths may differ. */
  pack(parts: readonly Operand[]): Tensor;
  /** The parts, in the order of the components. */
  unpack(value: Value): Tensor[];
  /** The same value on every component. */
  replicate(value: Operand): Tensor;
  /** Splits along `axis` (default 0). If the length does not divide, the first parts are one longer. */
  shard(value: Operand, axis?: number): Tensor;
  /** Joins the parts along `axis` (default 0), on the host. */
  gather(value: Value, axis?: number): Tensor;
  /** An int32 scalar that is k on component k. */
  replicaIds(): Tensor;
  /** Combines the parts element by element (default: sum), and gives every component the result. */
  allReduce(value: Value, reduction?: Reduction): Tensor;
  allReduce(values: readonly Value[], reduction?: Reduction): Tensor[];
}

export type ParallelHandle = DeviceHandle<ParallelMethods>;

export function methodsOf(host: DeviceHost): ParallelMethods {
  const { components } = host;
  const allReduce = (value: Value | readonly Value[], reduction?: Reduction): Tensor | Tensor[] => {
    const results = host.dispatch('AllReduce', [value].flat(), { reduction });
    return Array.isArray(value) ? results : results[0];
  };
  return {
    components,
    pack: (parts) => host.dispatch('PackParts', parts)[0],
    unpack: (value) => host.dispatch('UnpackParts', [value], { num: components.length }),
    replicate: (value) => host.dispatch('Replicate', [value])[0],
    shard: (value, axis) => host.dispatch('Shard', [value], { axis })[0],
    gather: (value, axis) => host.dispatch('GatherParts', [value], { axis })[0],
    replicaIds: () => host.dispatch('ReplicaIds', [])[0],
    allReduce: allReduce as ParallelMethods['allReduce'],
  };
}
