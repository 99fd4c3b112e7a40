// Staging buffers for uploads to a device with `separateMemory`. Large ones come back and are used again,
// since the first writes to fresh memory take several times as long as the copy.
import { bytesOf, copyOf, viewOf, type HostTensor, type TensorData } from '../../sdk/index.js';

export const MIN_RETURNED_BYTES = 256 << 10;
const MAX_SPARE = 4;
const KEEP_MS = 1000;

export class UploadBuffers {
  #spare: ArrayBuffer[] = [];
  #timer: NodeJS.Timeout | undefined;

  copy(tensor: HostTensor): TensorData {
    const [{ dtype, data }, bytes] = [tensor, bytesOf(tensor)];
    const at = this.#spare.findIndex(({ byteLength }) => byteLength >= bytes && byteLength <= 2 * bytes);
    if (at < 0 || Array.isArray(data)) return copyOf(dtype, data);
    const copy = viewOf(dtype, this.#spare.splice(at, 1)[0], 0, data.length) as Float32Array;
    copy.set(data as Float32Array);
    return copy;
  }

  takeBack(buffer: ArrayBuffer): void {
    if (this.#spare.push(buffer) > MAX_SPARE) this.#spare.shift();
    clearTimeout(this.#timer);
    this.#timer = setTimeout(() => (this.#spare = []), KEEP_MS).unref();
  }
}
