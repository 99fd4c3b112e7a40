// The WebGPU device itself. `webgpuDevice` runs this module on a thread, through `workerDevice`.
import {
  compositeKernels,
  donatedInputs,
  OpCache,
  planGraph,
  planOp,
  type Plan,
  type Target,
} from '../../kit/index.js';
import {
  defineDevice,
  StatusError,
  statusOf,
  type DeviceHost,
  type DeviceOp,
  type PhysicalDevice,
} from '../../sdk/index.js';
import { beforeStop } from '../worker/index.js';
import { describeAdapter, listAdapters, NO_ADAPTER, openAdapter } from './dawn.js';
import { Engine, type GpuTensor } from './engine.js';
import { jobOfGraph, jobOfOp, type Job } from './job.js';
import { DTYPES, TYPES, type WebgpuOptions, type WebgpuStatus } from './options.js';
import { subgroupSizeOf } from './subgroups.js';
import { print, type Pass } from './wgsl/print.js';

/** The uniforms have no room for the strides of more buffers. */
const MAX_BUFFERS = 24;

/** Stopping a thread while a promise of Dawn's is pending aborts the process, so every call that may make one is counted. */
class Calls {
  readonly #underWay = new Set<Promise<unknown>>();

  track<T>(call: Promise<T>): Promise<T> {
    const forget = (): void => void this.#underWay.delete(call);
    this.#underWay.add(call);
    call.then(forget, forget);
    return call;
  }

  async finish(): Promise<void> {
    while (this.#underWay.size > 0) await Promise.allSettled(this.#underWay);
  }
}

export default async function openGpu(options: WebgpuOptions): Promise<PhysicalDevice<GpuTensor>> {
  const calls = new Calls();
  let engine: Engine | undefined;
  let isEnding = false;
  beforeStop(async () => {
    isEnding = true;
    engine?.refuseMore();
    await calls.finish();
    await engine?.finish();
    const { device } = await opening;
    device.destroy();
    await device.lost;
  });
  const opening = openAdapter(options.adapter);
  const { adapter, device } = await opening;
  const info = describeAdapter(adapter);
  const maxGroupSize = device.limits.maxComputeInvocationsPerWorkgroup >= 256 ? 256 : 128;
  const tiling = options.tiling ?? (info.software ? 'register' : 'workgroup');
  const target: Target = {
    types: TYPES,
    wordsOnly: true,
    maxGroupSize,
    subgroupSize: tiling === 'workgroup' && !isEnding ? await calls.track(subgroupSizeOf(device, maxGroupSize)) : 1,
    maxBuffers: Math.min(device.limits.maxStorageBuffersPerShaderStage, MAX_BUFFERS),
    tiling,
  };

  const maxGroups = device.limits.maxComputeWorkgroupsPerDimension;
  const passesOf = ({ dispatches }: Plan): Pass[] =>
    dispatches.flatMap((each) => print(each, maxGroups, engine!.maxPassWork));
  const run = (job: Job, op: DeviceOp<GpuTensor>): Promise<GpuTensor[]> => calls.track(engine!.run(job, op));
  const jobs = new OpCache<Job>();
  function execute(op: DeviceOp<GpuTensor>, host: DeviceHost): Promise<GpuTensor[]> {
    const donated = donatedInputs(op);
    const job = jobs.get(op, donated, () => jobOfOp(planOp(target, host.record(op.name), op, donated), passesOf));
    return run(job, op);
  }

  return defineDevice<GpuTensor>({
    name: 'GPU:0',
    dtypes: DTYPES,
    // WebGPU does not say how much memory an adapter has.
    properties: {
      model: adapter.info.device || info.description,
      driver: info.description,
      vendor: info.vendor,
      software: info.software,
      subgroupSize: target.subgroupSize,
    },
    fuses: true,
    fusesCasts: true,
    ignoresConstants: true,
    separateMemory: true,
    timesItself: true,
    open(host) {
      engine = new Engine(device, host, info, options.memoryLimit ?? Infinity);
      const lose = (why: string): void => void (isEnding || host.lost(why));
      void device.lost.then(({ message }) => lose(`WebGPU reports: ${message.trim()}`));
      // Every call is made inside an error scope. One that was not could leave any tensor wrong.
      device.onuncapturederror = ({ error }) => lose(`WebGPU reports an error that belongs to no op: ${error.message}`);
    },
    methods: () => ({ adapter: () => info }),
    copyIn: (tensor) => calls.track(engine!.copyIn(tensor)),
    copyOut: (tensor, spec) => calls.track(engine!.copyOut(tensor, spec)),
    execute,
    kernels: compositeKernels(target, (op) => engine!.host.record(op), execute),
    compile(graph, host) {
      const job = jobOfGraph(
        graph,
        planGraph(target, (op) => host.record(op), graph),
        passesOf,
      );
      return { run: (op) => run(job, op) };
    },
    ready: (tensor) => engine!.ready(tensor),
    sync: () => engine!.finish(),
    release: (tensor) => engine!.release(tensor),
    clearCaches: () => engine!.clearCaches(),
    memory: () => engine!.figures,
  });
}

/** For the process that `webgpuStatus` starts. */
export async function findStatus(): Promise<WebgpuStatus> {
  try {
    const adapters = await listAdapters();
    return adapters.length > 0 ? { adapters } : { adapters, reason: NO_ADAPTER };
  } catch (error) {
    return {
      adapters: [],
      reason: error instanceof StatusError ? error.message : `${NO_ADAPTER} (${statusOf(error).message})`,
    };
  }
}
