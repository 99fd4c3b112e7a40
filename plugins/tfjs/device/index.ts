// A TF.js backend as one of our devices.
import {
  checkOptions,
  defineDevice,
  invalid,
  loadPeer,
  option,
  show,
  type PhysicalDevice,
} from '../../../sdk/index.js';
import { BRIDGED_CONTEXT, checkRegistered, libraryOf } from '../library.js';
import type { Tfjs } from '../types.js';
import { Instance, type Payload } from './instance.js';
import { TRANSLATIONS } from './ops.js';
import { kernelsFor } from './translation.js';

export interface TfjsDeviceOptions {
  /** Default: `TFJS:0`. */
  readonly name?: string;
  /** The name of a backend that is registered with TF.js. It need not be the active one. Default: `cpu`. */
  readonly backend?: string;
}

const OPTIONS = { name: option.string, backend: option.string };

/** A physical device whose tensors live in a backend of `tf`, and whose kernels are that backend's. */
export function tfjsDevice(tf: Tfjs, options?: TfjsDeviceOptions): PhysicalDevice {
  const library = libraryOf('tfjsDevice', tf);
  checkOptions('tfjsDevice', options, OPTIONS);
  const { name = 'TFJS:0', backend = 'cpu' } = options ?? {};
  checkRegistered('tfjsDevice', library, backend);
  if (BRIDGED_CONTEXT in library.findBackendFactory(backend)) {
    throw invalid(`tfjsDevice: the backend ${show(backend)} is a context already. Use that context's own devices.`);
  }
  const instance = new Instance(library, backend);
  return defineDevice<Payload>({
    name,
    dtypes: ['float32', 'int32', 'bool'],
    properties: { model: `TF.js ${backend} backend`, driver: `tfjs-core ${library.version_core}` },
    open: (host) => instance.open(host),
    copyIn: (tensor) => instance.write(tensor),
    copyOut: (payload, spec) => instance.read(payload, spec),
    release: (payload) => instance.release(payload),
    kernels: kernelsFor(instance, TRANSLATIONS),
  });
}

/** Like `tfjsDevice`, but it imports TF.js and the backend's package itself, as a worker's thread must. */
export async function loadTfjsDevice(options?: TfjsDeviceOptions): Promise<PhysicalDevice> {
  checkOptions('loadTfjsDevice', options, { ...OPTIONS, backend: option.oneOf('cpu', 'wasm') });
  const backend = `@tensorflow/tfjs-backend-${options?.backend ?? 'cpu'}`;
  const tf = await loadPeer('loadTfjsDevice', `@tensorflow/tfjs-core ${backend}`, async () => {
    await import(backend);
    return import('@tensorflow/tfjs-core');
  });
  return tfjsDevice(tf, options);
}
