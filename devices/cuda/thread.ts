// The CUDA device itself. `cudaDevice` runs this module on a thread, through `workerDevice`.
import { compositeKernels } from '../../kit/index.js';
import {
  defineDevice,
  StatusError,
  statusOf,
  type DeviceHost,
  type DeviceOp,
  type PhysicalDevice,
} from '../../sdk/index.js';
import { beforeStop } from '../worker/index.js';
import { Compiler } from './compiler.js';
import { listCards, loadDriver, versionOf } from './driver.js';
import { Engine, type CudaTensor } from './engine.js';
import { isOutOfMemory } from './memory.js';
import { NativeError, resultOf } from './native.js';
import { DTYPES, type CudaCard, type CudaOptions, type CudaStatus } from './options.js';
import { Peers, type Loan } from './peers.js';
import { CudaProgram } from './program.js';
import { TARGET } from './tasks.js';

/** How long a thread that is being stopped waits for the card. */
const DRAIN_MS = 3000;

export default function openCard(options: CudaOptions): PhysicalDevice<CudaTensor> {
  let close: (() => void) | undefined;
  // From here on the thread is stopped only between commands, and so never inside a library.
  beforeStop(() => close?.());
  const cu = loadDriver();
  const cards = listCards(cu);
  const card = cards[options.index ?? 0];
  if (!card) {
    const listed = cards.map(({ index, name }) => `${index}: ${name}`).join('; ');
    throw new StatusError('NOT_FOUND', `There is no card ${options.index}. Give the index of one of these. ${listed}`);
  }
  const compiler = new Compiler(cu, card);
  const programs = new Set<CudaProgram>();
  const counts = { totalCaptures: 0, totalReplays: 0 };
  let engine: Engine;
  let peers: Peers;

  function start(host: DeviceHost): void {
    const device = resultOf(cu.cuDeviceGet, card.index);
    const context = resultOf(cu.cuDevicePrimaryCtxRetain, device);
    const release = (): unknown => cu.raw.cuDevicePrimaryCtxRelease_v2(device);
    close = release;
    cu.cuCtxSetCurrent(context);
    engine = new Engine(cu, compiler, host, card, options);
    peers = new Peers(engine, context);
    // What a card or another device may still be using is left to the end of the process.
    close = () => {
      engine.stream.finish((waitedMs) => waitedMs > DRAIN_MS);
      if (peers.lent > 0) return;
      for (const program of programs) program.forgetReplay();
      engine.close();
      if (peers.event === undefined) release();
    };
  }

  /** A failed call may mean that the whole context is ruined, and then the device is lost. */
  function guarded<Args extends unknown[], T>(work: (...args: Args) => T): (...args: Args) => T {
    return (...args) => {
      try {
        return work(...args);
      } catch (error) {
        const fatal = error instanceof NativeError && engine.stream.fatalError;
        if (!fatal) throw error;
        throw engine.host.lost(
          `CUDA reports ${fatal}, after which the process cannot use card ${card.index} again. Restart it.`,
        );
      }
    };
  }

  const execute = guarded((op: DeviceOp<CudaTensor>) => engine.execute(op));
  return defineDevice<CudaTensor>({
    name: 'GPU:0',
    dtypes: DTYPES,
    properties: {
      model: card.name,
      driver: `CUDA ${versionOf(cu)}`,
      memoryBytes: card.memoryBytes,
      computeCapability: card.computeCapability,
    },
    fuses: true,
    fusesCasts: true,
    ignoresConstants: true,
    timesItself: true,
    separateMemory: true,
    family: 'tensoryard.cuda',
    open(host) {
      try {
        start(host);
      } catch (cause) {
        if (!(cause instanceof NativeError) || isOutOfMemory(cause)) throw cause;
        const message = `card ${card.index} does not open: ${cause.message} Restart the process if a device on it was lost, and else check nvidia-smi.`;
        throw new StatusError('UNAVAILABLE', message, { cause });
      }
    },
    methods: () => ({ card: () => ({ ...card, cublas: !!engine.tasks.cublas, cudnn: !!engine.tasks.cudnn }) }),
    copyIn: guarded((tensor) => engine.copyIn(tensor)),
    copyOut: guarded((tensor, spec) => engine.copyOut(tensor, spec)),
    execute,
    kernels: compositeKernels(TARGET, (op) => engine.host.record(op), execute),
    compile: guarded((graph) => {
      const program = new CudaProgram(engine, graph, counts);
      programs.add(program);
      return {
        run: guarded((op) => program.run(op)),
        dispose: () => (programs.delete(program), program.forgetReplay()),
      };
    }),
    loans: {
      lend: guarded((tensor) => peers.lend(tensor)),
      borrow: guarded((loan, spec) => peers.borrow(loan as Loan, spec)),
      reclaim: guarded((receipt) => peers.reclaim(receipt as number | undefined)),
    },
    ready: guarded((tensor) => engine.ready(tensor)),
    sync: guarded(() => engine.stream.finish()),
    release: guarded(({ block }) => engine.memory.free(block)),
    clearCaches: guarded(() => {
      engine.stream.finish();
      for (const program of programs) program.forgetReplay();
      engine.kernels.unload();
      engine.memory.freeIdle();
    }),
    memory() {
      const { memory, kernels, stream, staging } = engine;
      return {
        bufferBytes: memory.pool.usedBytes - memory.scratchBytes,
        idleBytes: memory.pool.idleBytes + memory.scratchBytes,
        kernels: kernels.size,
        totalBuffers: memory.pool.made,
        totalCompilations: compiler.compiled,
        totalLaunches: stream.launches,
        ...counts,
        totalUploadBytes: staging.uploadedBytes,
        totalDownloadBytes: staging.downloadedBytes,
        totalPeerBytes: peers.copiedBytes,
      };
    },
  });
}

/** For the process that `cudaStatus` starts. */
export function findStatus(): CudaStatus {
  try {
    const cu = loadDriver();
    const cards = listCards(cu);
    const refusalOf = (card: CudaCard): unknown => {
      try {
        return void new Compiler(cu, card);
      } catch (error) {
        return error;
      }
    };
    const refusals = cards.map(refusalOf);
    const devices = cards.filter(({ index }) => !refusals[index]);
    if (devices.length === 0) throw refusals[0];
    return { devices };
  } catch (error) {
    return { devices: [], reason: statusOf(error).message };
  }
}
