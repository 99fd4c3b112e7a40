// The object that TF.js's engine sees as a backend: data ids, their reference counts, reads and timing.
import type { BackendTimingInfo, DataType } from '@tensorflow/tfjs-core';
import { StatusError, type Context, type CurrentDevice, type Tensor } from '../../../sdk/index.js';
import { valuesAs, type Info, type Library, type Values } from '../library.js';
import { Contents, workingDevice } from './contents.js';

interface Timed {
  readonly tensor: Tensor;
  readonly ready: Promise<void>;
}

export class Storage {
  readonly #contents = new Map<object, Contents>();
  #isRemoved = false;
  /** While `time` runs: the results so far. */
  #timed: Timed[] | undefined;

  constructor(
    readonly tf: Library,
    readonly ctx: Context,
    readonly name: string,
    readonly onRemoved: () => void,
  ) {}

  /** Takes the values over from another backend if that has them. */
  get(dataId: object): Contents {
    const contents = this.#contents.get(dataId);
    if (contents) return contents;
    const engine = this.tf.engine();
    const owner: unknown = engine.state.tensorInfo.get(dataId)?.backend;
    if (this.#isRemoved || !owner || owner === this) {
      const why = this.#isRemoved ? `The backend '${this.name}' was removed, and its tensors with it` : 'It is gone';
      throw new StatusError('FAILED_PRECONDITION', `A disposed TF.js tensor was used. ${why}. Make it again.`);
    }
    engine.moveData(this, dataId);
    return this.#contents.get(dataId)!;
  }

  /** Takes over `tensor`, which no `ctx.tidy` may own. `device` is where it is likely to be. */
  adopt(tensor: Tensor, device?: CurrentDevice): Info {
    const on = tensor.device;
    const home = device?.name === on ? device : this.ctx.detached(() => workingDevice(this.ctx, on));
    const dtype = tensor.dtype as DataType;
    const dataId = {};
    this.#contents.set(dataId, new Contents(dtype, { on, registration: home?.registration, tensor }));
    // A failure is for whoever reads the tensor.
    this.#timed?.push({ tensor, ready: tensor.ready().catch(() => undefined) });
    return { dataId, dtype, shape: [...tensor.shape] };
  }

  write(values: Values, shape: number[], dtype: DataType): object {
    const dataId = {};
    this.move(dataId, values, shape, dtype, 1);
    return dataId;
  }

  move(dataId: object, values: Values, _shape: number[], dtype: DataType, refs: number): void {
    const contents = new Contents(dtype, { values: dtype === 'bool' ? values : valuesAs(dtype, values) });
    contents.refs = refs;
    this.#contents.set(dataId, contents);
  }

  readSync(dataId: object): Values {
    const contents = this.get(dataId);
    return contents.known ? contents.readSync() : this.ctx.detached(() => contents.readSync());
  }

  async read(dataId: object): Promise<Values> {
    const contents = this.get(dataId);
    return await (contents.known ? contents.read() : this.ctx.detached(() => contents.read()));
  }

  /** Whether the data id is gone. */
  disposeData(dataId: object, force = false): boolean {
    const contents = this.#contents.get(dataId);
    if (!contents) return true;
    if (--contents.refs > 0 && !force) return false;
    this.#contents.delete(dataId);
    contents.dispose();
    return true;
  }

  incRef(dataId: object): void {
    this.get(dataId).refs++;
  }

  refCount(dataId: object): number {
    return this.#contents.get(dataId)?.refs ?? 0;
  }

  numDataIds(): number {
    return this.#contents.size;
  }

  memory(): { unreliable: boolean } {
    return { unreliable: false };
  }

  timerAvailable(): boolean {
    return true;
  }

  /** From the call until the devices have computed all that `run` asked for. */
  time(run: () => void): Promise<BackendTimingInfo> {
    const start = performance.now();
    const outer = this.#timed;
    const timed: Timed[] = (this.#timed = []);
    try {
      run();
    } finally {
      this.#timed = outer;
      for (const result of timed) outer?.push(result);
    }
    return this.#finish(start, timed);
  }

  async #finish(start: number, timed: readonly Timed[]): Promise<BackendTimingInfo> {
    // A profile times kernel after kernel without awaiting, so each must end before the next begins.
    const hasEnded = this.tf.engine().state.profiling && timed.every(({ tensor }) => this.#block(tensor));
    if (!hasEnded && timed.length > 0) await Promise.all(timed.map(({ ready }) => ready));
    return { kernelMs: performance.now() - start };
  }

  /** False if there is no blocking read of `tensor`. */
  #block(tensor: Tensor): boolean {
    try {
      if (!tensor.disposed) tensor.dataSync();
      return true;
    } catch {
      return false;
    }
  }

  floatPrecision(): 32 {
    return 32;
  }

  epsilon(): number {
    return 1e-7;
  }

  readToGPU(): never {
    throw noGpuData('dataToGPU', 'fromTfjs');
  }

  createTensorFromGPUData(): never {
    throw noGpuData('A tensor from a WebGL texture or WebGPU buffer', 'toTfjs');
  }

  dispose(): void {
    this.#isRemoved = true;
    for (const contents of this.#contents.values()) contents.dispose();
    this.#contents.clear();
    this.onRemoved();
  }
}

function noGpuData(what: string, method: string): StatusError {
  return new StatusError('UNIMPLEMENTED', `${what} is not supported on this backend. Use the bridge's ${method}.`);
}
