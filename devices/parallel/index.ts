// tensoryard/devices/parallel: a device whose tensors have one part on each of its components.
import {
  ALL_TYPES,
  checkOptions,
  defineDevice,
  invalid,
  option,
  specOfParts,
  StatusError,
  type CustomDevice,
  type DeviceRef,
} from '../../sdk/index.js';
import { pack, replicate } from './boundary.js';
import { execute, hasPartOnHostCpu } from './execute.js';
import { Workspace, type Parts } from './workspace.js';
import { methodsOf, type ParallelMethods } from './methods.js';
import { PARALLEL_OPS } from './records.js';

export * from './data-parallel.js';
export { allGather, allReduce, allToAll, broadcast, reduceScatter, replicaIds } from './functions.js';
export type { ParallelHandle, ParallelMethods } from './methods.js';
export type { BatchFunction } from './shards.js';
export type { Reduction } from '../../sdk/index.js';
export type { Nested, Tensors } from './structure.js';

export type { Collectives } from './functions.js';

export interface ParallelOptions {
  /** Default: `PARALLEL:0`. */
  readonly name?: string;
  /** Registered devices of any kind, in order. One may appear twice. */
  readonly components: readonly DeviceRef[];
  /** Refuses ops that reach it only through their inputs, outside any device scope. */
  readonly strictScope?: boolean;
  /** Replicates ordinary tensors that its ops are given, rather than refusing them. */
  readonly implicitReplicate?: boolean;
  /** A component that makes no progress for this long is lost, with DEADLINE_EXCEEDED. Default: the context's. */
  readonly timeoutMs?: number;
}

const OPTIONS = {
  name: option.string,
  components: option.required(option.listOf(option.device)),
  strictScope: option.boolean,
  implicitReplicate: option.boolean,
  timeoutMs: option.duration,
};

/** A device that runs each op once on every component. */
export function parallelDevice(options: ParallelOptions): CustomDevice<Parts, ParallelMethods> {
  checkOptions('parallelDevice', options, OPTIONS);
  const { name = 'PARALLEL:0', components, strictScope = false, implicitReplicate = false, timeoutMs } = options;
  return defineDevice<Parts, ParallelMethods>({
    kind: 'custom',
    dtypes: ALL_TYPES,
    name,
    components: [...components],
    timeoutMs,
    traceable: true,
    takesComposites: true,
    ops: PARALLEL_OPS,
    methods: methodsOf,
    execute(op, host) {
      if (strictScope && op.requested === '') {
        throw invalid(
          `${op.name} has an input on ${name}, which has strictScope. Run it inside ctx.device('${name}', ...).`,
        );
      }
      if (!hasPartOnHostCpu(op, host)) return execute(op, host, implicitReplicate);
      return host.context.copyPolicy('silent', () => execute(op, host, implicitReplicate));
    },
    copyIn({ tensor, literal }, host) {
      using space = new Workspace(host);
      if (tensor.device === host.name)
        return space.handOver({ parts: space.run('UnpackParts', [tensor], { num: components.length }, host.name) });
      if (literal) return space.handOver(replicate(space, tensor));
      throw new StatusError(
        'UNIMPLEMENTED',
        `A tensor cannot simply be copied onto ${name}. Say how with replicate, shard or pack.`,
      );
    },
    copyOut({ parts }, _spec, host) {
      if (parts.length === 1) return host.retain(parts[0]);
      throw new StatusError(
        'UNIMPLEMENTED',
        `A tensor on ${name} has ${parts.length} values, one per component. Get them with unpack or gather.`,
      );
    },
    pack(tensors, host) {
      using space = new Workspace(host);
      specOfParts(tensors);
      return space.handOver(pack(space, tensors));
    },
    unpack: ({ parts }) => parts,
    describe: ({ parts }) => specOfParts(parts),
    release({ parts }) {
      for (const part of parts) part.dispose();
    },
  });
}
