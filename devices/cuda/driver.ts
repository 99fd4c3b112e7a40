// Loads the CUDA driver, and lists its cards.
import { StatusError } from '../../sdk/index.js';
import { C, DRIVER } from './api.js';
import { findLibrary, resultOf, withKoffi, type Library } from './native.js';
import type { CudaCard } from './options.js';

export type Driver = Library<typeof DRIVER>;

const OLDEST_MAJOR = 12;
const NO_CARD = 'The CUDA driver finds no card. Check nvidia-smi, and that CUDA_VISIBLE_DEVICES hides none.';

const unavailable = (message: string): StatusError => new StatusError('UNAVAILABLE', message);

/** Such as `CUDA_ERROR_ILLEGAL_ADDRESS (700)`. */
export function nameOfStatus(cu: Driver, status: number): string {
  const text = new BigUint64Array(1);
  const isKnown = cu.raw.cuGetErrorName(status, text) === 0;
  return isKnown ? `${withKoffi((koffi) => koffi.decode(text, 'str') as string)} (${status})` : `status ${status}`;
}

export function loadDriver(): Driver {
  if (process.platform !== 'linux') throw unavailable('It runs on Linux only. Elsewhere, use webgpuDevice.');
  const cu: Driver | string = findLibrary({
    files: ['libcuda.so.1'],
    functions: DRIVER,
    outOfMemory: C.CUDA_ERROR_OUT_OF_MEMORY,
    isSystem: true,
    nameOf: (status) => nameOfStatus(cu as Driver, status),
  });
  if (typeof cu === 'string')
    throw unavailable(
      `There is no CUDA driver: ${cu}. Install NVIDIA's driver; a container must also be given the GPU.`,
    );
  const status = cu.raw.cuInit(0);
  if (status === C.CUDA_ERROR_NO_DEVICE) throw unavailable(NO_CARD);
  if (status !== 0)
    throw unavailable(`The CUDA driver does not start: ${nameOfStatus(cu, status)}. Check it with nvidia-smi.`);
  if (majorsOf(cu).length === 0)
    throw unavailable(`The driver is older than CUDA ${OLDEST_MAJOR}. Install a newer driver from NVIDIA.`);
  return cu;
}

/** The newest CUDA that the driver can run, such as `13.0`. */
export function versionOf(cu: Driver): string {
  const version = resultOf(cu.cuDriverGetVersion);
  return `${Math.floor(version / 1000)}.${Math.floor((version % 1000) / 10)}`;
}

/** The major versions of CUDA whose libraries the driver can run, the newest first. */
export function majorsOf(cu: Driver): number[] {
  const newest = Math.floor(resultOf(cu.cuDriverGetVersion) / 1000);
  return Array.from({ length: newest - OLDEST_MAJOR + 1 }, (_, older) => newest - older);
}

export function listCards(cu: Driver): CudaCard[] {
  const cards = Array.from({ length: resultOf(cu.cuDeviceGetCount) }, (_, index) => {
    const device = resultOf(cu.cuDeviceGet, index);
    const name = Buffer.alloc(256);
    cu.cuDeviceGetName(name, name.length, device);
    const version = [C.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, C.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR];
    return {
      index,
      name: name.toString('utf8', 0, name.indexOf(0)),
      memoryBytes: resultOf(cu.cuDeviceTotalMem_v2, device),
      computeCapability: version.map((part) => resultOf(cu.cuDeviceGetAttribute, part, device)).join('.'),
    };
  });
  if (cards.length === 0) throw unavailable(NO_CARD);
  return cards;
}
