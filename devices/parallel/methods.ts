// The handle of a parallel device. Each method is an op, so tapes, `tidy` and wrappers see it.
import {
  checkValue,
  invalid,
  option,
  type Context,
  type DeviceHandle,
  type DeviceHost,
  type Operand,
  type Tensor,
} from '../../sdk/index.js';
import { listParts } from './boundary.js';
import { collectivesOf, type Collectives } from './functions.js';
import { leavesOf } from './workspace.js';
import {
  isContainer,
  isStructure,
  isValue,
  type Value,
  valuesIn,
  withValues,
  zipValues,
  type Nested,
  type Tensors,
} from './structure.js';

export interface ParallelMethods extends Collectives {
  readonly context: Context;
  /** Full names, in order. */
  readonly components: readonly string[];
  /** The components, with those that are parallel devices replaced by their own replicas. */
  readonly replicas: readonly string[];
  /** One tensor from a part for each component. Each part moves to its component; their lengths may differ. */
  pack(parts: readonly Operand[]): Tensor;
  /** Packs arrays or objects of one structure, place by place. */
  pack<T extends Nested<Operand>>(parts: readonly T[]): Tensors<T>;
  /** The parts, in the order of the components. An array or object gives one of its structure for each. */
  unpack<T extends Nested<Value>>(value: T): Tensors<T>[];
  /** The same value on every component. */
  replicate(value: Operand): Tensor;
  /** Splits along `axis` (default 0) among the replicas. If the length does not divide, the first parts are one longer. */
  shard(value: Operand, axis?: number): Tensor;
  /** Joins the replicas' parts along `axis` (default 0), on CPU:0. */
  gather(value: Value, axis?: number): Tensor;
  /** An int32 scalar that is k on component k. */
  replicaIds(): Tensor;
}

export type ParallelHandle = DeviceHandle<ParallelMethods>;

export function methodsOf(host: DeviceHost): ParallelMethods {
  const { components, context } = host;
  const packOne = (parts: readonly unknown[]): Tensor => {
    // The op would name only the first dtype that differs.
    if (parts.length === components.length && parts.every(isValue)) checkOneDType(parts, components);
    return host.dispatch('PackParts', parts as Operand[])[0];
  };
  const unpackOne = (value: unknown): Tensor[] =>
    host.dispatch('UnpackParts', [value as Value], { num: components.length });

  // `tidy` frees what was made for a structure if a later value in it is refused.
  const pack = (parts: readonly unknown[]): unknown => {
    checkValue('pack', 'the list of parts', parts, option.array);
    return parts.some(isContainer)
      ? context.tidy(() => zipValues('pack', parts, packOne), { spareDevices: true })
      : packOne(parts);
  };
  const unpack = (value: unknown): unknown[] => {
    if (!isStructure(value)) return unpackOne(value);
    return context.tidy(
      () => {
        const unpacked = valuesIn('unpack', value).map(unpackOne);
        return components.map((_, k) =>
          withValues(
            value,
            unpacked.map((parts) => parts[k]),
          ),
        );
      },
      { spareDevices: true },
    );
  };
  return {
    context,
    components,
    replicas: Object.freeze(leavesOf(host)),
    pack: pack as ParallelMethods['pack'],
    unpack: unpack as ParallelMethods['unpack'],
    replicate: (value) => host.dispatch('Replicate', [value])[0],
    shard: (value, axis) => host.dispatch('Shard', [value], { axis })[0],
    gather: (value, axis) => host.dispatch('GatherParts', [value], { axis })[0],
    replicaIds: () => host.dispatch('ReplicaIds', [])[0],
    ...collectivesOf((op, inputs, attrs) => host.dispatch(op, inputs, attrs)),
  };
}

function checkOneDType(parts: readonly Value[], components: readonly string[]): void {
  if (parts.every(({ dtype }) => dtype === parts[0].dtype)) return;
  throw invalid(`pack: the parts are ${listParts(parts, components)}. Give them one dtype; cast converts a tensor.`);
}
