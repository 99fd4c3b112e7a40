// The instance of a TF.js backend that a device uses. It is called directly, so TF.js's engine tracks none of its tensors.
import type { DataType, KernelBackend } from '@tensorflow/tfjs-core';
import {
  StatusError,
  type DeviceHost,
  type Eventually,
  type HostTensor,
  type TensorData,
  type TensorSpec,
} from '../../../sdk/index.js';
import { privateCpu, valuesAs, type Info, type Library, type Values } from '../library.js';

/** Holds one reference to its data id, which other payloads may share. */
export interface Payload {
  readonly dataId: object;
}

export class Instance {
  #backend!: KernelBackend;
  #host!: DeviceHost;

  constructor(
    readonly tf: Library,
    readonly name: string,
  ) {}

  async open(host: DeviceHost): Promise<void> {
    const { tf, name } = this;
    this.#host = host;
    this.#backend = name === 'cpu' ? privateCpu(tf.findBackendFactory(name)) : await sharedInstance(tf, name);
  }

  write({ data, shape, dtype }: HostTensor): Payload {
    return { dataId: this.#live().write(data as Values, [...shape], dtype as DataType) };
  }

  /** A backend whose memory is elsewhere answers by promise. */
  read({ dataId }: Payload, spec: TensorSpec): Eventually<TensorData> {
    const dtype = spec.dtype as DataType;
    if (this.name === 'cpu' || this.name === 'wasm') return this.readSync({ dataId, dtype });
    return this.#live()
      .read(dataId)
      .then((values) => valuesAs(dtype, values) as TensorData);
  }

  readSync({ dataId, dtype }: Pick<Info, 'dataId' | 'dtype'>): TensorData {
    return valuesAs(dtype, this.#live().readSync(dataId)) as TensorData;
  }

  release({ dataId }: Payload): void {
    if (this.#isLive()) this.#backend.disposeData(dataId, false);
  }

  has(kernel: string): boolean {
    return Boolean(this.tf.getKernel(kernel, this.name));
  }

  /** Each output is a new reference. */
  run(kernel: string, inputs: object, attrs: object): Info[] {
    const { kernelFunc } = this.tf.getKernel(kernel, this.name);
    return [kernelFunc({ inputs: inputs as never, attrs: attrs as never, backend: this.#live() })].flat();
  }

  #isLive(): boolean {
    return this.name === 'cpu' || this.tf.engine().registry[this.name] === this.#backend;
  }

  #live(): KernelBackend {
    if (this.#isLive()) return this.#backend;
    throw this.#host.lost(new StatusError('UNAVAILABLE', `TF.js has disposed of its '${this.name}' backend.`));
  }
}

/** Starts under way, by the backend's factory. */
const starting = new WeakMap<object, Promise<KernelBackend>>();

/**
 * The one instance that TF.js and all devices on this thread use. The wasm kernels are bound to the instance that was
 * set up last, so a second one would break the first.
 */
function sharedInstance(tf: Library, name: string): Promise<KernelBackend> {
  const factory = tf.findBackendFactory(name);
  const started = starting.get(factory) ?? start(tf, name).finally(() => starting.delete(factory));
  starting.set(factory, started);
  return started;
}

async function start(tf: Library, name: string): Promise<KernelBackend> {
  const engine = tf.engine();
  // The engine's own way to start a backend would make the program's ops fail until it is done.
  const ownStart = (): Promise<unknown> | null =>
    (engine as unknown as { pendingBackendInit: null }).pendingBackendInit;
  await ownStart();
  if (!engine.registry[name]) {
    const made = await tf.findBackendFactory(name)();
    await ownStart();
    if (engine.registry[name]) made.dispose();
    else engine.registry[name] = made;
  }
  const backend = engine.registry[name];
  for (const { setupFunc } of tf.getKernelsForBackend(name)) setupFunc?.(backend);
  return backend;
}
