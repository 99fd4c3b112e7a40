// Turns CUDA C++ into what the driver loads, with NVRTC.
import { StatusError } from '../../sdk/index.js';
import { NVRTC } from './api.js';
import { cached } from './disk-cache.js';
import { majorsOf, type Driver } from './driver.js';
import { findLibrary, resultOf, withKoffi, type Library } from './native.js';
import type { CudaCard } from './options.js';

export class Compiler {
  /** Programs that were not in the cache on disk. */
  compiled = 0;
  readonly #nvrtc: Library<typeof NVRTC>;
  readonly #format: 'CUBIN' | 'PTX';
  readonly #options: readonly string[];
  readonly #version: string;

  constructor(cu: Driver, card: CudaCard) {
    const majors = majorsOf(cu);
    const nvrtc = findLibrary({ files: majors.map((major) => `libnvrtc.so.${major}`), functions: NVRTC });
    const install = `Install NVRTC for CUDA ${majors.join(' or ')}, from the CUDA toolkit or conda-forge's cuda-nvrtc, and if need be name its folder in TENSORYARD_CUDA_PATH.`;
    if (typeof nvrtc === 'string') throw new StatusError('UNAVAILABLE', `There is no NVRTC: ${nvrtc}. ${install}`);
    this.#nvrtc = nvrtc;
    const [major, minor] = [new Int32Array(1), new Int32Array(1)];
    nvrtc.nvrtcVersion(major, minor);
    this.#version = `${major[0]}.${minor[0]}`;
    // NVRTC asks the loader for this by its bare name, which outside the loader's path finds it only if it is loaded.
    findLibrary({ files: [`libnvrtc-builtins.so.${this.#version}`], functions: {} });
    const supported = new Int32Array(resultOf(nvrtc.nvrtcGetNumSupportedArchs));
    nvrtc.nvrtcGetSupportedArchs(supported);
    const own = Number(card.computeCapability.replace('.', ''));
    const arch = supported.findLast((each) => each <= own);
    if (arch === undefined) {
      const message = `NVRTC ${this.#version} does not compile for ${card.name}, of compute capability ${card.computeCapability}. Name the folder of an older NVRTC in TENSORYARD_CUDA_PATH.`;
      throw new StatusError('UNAVAILABLE', message);
    }
    // For a card that is newer than NVRTC, the driver does the last step.
    this.#format = arch === own ? 'CUBIN' : 'PTX';
    // Contracted, `x * s - max(x * s)` is not 0 at the maximum, and a fused kernel differs from its ops one by one.
    this.#options = [`--gpu-architecture=${arch === own ? 'sm' : 'compute'}_${arch}`, '--fmad=false', '--std=c++17'];
  }

  compile(source: string): Uint8Array {
    return cached(`${this.#version} ${this.#options.join(' ')}\n${source}`, () => this.#run(source));
  }

  #run(source: string): Uint8Array {
    const nvrtc = this.#nvrtc;
    const program = resultOf(nvrtc.nvrtcCreateProgram, source, 'kernels.cu', 0, null, null);
    const get = (what: 'CUBIN' | 'PTX' | 'ProgramLog'): Buffer => {
      const bytes = Buffer.alloc(resultOf((size) => nvrtc[`nvrtcGet${what}Size`](program, size)));
      nvrtc[`nvrtcGet${what}`](program, bytes);
      return bytes;
    };
    try {
      this.compiled++;
      const status = withKoffi(() => nvrtc.raw.nvrtcCompileProgram(program, this.#options.length, this.#options));
      if (status === 0) return get(this.#format);
      const log = get('ProgramLog').toString().split('\n');
      const errors = log.filter((line) => line.includes('error'));
      throw new StatusError('INTERNAL', `NVRTC did not compile its kernel: ${(errors[0] ?? log[0]).trim()}`);
    } finally {
      nvrtc.raw.nvrtcDestroyProgram(BigUint64Array.of(BigInt(program)));
    }
  }
}
